"""Read the "CVAT for images" XML format."""

import re
from xml.etree.ElementTree import Element

from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape, parse_label, parse_size
from defectray.data.sample import parse_split_name

_CORNERS = ("tl", "bl", "tr", "br")


def read_cvat(root: Element) -> list[Annotation]:
    if root.find("track") is not None:
        raise ValueError("it is in the format 'CVAT for video', but only 'CVAT for images' is supported")
    return [_parse_image(image) for image in root.findall("image")]


def _parse_image(image: Element) -> Annotation:
    return Annotation(
        image_name=image.attrib["name"],
        size=parse_size(image.get("height"), image.get("width")),
        shapes=[
            LabeledShape(parse_label(element.get("label")), shape)
            for element in image
            if element.tag != "tag"
            for shape in _parse_shapes(element)
        ],
        tags=[parse_label(element.get("label")) for element in image.findall("tag")],
        split=parse_split_name(image.get("subset", "")) or "",
    )


def _parse_shapes(element: Element) -> list[shapes.Shape]:
    rotation = float(element.get("rotation", 0))
    match element.tag:
        case "box":
            x0, y0, x1, y1 = _parse_numbers(element, "xtl", "ytl", "xbr", "ybr")
            return [shapes.make_rotated_box(x0, y0, x1, y1, rotation)]
        case "ellipse":
            center_x, center_y, radius_x, radius_y = _parse_numbers(element, "cx", "cy", "rx", "ry")
            return [shapes.make_ellipse(center_x, center_y, radius_x, radius_y, rotation)]
        case "polygon":
            return [shapes.make_polygon(_parse_numbers(element, "points"))]
        case "polyline":
            return [shapes.make_line(_parse_numbers(element, "points"))]
        case "points":
            return shapes.make_points(_parse_numbers(element, "points"))
        case "skeleton":
            nodes = element.findall("points")
            visible_nodes = [node for node in nodes if node.get("outside") != "1"] or nodes
            return shapes.make_points(value for node in visible_nodes for value in _parse_numbers(node, "points"))
        case "cuboid":
            corner_names = [f"{axis}{corner}{face}" for face in "12" for corner in _CORNERS for axis in "xy"]
            return [shapes.make_convex_hull(_parse_numbers(element, *corner_names))]
        case "mask":
            x, y, width, height, *counts = map(int, _parse_numbers(element, "left", "top", "width", "height", "rle"))
            return [shapes.make_run_length_mask(counts, x, y, width, height, column_major=False)]
    raise ValueError(f"the shape type <{element.tag}> is not supported")


def _parse_numbers(element: Element, *attribute_names: str) -> list[float]:
    return [float(text) for name in attribute_names for text in re.split("[,;]", element.attrib[name])]
