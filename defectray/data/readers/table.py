"""Read and write the label table. `table_layouts` converts other tables to its columns."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NotRequired, TypedDict, cast

from defectray import storage
from defectray.core.errors import InputError
from defectray.data import shapes
from defectray.data.readers.annotation import AmbiguousNumberError, parse_corners
from defectray.data.readers.file_index import AmbiguousNameError, FileIndex
from defectray.data.readers.table_layouts import (
    BASE_COLUMNS,
    CORNER_COLUMNS,
    KNOWN_COLUMNS,
    RUN_LENGTH_COLUMN,
    find_layout,
    get_nullable_cell,
    parse_run_lengths,
)
from defectray.data.readers.table_paths import TablePathResolver
from defectray.data.sample import ClassAnnotation, Sample, is_good_name, parse_split_name
from defectray.storage import tables

EXTENSIONS = (".csv", ".tsv", ".txt", ".parquet")
_BOOLEAN_VALUES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}


class LabelTableRow(TypedDict):
    """The stored columns. The columns in `Sample.extra` follow them."""

    image: str
    label: str
    mask: str
    group: str
    split: str
    synthetic: str  # "true" or "false"
    source_group: str
    background_group: str
    feedback: NotRequired[str]  # "true"
    alarm: NotRequired[str]  # `Sample.false_positive_box`, as "x0 y0 x1 y1"
    other_labels: NotRequired[str]  # joined by "|", with a literal "|" doubled
    boxes: NotRequired[str]  # JSON list of [x0, y0, x1, y1], each followed by its class index unless that is 0


def read_table(location: str, file_index: FileIndex | None = None) -> list[Sample]:
    """Return one sample per row. `file_index` saves a second listing if it is that of the table's directory."""
    layout = find_layout(location)
    if layout is None:
        raise InputError(f"{location} has no header with the columns 'image' and 'label'. Add one.")
    resolver = TablePathResolver(storage.get_parent(location), file_index)
    samples = []
    for line_number, row in layout.rows:
        try:
            samples.append(parse_row(row, resolver.resolve_path))
        except AmbiguousNameError as error:
            raise InputError(f"{location}, line {line_number}: {error}. Use a path relative to the table.") from None
        except ValueError as error:
            raise InputError(f"{location}, line {line_number} {error}.") from None
    if not samples:
        raise InputError(f"{location} has a header but no rows with a label. Add one row per image.")
    return samples


def write_table(location: str, samples: list[Sample]) -> None:
    rows = [serialize_sample(sample) for sample in samples]
    column_names = list(dict.fromkeys([*BASE_COLUMNS, *(name for row in rows for name in row)]))
    tables.write_csv(location, column_names, ([row.get(name, "") for name in column_names] for row in rows))


def get_class_level(class_index: int) -> int:
    """Return a class's gray level in its row's mask: 255 for the main class, then one less per `other_labels` entry."""
    return 255 - class_index


def serialize_sample(sample: Sample) -> dict[str, str]:
    """Return a `LabelTableRow` plus `sample.extra`. `sample` may have one mask at most, and only pixel boxes."""
    row: LabelTableRow = {
        "image": sample.image,
        "label": sample.label,
        "mask": sample.mask,
        "group": sample.group,
        "split": sample.split,
        "synthetic": "true" if sample.synthetic else "false",
        "source_group": sample.source_group,
        "background_group": sample.background_group,
    }
    if sample.feedback:
        row["feedback"] = "true"
        row["alarm"] = " ".join(map(str, sample.false_positive_box))
    if sample.other_annotations:
        row["other_labels"] = "|".join(annotation.label.replace("|", "||") for annotation in sample.other_annotations)
    if boxes := _serialize_boxes(sample):
        row["boxes"] = json.dumps(boxes)
    return cast(dict[str, str], row) | sample.extra


def parse_row(row: dict[str, str], resolve_path: Callable[[str], str] = str) -> Sample:
    """Invert `serialize_sample`. The message of a ValueError continues the phrase "line N"."""
    image = row.get("image", "")
    label = row.get("label", "")
    if not image or not label:
        raise ValueError(f"has no {'label' if image else 'image'}. Fill it in or remove the row")
    if label.startswith(("[{", '{"')):
        raise ValueError("has JSON as its label, as in Label Studio's CSV export. Export the project as JSON")
    split = _parse_split(get_nullable_cell(row, "split"))
    synthetic = _parse_boolean(row, "synthetic")
    feedback = _parse_boolean(row, "feedback")
    false_positive_box = _parse_false_positive_box(row.get("alarm", ""))
    annotations = _parse_class_annotations(row, resolve_path)
    sample = Sample(
        image=resolve_path(image),
        label=label,
        group=get_nullable_cell(row, "group"),
        split=split,
        synthetic=synthetic,
        source_group=row.get("source_group", ""),
        background_group=row.get("background_group", ""),
        extra=_get_extra_columns(row),
        feedback=feedback,
        false_positive_box=false_positive_box,
    )
    return sample.with_annotations(annotations[:1] if is_good_name(label) else annotations)


def _serialize_boxes(sample: Sample) -> list[list[int]]:
    boxes = []
    for class_index, annotation in enumerate(sample.class_annotations):
        for shape in annotation.shapes:
            box = [int(coordinate) for coordinate in shape.points]
            if class_index > 0:
                box.append(class_index)
            boxes.append(box)
    return boxes


def _has_corner_columns(row: dict[str, str]) -> bool:
    return all(column in row for column in CORNER_COLUMNS)


def _get_extra_columns(row: dict[str, str]) -> dict[str, str]:
    parsed_columns = KNOWN_COLUMNS if _has_corner_columns(row) else KNOWN_COLUMNS.difference(CORNER_COLUMNS)
    return {column: cell for column, cell in row.items() if column and column not in parsed_columns}


def _parse_split(cell: str) -> str:
    if not cell:
        return ""
    split = parse_split_name(cell)
    if split is None:
        raise ValueError(f"has the split '{cell}'. Use train, val or test")
    return split


def _parse_boolean(row: dict[str, str], column: str) -> bool:
    cell = row.get(column, "")
    if cell.lower() not in _BOOLEAN_VALUES:
        raise ValueError(f"has '{cell}' in the column '{column}'. Use true or false")
    return _BOOLEAN_VALUES[cell.lower()]


def _parse_false_positive_box(cell: str) -> tuple[int, ...]:
    if cell and not re.fullmatch(r"\d+( \d+){3}", cell):
        raise ValueError(f"has '{cell}' in the column 'alarm'. Use 'left top right bottom', or leave it empty")
    return tuple(map(int, cell.split()))


def _parse_class_annotations(row: dict[str, str], resolve_path: Callable[[str], str]) -> list[ClassAnnotation]:
    other_labels_cell = row.get("other_labels", "")
    other_labels = [text.replace("||", "|").strip() for text in re.findall(r"(?:[^|]|\|\|)+", other_labels_cell)]
    labels = [row["label"], *other_labels]
    boxes_by_class = _parse_boxes(row, len(labels))
    if row.get(RUN_LENGTH_COLUMN):
        boxes_by_class[0] = [parse_run_lengths(row[RUN_LENGTH_COLUMN])]
    mask = get_nullable_cell(row, "mask")
    if mask:
        mask = resolve_path(mask)
    annotations = []
    for class_index, label in enumerate(labels):
        value = str(get_class_level(class_index)) if mask and other_labels_cell else ""
        annotations.append(ClassAnnotation(label, mask, value, tuple(boxes_by_class[class_index])))
    return annotations


def _parse_boxes(row: dict[str, str], class_count: int) -> defaultdict[int, list[shapes.Shape]]:
    """Return the boxes by class index, from the column `boxes` and from the corner columns."""
    boxes_by_class: defaultdict[int, list[shapes.Shape]] = defaultdict(list)
    try:
        for values in json.loads(row.get("boxes") or "[]"):
            class_index = int(values[4]) if len(values) > 4 else 0
            boxes_by_class[min(class_index, class_count - 1)].append(shapes.make_box(values[:4]))
        if corner_box := _parse_corner_columns(row):
            boxes_by_class[0].append(corner_box)
    except AmbiguousNumberError as error:
        raise ValueError(f"is ambiguous: {error}. Write it without a thousands separator, as in 1200 or 1.2") from None
    except ValueError, TypeError, LookupError, OverflowError, RecursionError:
        raise ValueError("has a box that is not four numbers. Use left, top, right and bottom in pixels") from None
    return boxes_by_class


def _parse_corner_columns(row: dict[str, str]) -> shapes.Shape | None:
    """Return None if the columns are missing, blank or all zero."""
    if not _has_corner_columns(row) or not any(get_nullable_cell(row, column) for column in CORNER_COLUMNS):
        return None
    corners = parse_corners([row[column] for column in CORNER_COLUMNS])
    if 0 < max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
        raise ValueError("the corners are normalized")
    return shapes.make_box(corners) if any(corners) else None
