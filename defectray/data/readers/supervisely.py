"""Read Supervisely JSON, one file per image, such as `ann/x.jpg.json` for `img/x.jpg`."""

import base64
import math
import zlib
from typing import NotRequired, TypedDict

from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape, parse_label, parse_size

_MAX_BITMAP_BYTES = 1 << 28


class _Points(TypedDict):
    exterior: list[list[float]]  # [[x, y], ...], as pixel indices
    interior: NotRequired[list[list[list[float]]]]


class _Bitmap(TypedDict):
    data: str  # base64 of a zlib-compressed PNG
    origin: list[int]  # [x, y]


class _Object(TypedDict, total=False):
    classTitle: str
    geometryType: str  # absent in early versions
    points: _Points
    bitmap: _Bitmap | None
    angle: float  # radians
    nodes: dict[str, dict[str, list[float]]]


class _Tag(TypedDict):
    name: str
    value: NotRequired[object]


class SuperviselyDocument(TypedDict):
    size: dict[str, int]
    objects: list[_Object]
    tags: NotRequired[list[_Tag | str]]


def read_supervisely(document: SuperviselyDocument) -> list[Annotation]:
    annotation = Annotation(
        size=parse_size(document["size"].get("height"), document["size"].get("width")),
        shapes=[
            LabeledShape(parse_label(record["classTitle"]), shape)
            for record in document["objects"]
            for shape in _parse_shapes(record)
        ],
        tags=[_parse_tag(tag) for tag in document.get("tags", [])],
    )
    return [annotation]


def _parse_tag(tag: _Tag | str) -> str:
    """A tag with a text value, such as quality=ok, stands for that value."""
    if isinstance(tag, str):
        return parse_label(tag)
    value = tag.get("value")
    return parse_label(value if isinstance(value, str) and value.strip() else tag["name"])


def _parse_shapes(record: _Object) -> list[shapes.Shape]:
    if bitmap := record.get("bitmap"):
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(bitmap["data"]), _MAX_BITMAP_BYTES)
        except zlib.error:
            raise ValueError("a bitmap is not zlib data") from None
        return [shapes.make_bitmap(data, bitmap["origin"] * 2)]
    if nodes := record.get("nodes"):
        return shapes.make_points(_get_pixel_centers([node["loc"] for node in nodes.values()]))
    exterior = record["points"]["exterior"]
    geometry_type = record.get("geometryType") or {1: "point", 2: "rectangle"}.get(len(exterior), "polygon")
    coordinates = _get_pixel_centers(exterior)
    match geometry_type:
        case "rectangle" | "oriented_bbox":  # both corners are pixels of the box
            x0, y0, x1, y1 = shapes.make_box(coordinates).points
            degrees = math.degrees(record.get("angle") or 0)
            return [shapes.make_rotated_box(x0 - 0.5, y0 - 0.5, x1 + 0.5, y1 + 0.5, degrees)]
        case "polygon":
            holes = [_get_pixel_centers(hole) for hole in record["points"].get("interior", []) if hole]
            return [shapes.make_polygon_with_holes(coordinates, holes)]
        case "line" | "point":
            return [shapes.make_line(coordinates)]
    raise ValueError(f"the geometry type '{geometry_type}' is not supported")


def _get_pixel_centers(points: list[list[float]]) -> list[float]:
    return [float(value) + 0.5 for x, y in points for value in (x, y)]
