"""Read the JSON of labelme and X-AnyLabeling, one file per image. Early versions omit most keys."""

import base64
import math
from typing import NotRequired, TypedDict

from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape, parse_label, parse_size
from defectray.data.sample import is_good_name


class _ShapeRecord(TypedDict):
    label: str
    points: list[list[float]]  # [[x, y], ...]
    shape_type: NotRequired[str | None]
    mask: NotRequired[str]  # base64 image, for the shape type "mask"


class LabelmeDocument(TypedDict):
    shapes: list[_ShapeRecord] | None
    flags: NotRequired[dict[str, bool] | None]
    imagePath: NotRequired[str | None]
    imageData: NotRequired[str | None]
    imageHeight: NotRequired[int | None]
    imageWidth: NotRequired[int | None]


def read_labelme(document: LabelmeDocument) -> list[Annotation]:
    shape_records = document["shapes"] or []
    flags = document.get("flags") or {}
    annotation = Annotation(
        image_name=document.get("imagePath") or "",
        size=parse_size(document.get("imageHeight"), document.get("imageWidth")),
        shapes=[
            LabeledShape(parse_label(record["label"]), shape)
            for record in shape_records
            for shape in _parse_shapes(record)
        ],
        tags=[name for name, is_set in flags.items() if is_set in (True, "true")],
        embeds_image=bool(document.get("imageData")),
    )
    # If the flags offer a good class, an image with nothing selected has not been classified yet.
    annotation.is_pending = any(map(is_good_name, flags)) and not (annotation.shapes or annotation.tags)
    return [annotation]


def _parse_shapes(record: _ShapeRecord) -> list[shapes.Shape]:
    shape_type = record.get("shape_type") or "polygon"
    coordinates = [float(value) for x, y in record["points"] for value in (x, y)]
    match shape_type:
        case "polygon" | "oriented_rectangle" | "rotation" | "quadrilateral":
            return [shapes.make_polygon(coordinates)]
        case "rectangle":
            return [shapes.make_box(coordinates)]
        case "circle":  # the center, then a point on the circumference
            radius = math.dist(coordinates[:2], coordinates[2:])
            return [shapes.make_ellipse(coordinates[0], coordinates[1], radius, radius)]
        case "line" | "linestrip" | "point":
            return [shapes.make_line(coordinates)]
        case "points":
            return shapes.make_points(coordinates)
        case "cuboid":
            return [shapes.make_convex_hull(coordinates)]
        case "mask":
            return [shapes.make_bitmap(base64.b64decode(record["mask"]), coordinates)]
    raise ValueError(f"the shape type '{shape_type}' is not supported")
