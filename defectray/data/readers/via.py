"""Read the JSON and CSV exports and the projects of VGG Image Annotator (VIA) 1 and 2."""

import json
import math
from collections.abc import Iterable
from typing import Any

from defectray.data import shapes
from defectray.data.readers.annotation import DEFAULT_LABEL, Annotation, LabeledShape, parse_label
from defectray.data.readers.path_names import DEFECT_WORDS, split_words
from defectray.data.sample import is_good_name
from defectray.storage import tables

_CLASS_ATTRIBUTE_WORDS = ("label", "class", "category", "defect", "type", "name")  # in order of precedence

type _Record = dict[str, Any]  # the user names the attributes


def read_via(content: _Record) -> list[Annotation]:
    entries = list(content.get("_via_img_metadata", content).values())
    regions_by_entry = [_list_regions(entry) for entry in entries]
    regions = [region for entry_regions in regions_by_entry for region in entry_regions]
    region_key = _choose_class_attribute([region.get("region_attributes") or {} for region in regions])
    file_key = _choose_file_attribute([entry.get("file_attributes") or {} for entry in entries], bool(regions))
    annotations = []
    for entry, entry_regions in zip(entries, regions_by_entry, strict=True):
        annotation = Annotation(
            entry["filename"], tags=_parse_values((entry.get("file_attributes") or {}).get(file_key))
        )
        for region in entry_regions:
            labels = _parse_values((region.get("region_attributes") or {}).get(region_key)) or [DEFAULT_LABEL]
            annotation.shapes += [LabeledShape(label, _parse_shape(region["shape_attributes"])) for label in labels]
        annotation.is_pending = not regions and not annotation.tags
        annotations.append(annotation)
    return annotations


def read_via_table(location: str) -> list[Annotation]:
    """The CSV export has one row per region, with JSON in its cells."""
    for rows in tables.read_candidate_tables(location):
        for _, cells in rows:
            header = [cell.lstrip("#").lower() for cell in cells]
            if "region_shape_attributes" in header:
                return _read_rows(dict(zip(header, row, strict=False)) for _, row in rows if row != cells)
    raise ValueError("it has no header with the column region_shape_attributes")


def _read_rows(rows: Iterable[dict[str, str]]) -> list[Annotation]:
    entries: dict[str, _Record] = {}
    for row in rows:
        entry = entries.setdefault(row["filename"], {"filename": row["filename"], "regions": []})
        entry["file_attributes"] = json.loads(row.get("file_attributes") or "{}")
        if shape_attributes := json.loads(row["region_shape_attributes"] or "{}"):
            region_attributes = json.loads(row["region_attributes"] or "{}")
            entry["regions"].append({"shape_attributes": shape_attributes, "region_attributes": region_attributes})
    return read_via(entries)


def _list_regions(entry: _Record) -> list[_Record]:
    regions = entry["regions"] or []
    return list(regions.values() if isinstance(regions, dict) else regions)  # VIA 1 numbers them in an object


def _choose_class_attribute(attribute_sets: list[_Record]) -> str:
    keys = sorted({key for attributes in attribute_sets for key, value in attributes.items() if _parse_values(value)})
    for word in _CLASS_ATTRIBUTE_WORDS:
        if len(named_keys := [key for key in keys if word in split_words(key)]) == 1:
            return named_keys[0]
    if len(keys) > 1:
        raise ValueError(f"any of the attributes {', '.join(keys)} could hold the class, and none is named 'label'")
    return keys[0] if keys else ""


def _choose_file_attribute(attribute_sets: list[_Record], has_regions: bool) -> str:
    """Beside regions, a file attribute is a label only if its name or one of its values says so."""
    label_keys = {
        key
        for attributes in attribute_sets
        for key, value in attributes.items()
        if not set(split_words(key)).isdisjoint(_CLASS_ATTRIBUTE_WORDS[:4])
        or any(is_good_name(label) or label.lower() in DEFECT_WORDS for label in _parse_values(value))
    }
    if label_keys or has_regions:
        attribute_sets = [{key: item[key] for key in label_keys & item.keys()} for item in attribute_sets]
    return _choose_class_attribute(attribute_sets)


def _parse_values(value: object) -> list[str]:
    if isinstance(value, dict):  # a checkbox attribute
        return [parse_label(option) for option, is_checked in value.items() if is_checked]
    return [parse_label(value)] if value is not None and str(value).strip() else []


def _parse_shape(attributes: _Record) -> shapes.Shape:
    match attributes["name"]:
        case "rect":
            x, y, width, height = (float(attributes[key]) for key in ("x", "y", "width", "height"))
            return shapes.make_box((x, y, x + width, y + height))
        case "circle":
            center_x, center_y, radius = (float(attributes[key]) for key in ("cx", "cy", "r"))
            return shapes.make_ellipse(center_x, center_y, radius, radius)
        case "ellipse":
            center_x, center_y, radius_x, radius_y = (float(attributes[key]) for key in ("cx", "cy", "rx", "ry"))
            degrees = math.degrees(float(attributes.get("theta", 0)))
            return shapes.make_ellipse(center_x, center_y, radius_x, radius_y, degrees)
        case "point":
            return shapes.make_line((attributes["cx"], attributes["cy"]))
        case "polygon" | "polyline":
            points = zip(attributes["all_points_x"], attributes["all_points_y"], strict=True)
            make_shape = shapes.make_polygon if attributes["name"] == "polygon" else shapes.make_line
            return make_shape([value for point in points for value in point])
    raise ValueError(f"the shape type '{attributes['name']}' is not supported")
