"""Read COCO JSON: polygons, compressed and uncompressed run-length masks, and boxes."""

from typing import NotRequired, TypedDict, cast

from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape, parse_label, parse_size


class _Category(TypedDict):
    id: int | str
    name: str


class _Image(TypedDict):
    id: int | str
    file_name: str
    height: NotRequired[int]
    width: NotRequired[int]


class _RunLengthMask(TypedDict):
    counts: list[int] | str
    size: list[int]  # [height, width]


class _Attributes(TypedDict, total=False):
    rotation: float  # degrees; written by CVAT


class _Instance(TypedDict):
    id: NotRequired[int | str]
    image_id: int | str
    category_id: int | str
    segmentation: NotRequired[_RunLengthMask | list[list[float]] | list[float] | None]
    bbox: NotRequired[list[float] | None]  # [x, y, width, height]
    attributes: NotRequired[_Attributes | None]


class CocoDocument(TypedDict):
    categories: list[_Category]
    images: list[_Image]
    annotations: list[_Instance]


def read_coco(document: CocoDocument) -> list[Annotation]:
    # Ids are compared as strings, because exporters mix 1 and "1".
    label_by_id = {str(category["id"]): parse_label(category["name"]) for category in document["categories"]}
    annotation_by_id: dict[str, Annotation] = {}
    for image in document["images"]:
        annotation = Annotation(image["file_name"], parse_size(image.get("height"), image.get("width")))
        first_annotation = annotation_by_id.setdefault(str(image["id"]), annotation)
        if first_annotation.image_name != annotation.image_name:
            raise ValueError(f"two images have the id {image['id']}")
    for instance in document["annotations"]:
        annotation = _resolve_id(annotation_by_id, instance["image_id"], "image_id", instance)
        label = _resolve_id(label_by_id, instance["category_id"], "category_id", instance)
        if instance_shapes := _parse_shapes(instance):
            annotation.shapes += [LabeledShape(label, shape) for shape in instance_shapes]
        else:
            annotation.tags.append(label)
    return list(annotation_by_id.values())


def _resolve_id[Value](value_by_id: dict[str, Value], reference: int | str, key: str, instance: _Instance) -> Value:
    if str(reference) not in value_by_id:
        raise ValueError(f"annotation {instance.get('id', '')} has the {key} {reference}, which is not defined")
    return value_by_id[str(reference)]


def _parse_shapes(instance: _Instance) -> list[shapes.Shape]:
    segmentation = instance.get("segmentation") or []
    if isinstance(segmentation, dict):
        return [_parse_run_length_mask(segmentation)]
    polygons = _parse_polygons(segmentation)
    if len(polygons) == 1 and _is_axis_aligned_rectangle(polygons[0]):  # converters write a box as a polygon
        return [shapes.make_box(polygons[0].points)]
    box = instance.get("bbox")
    if polygons or not box:
        return polygons
    x, y, width, height = map(float, box)
    attributes = instance.get("attributes") or _Attributes()
    rotation = float(attributes.get("rotation") or 0)
    return [shapes.make_rotated_box(x, y, x + width, y + height, rotation)]


def _parse_polygons(segmentation: list[list[float]] | list[float]) -> list[shapes.Shape]:
    if segmentation and not isinstance(segmentation[0], list):  # one polygon without the outer list
        return [shapes.make_polygon(cast(list[float], segmentation))]
    return [shapes.make_polygon(polygon) for polygon in cast(list[list[float]], segmentation) if polygon]


def _is_axis_aligned_rectangle(polygon: shapes.Shape) -> bool:
    xs = polygon.points[0::2]
    ys = polygon.points[1::2]
    return len(set(xs)) == len(set(ys)) == 2 and len(set(zip(xs, ys, strict=True))) == 4


def _parse_run_length_mask(mask: _RunLengthMask) -> shapes.Shape:
    counts = mask["counts"]
    height, width = map(int, mask["size"])
    if isinstance(counts, str):
        counts = _decompress_counts(counts)
    return shapes.make_run_length_mask(counts, 0, 0, width, height, column_major=True)


def _decompress_counts(text: str) -> list[int]:
    """Decode signed varints of five bits per character. From the fourth count on, each is a delta to `counts[-2]`."""
    counts: list[int] = []
    value = 0
    shift = 0
    for character in text:
        code = ord(character) - ord("0")
        value |= (code & 0x1F) << shift
        shift += 5
        if code & 0x20:  # continuation bit
            continue
        if code & 0x10:  # sign bit
            value -= 1 << shift
        if len(counts) > 2:
            value += counts[-2]
        counts.append(value)
        value = 0
        shift = 0
    return counts
