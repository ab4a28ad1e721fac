"""Read Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

import posixpath
import re
from collections import defaultdict
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from defectray.data import shapes
from defectray.data.readers.annotation import (
    DEFAULT_LABEL,
    IGNORE_LABEL,
    Annotation,
    LabeledShape,
    parse_label,
    parse_size,
)
from defectray.data.sample import is_good_name
from defectray.imaging.decode import is_image_name

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")
_TASK_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
_CHOICE_KEYS = {"choice", "choices", "label", "class", "category"}
_GEOMETRY_KEYS = {"x", "points", "rle"}

type _Record = dict[str, Any]  # the labeling configuration names the keys


def read_label_studio(content: list[_Record] | _Record) -> list[Annotation]:
    tasks = content if isinstance(content, list) else [content]
    # JSON-MIN does not distinguish a choice from the task's data, so a key with a defect-free value is a choice too.
    choice_keys = _CHOICE_KEYS | {
        key for task in tasks for key, value in task.items() if isinstance(value, str) and is_good_name(value)
    }
    return [_parse_task(task, choice_keys) for task in tasks]


def _parse_task(task: _Record, choice_keys: set[str]) -> Annotation:
    if isinstance(task.get("task"), dict):  # cloud storage holds one annotation per file
        task = task["task"] | {"annotations": [task]}
    if not isinstance(task.get("data"), dict):
        return _parse_minimal_task(task, choice_keys)
    records = task.get("annotations") or task.get("completions") or []
    submitted_records = [record for record in records if not (record.get("was_cancelled") or record.get("skipped"))]
    submitted_records = [record for record in submitted_records if record.get("ground_truth")] or submitted_records
    annotations = [_parse_results(task["data"], record["result"]) for record in submitted_records]
    if not annotations:
        annotation = _create_annotation(task["data"])
        annotation.is_pending = not records
        annotation.tags = [IGNORE_LABEL] if records else []  # the annotator skipped it
        return annotation
    label_sets = {frozenset([*item.tags, *(label for label, _ in item.shapes)]) for item in annotations}
    if len(label_sets) > 1:
        raise ValueError(f"the annotations of {annotations[0].image_name} disagree, and none is the ground truth")
    return annotations[-1]


def _parse_minimal_task(task: _Record, choice_keys: set[str]) -> Annotation:
    results = []
    for key, value in task.items():
        if isinstance(value, list):
            results += [{"value": item, **item} for item in value if isinstance(item, dict)]
        elif isinstance(value, dict) and "choices" in value:
            results.append({"value": value})
        elif isinstance(value, str) and key in choice_keys and value:
            results.append({"value": {"choices": [value]}})
    annotation = _parse_results(task, results)
    annotation.is_pending = not results and not task.get("annotation_id")
    text_keys = [key for key in sorted(task.keys() - _TASK_KEYS) if isinstance(task[key], str) and task[key]]
    if not results and not annotation.is_pending and len(text_keys) > 1:
        raise ValueError(f"one of the keys {', '.join(text_keys)} may be a label; unlike JSON-MIN, JSON states which")
    return annotation


def _create_annotation(data: _Record) -> Annotation:
    names = [name for value in data.values() if isinstance(value, str) and is_image_name(name := _parse_url(value))]
    if len(names) != 1:
        raise ValueError(f"a task has {len(names)} image URLs, but needs exactly one")
    return Annotation(names[0], fallback_name=_UPLOAD_PREFIX_PATTERN.sub("", posixpath.basename(names[0])))


def _parse_url(url: str) -> str:
    if url.startswith("s3://"):
        return url
    parts = urlsplit(url)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]  # local storage uses /data/local-files/?d=PATH


def _parse_results(data: _Record, results: list[_Record]) -> Annotation:
    annotation = _create_annotation(data)
    results_by_region: dict[object, list[_Record]] = defaultdict(list)  # a region's shape and labels share its id
    for index, result in enumerate(results):
        if "value" in result:  # relations have none
            results_by_region[result.get("id", index)].append(result)
    for region_results in results_by_region.values():
        value = {key: item for result in region_results for key, item in result["value"].items()}
        labels = [label for key, item in value.items() if key.endswith("labels") for label in item]
        labels = labels or value.get("choices") or [path[-1] for path in value.get("taxonomy", [])]
        if not _GEOMETRY_KEYS.isdisjoint(value):
            size = parse_size(region_results[0].get("original_height"), region_results[0].get("original_width"))
            shape = _parse_shape(value, size)
            annotation.shapes += [LabeledShape(parse_label(label), shape) for label in labels or [DEFAULT_LABEL]]
            annotation.size = size if "rle" in value else annotation.size
        else:
            annotation.tags += map(parse_label, labels)
    return annotation


def _parse_shape(value: _Record, size: tuple[int, int] | None) -> shapes.Shape:
    rotation = float(value.get("rotation") or 0)
    if size is None and (rotation or "rle" in value):
        raise ValueError("a rotated shape or a brush mask lacks original_width and original_height")
    height, width = size or (100, 100)
    if "rle" in value:
        return shapes.make_run_length_mask(_decode_brush(value["rle"]), 0, 0, width, height, column_major=False)

    def scale_point(x: float, y: float) -> tuple[float, float]:
        return float(x) * width / 100, float(y) * height / 100

    if "points" in value:
        shape = shapes.make_polygon(coordinate for point in value["points"] for coordinate in scale_point(*point))
    elif "radiusX" in value:
        radius_x, radius_y = scale_point(value["radiusX"], value["radiusY"])
        shape = shapes.make_ellipse(*scale_point(value["x"], value["y"]), radius_x, radius_y, rotation)
    elif "height" in value:
        box_width, box_height = scale_point(value["width"], value["height"])
        shape = shapes.make_corner_rotated_box(*scale_point(value["x"], value["y"]), box_width, box_height, rotation)
    else:
        shape = shapes.make_line(scale_point(value["x"], value["y"]))
    return shapes.normalize_shape(shape, width, height)


def _decode_brush(encoded: list[int]) -> list[int]:
    """Convert bit-packed runs of RGBA values to alternating background and foreground runs of the alpha channel."""
    bits = "".join(f"{byte:08b}" for byte in bytes(encoded))
    bit_index = 0

    def read_bits(bit_count: int) -> int:
        nonlocal bit_index
        bit_index += bit_count
        if bit_index > len(bits):
            raise ValueError("a brush mask is truncated")
        return int(bits[bit_index - bit_count : bit_index], 2)

    value_count = read_bits(32)
    value_bit_count = read_bits(5) + 1
    length_bit_counts = [read_bits(4) + 1 for _ in range(4)]
    counts = [0]
    value_index = 0
    while value_index < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bit_counts[read_bits(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            is_foreground = read_bits(value_bit_count) > 0
            pixel_count = (value_index + run_length) // 4 - value_index // 4  # every fourth value is alpha
            value_index += run_length
            if pixel_count and is_foreground == bool(len(counts) % 2):
                counts.append(0)
            counts[-1] += pixel_count
    return counts
