"""Read the JSON Lines manifests of SageMaker Ground Truth, Lookout for Vision and Rekognition Custom Labels."""

import json
import re
from collections.abc import Iterator
from typing import Any

from defectray.core.labels import GOOD
from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape, parse_label, parse_size

_METADATA_SUFFIX = "-metadata"
_NON_SPACE_PATTERN = re.compile(r"\S")

type _Record = dict[str, Any]  # the user names each label attribute, so the keys are not fixed


def read_manifest(text: str) -> list[Annotation]:
    return [_parse_record(record) for record in _parse_json_values(text)]


def _parse_json_values(text: str) -> Iterator[_Record]:
    """Yield consecutive JSON objects, whether they are on one line each, indented, or in an array."""
    decoder = json.JSONDecoder()
    end_index = 0
    while match := _NON_SPACE_PATTERN.search(text, end_index):
        value, end_index = decoder.raw_decode(text, match.start())
        yield from value if isinstance(value, list) else [value]


def _parse_record(record: _Record) -> Annotation:
    annotation = Annotation(record["source-ref"], is_pending=True)
    metadata_by_name = {
        key.removesuffix(_METADATA_SUFFIX): metadata
        for key, metadata in record.items()
        if key.endswith(_METADATA_SUFFIX) and "failure-reason" not in metadata
    }
    # An adjustment job replaces the labels of the job that it follows.
    adjusted_names = [name for name, metadata in metadata_by_name.items() if "adjustment-status" in metadata]
    for name in adjusted_names[-1:] or metadata_by_name:
        if metadata_by_name[name].get("type") != "groundtruth/label-verification":
            _add_attribute(annotation, name, record[name], metadata_by_name[name])
            annotation.is_pending = False
    return annotation


def _add_attribute(annotation: Annotation, name: str, value: Any, metadata: _Record) -> None:
    if "internal-color-map" in metadata:
        annotation.mask = value
        annotation.mask_legend = tuple(map(_parse_color_entry, metadata["internal-color-map"].values()))
    elif "class-name" in metadata:
        annotation.tags.append(parse_label(metadata["class-name"]))
    elif isinstance(value, list):  # several classes
        annotation.tags += [parse_label(metadata["class-map"][str(class_id)]) for class_id in value]
    elif isinstance(value, dict) and "annotations" in value:
        for size in value.get("image_size", []):
            annotation.size = parse_size(size.get("height"), size.get("width"))
        for box in value["annotations"]:
            x, y, width, height = (float(box[key]) for key in ("left", "top", "width", "height"))
            label = parse_label(metadata["class-map"][str(box["class_id"])])
            annotation.shapes.append(LabeledShape(label, shapes.make_box((x, y, x + width, y + height))))
    elif name == "anomaly-label" and value in (0, 1):
        annotation.tags.append("anomaly" if value else GOOD)
    else:
        raise ValueError(f"the attribute '{name}' has the type '{metadata.get('type')}', which is not supported")


def _parse_color_entry(entry: _Record) -> tuple[str, str]:
    color = entry["hex-color"].strip().lower().removeprefix("#")
    if not re.fullmatch("[0-9a-f]{6}", color):
        raise ValueError(f"the hex-color '{entry['hex-color']}' is not of the form #rrggbb")
    return f"#{color}", parse_label(entry["class-name"])
