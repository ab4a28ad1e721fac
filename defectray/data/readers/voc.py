"""Read Pascal VOC XML, one file per image."""

from xml.etree.ElementTree import Element

from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape, parse_corners, parse_label, parse_size


def read_voc(root: Element) -> list[Annotation]:
    annotation = Annotation(
        image_name=root.findtext("filename") or "",
        size=parse_size(root.findtext("size/height"), root.findtext("size/width")),
    )
    for element in root.iter("object"):
        label = parse_label(element.findtext("name"))
        box = element.find("bndbox")
        if box is not None:
            annotation.shapes.append(LabeledShape(label, _parse_box(box)))
        elif element.find("polygon") is not None or element.find("robndbox") is not None:
            raise ValueError(f"the object '{label}' has no bndbox")
        else:
            annotation.tags.append(label)
    return [annotation]


def _parse_box(box: Element) -> shapes.Shape:
    corners = parse_corners([_get_text(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")])
    x0, y0, x1, y1 = shapes.make_box(corners).points
    if not all(corner.is_integer() for corner in corners):  # continuous coordinates, as CVAT writes them
        return shapes.make_box(corners)
    # The corners are pixels of the box, counted from 1. A 0 shows that the tool counts from 0.
    if min(x0, y0) < 1:
        return shapes.make_box((x0, y0, x1 + 1, y1 + 1))
    return shapes.make_box((x0 - 1, y0 - 1, x1, y1))


def _get_text(box: Element, tag: str) -> str:
    text = box.findtext(tag, "").strip()
    if not text:
        raise KeyError(tag)
    return text
