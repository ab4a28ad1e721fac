"""Read YOLO text files, one per image: boxes or polygons in normalized coordinates."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from defectray.core.errors import InputError
from defectray.data import shapes
from defectray.data.readers.annotation import Annotation, LabeledShape
from defectray.data.readers.file_index import FileIndex
from defectray.data.readers.path_names import find_nearest_ancestor
from defectray.storage import tables

UNNAMED_CLASS_PREFIX = "class-"
_LINE_PATTERN = re.compile(r"\s*\d+(\.0*)?([\s,;]+[-+\d.e]+){4,}[\s,;]*", re.IGNORECASE)
_CLASS_LIST_PATTERN = re.compile(r"(^|/)(_?classes\.txt|labels\.txt|[^/]*\.(names|labels))$", re.IGNORECASE)
_DETECTION_LINE_COUNT = 5
_COORDINATE_TOLERANCE = 0.5  # outside [0, 1]; larger values are probably in pixels


class ClassList(NamedTuple):
    names: Mapping[int, str]  # by class index; empty if the classes have no names
    has_keypoints: bool = False


def is_yolo_text(text: str) -> bool:
    return any(_LINE_PATTERN.fullmatch(line) for line in text.splitlines()[:_DETECTION_LINE_COUNT])


def read_class_lists(file_index: FileIndex) -> dict[str, ClassList]:
    """Return the lists in files such as `classes.txt`, by directory."""
    class_lists: dict[str, ClassList] = {}
    for path in filter(_CLASS_LIST_PATTERN.search, file_index.documents):
        lines = tables.read_text(file_index.resolve_path(path)).rstrip().splitlines()
        class_list = ClassList(dict(enumerate(map(str.strip, lines))))
        if not lines:
            continue
        if class_lists.setdefault(posixpath.dirname(path), class_list) != class_list:
            raise InputError(f"{file_index.resolve_path(path)} differs from another class list beside it. Keep one.")
        file_index.mark_used(path)
    return class_lists


def find_class_list(path: str, class_lists: Mapping[str, ClassList]) -> ClassList:
    """Return the list in the nearest ancestor directory of `path`, or else the only distinct list."""
    if nearest_list := find_nearest_ancestor(path, class_lists):
        return nearest_list
    first_list = next(iter(class_lists.values()), ClassList({}))
    if any(class_list != first_list for class_list in class_lists.values()):
        raise ValueError("several different lists of class names could apply to it")
    return first_list


def read_yolo(text: str, class_list: ClassList) -> list[Annotation]:
    annotation = Annotation()
    for line_number, line in enumerate(text.splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            annotation.shapes.append(_parse_line(line, class_list))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    return [annotation]


def _has_visibility_flags(coordinates: list[float]) -> bool:
    """Whether a box is followed by (x, y, visibility) keypoints. The flag 2 cannot be a normalized coordinate."""
    keypoint_values = coordinates[4:]
    flags = set(keypoint_values[2::3])
    return len(keypoint_values) % 3 == 0 and flags <= {0, 1, 2} and (2 in flags or not any(keypoint_values))


def _parse_line(line: str, class_list: ClassList) -> LabeledShape:
    has_decimal_commas = "." not in line and len(re.split(r"[\s;]+", line.strip())) > 4
    if has_decimal_commas:
        line = line.replace(",", ".")
    class_index, *coordinates = map(float, re.findall(r"[^\s,;]+", line))
    if not class_index.is_integer() or (class_list.names and not class_list.names.get(int(class_index))):
        raise ValueError(f"the class {class_index:g} is not in the list of class names")
    if class_list.has_keypoints or _has_visibility_flags(coordinates):
        del coordinates[4:]
    if len(coordinates) % 2:  # predictions end with a confidence
        coordinates.pop()
    is_normalized = all(-_COORDINATE_TOLERANCE <= value <= 1 + _COORDINATE_TOLERANCE for value in coordinates)
    if len(coordinates) < 4 or not is_normalized:
        raise ValueError("expected a class index and at least four normalized coordinates, from 0 to 1")

    label = class_list.names.get(int(class_index), f"{UNNAMED_CLASS_PREFIX}{class_index:g}")
    if len(coordinates) > 4:
        return LabeledShape(label, shapes.make_polygon(coordinates, normalized=True))
    center_x, center_y, width, height = coordinates
    corners = (center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2)
    return LabeledShape(label, shapes.make_box(corners, normalized=True))
