"""Find a table's header, and convert the rows of other layouts to the columns of the label table.

The layouts are one row per label, Kaggle's run-length masks, one 0/1 column per class, and boxes without a header.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.data import shapes
from defectray.data.readers.annotation import DEFAULT_LABEL
from defectray.data.readers.path_names import UNLABELED_NAMES
from defectray.data.sample import is_good_name, normalize_name
from defectray.imaging.decode import is_image_name
from defectray.storage import tables

BASE_COLUMNS = ("image", "label", "mask", "group", "split", "synthetic", "source_group", "background_group")
CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")  # one box per row; read, but never written
RUN_LENGTH_COLUMN = "encodedpixels"
_IMAGE_AND_LABEL_COLUMN = "imageid_classid"  # cells such as 0002cc93b.jpg_1
KNOWN_COLUMNS = {
    *BASE_COLUMNS,
    *CORNER_COLUMNS,
    *("other_labels", "boxes", "feedback", "alarm", RUN_LENGTH_COLUMN, _IMAGE_AND_LABEL_COLUMN),
}
_COLUMN_ALIASES = {
    "image": (
        *("image_path", "filename", "file_name", "file", "path", "image_name", "filepath"),
        *("file_path", "imagepath", "imagename", "image_file", "img", "imageid", "image_id", "id"),
    ),
    "label": ("class", "class_name", "category", "classname", "defect_type", "defect_class", "classid", "class_id"),
    "mask": ("mask_path",),
    RUN_LENGTH_COLUMN: ("encoded_pixels", "rle", "rle_mask", "mask_rle"),
}
_RUN_LENGTH_ALIASES = {_IMAGE_AND_LABEL_COLUMN: ("image_label", "image_id_class_id")}
_CORNER_ALIASES = (("x_min", "y_min", "x_max", "y_max"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"))
_NULL_VALUES = {"nan", "none", "null", "n/a", "na", "#n/a", "-"}
_INDICATOR_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_MAX_TITLE_ROWS = 100

type _Rows = Iterator[tuple[int, dict[str, str]]]  # (line number, cells by column)


class TableLayout(NamedTuple):
    column_names: list[str]
    rows: _Rows  # with the label table's columns


def find_layout(location: str) -> TableLayout | None:
    """Return None if the file is not a table of labels. The search skips title lines and determines the separator."""
    for rows in tables.read_candidate_tables(location):
        is_first_wide_row = True  # any earlier one is an unknown header, or a row that must not be skipped
        for line_number, cells in itertools.islice(rows, _MAX_TITLE_ROWS):
            names = _normalize_column_names(cells)
            if RUN_LENGTH_COLUMN in names and ("image" in names or _IMAGE_AND_LABEL_COLUMN in names):
                return TableLayout(names, _convert_run_length_rows(_name_cells(rows, names, location), location))
            if "image" in names and "label" in names:
                return TableLayout(names, _name_cells(rows, names, location))
            if "image" in names and len(names) > 1:
                if layout := _convert_one_hot_rows(list(rows), names, location):
                    return layout
            elif is_first_wide_row and _is_box_row(cells):
                return _convert_box_rows(itertools.chain([(line_number, cells)], rows), location)
            is_first_wide_row &= sum(map(bool, cells)) < 5
    return None


def get_nullable_cell(row: dict[str, str], column: str) -> str:
    cell = row.get(column, "")
    return "" if cell.lower() in _NULL_VALUES else cell


def parse_run_lengths(cell: str) -> shapes.Shape:
    """Parse pairs of a 1-based start and a length. The message of a ValueError continues the phrase "line N"."""
    try:
        starts, lengths = np.array(re.split(r"[\s,]+", cell.strip("[] ")), np.int64).reshape(-1, 2).T
        return shapes.make_pixel_runs(starts - 1, lengths)
    except ValueError, OverflowError:
        raise ValueError(
            "has an invalid run-length mask. Use pairs of start and length, with ascending starts counted from 1"
        ) from None


def _normalize_column_names(cells: list[str]) -> list[str]:
    """Map known columns and their aliases to the canonical names. Other names are unchanged."""
    names = [re.sub(r"[- ]", "_", normalize_name(cell)).strip("_*:#") for cell in cells]
    _apply_aliases(names, _COLUMN_ALIASES)
    if RUN_LENGTH_COLUMN in names:
        _apply_aliases(names, _RUN_LENGTH_ALIASES)
    for aliases in _CORNER_ALIASES:
        if set(aliases) <= set(names):
            _apply_aliases(names, {name: (alias,) for name, alias in zip(CORNER_COLUMNS, aliases, strict=True)})
    return [name if name in KNOWN_COLUMNS else cell for name, cell in zip(names, cells, strict=True)]


def _apply_aliases(names: list[str], aliases_by_name: Mapping[str, tuple[str, ...]]) -> None:
    for canonical_name, aliases in aliases_by_name.items():
        alias = next((alias for alias in aliases if alias in names), None)
        if alias and canonical_name not in names:
            names[names.index(alias)] = canonical_name


def _name_cells(rows: Iterable[tables.NumberedRow], names: list[str], location: str) -> _Rows:
    for name in KNOWN_COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"{location} has the column '{name}' twice. Remove one.")
    for line_number, cells in rows:
        may_be_header = not any(map(is_image_name, cells))
        if may_be_header and _normalize_column_names(cells) == names:  # concatenated tables repeat the header
            continue
        if any(cells[len(names) :]):
            raise InputError(
                f"{location}, line {line_number} has more cells than the header. "
                "Quote cells that contain the separator."
            )
        yield line_number, dict(zip(names, cells, strict=False))


def _convert_run_length_rows(rows: _Rows, location: str) -> _Rows:
    """An empty mask states that the class is absent. An image's largest class comes first, as its main class."""
    rows_by_image: dict[str, list[tuple[int, dict[str, str]]]] = defaultdict(list)
    for line_number, row in rows:
        if _IMAGE_AND_LABEL_COLUMN in row:
            row["image"], _, row["label"] = row.pop(_IMAGE_AND_LABEL_COLUMN).rpartition("_")
        cell = get_nullable_cell(row, RUN_LENGTH_COLUMN)
        row[RUN_LENGTH_COLUMN] = "" if cell in ("-1", "[]") else cell
        row["label"] = re.sub(r"^(\d+)\.0$", r"\1", get_nullable_cell(row, "label"))  # pandas writes 1 as 1.0
        rows_by_image[row.get("image", "")].append((line_number, row))

    def compute_area(numbered_row: tuple[int, dict[str, str]]) -> float:
        try:
            return parse_run_lengths(numbered_row[1][RUN_LENGTH_COLUMN]).approximate_area
        except ValueError as error:
            raise InputError(f"{location}, line {numbered_row[0]} {error}.") from None

    labels = {row["label"] for image_rows in rows_by_image.values() for _, row in image_rows} - {""}
    for image_rows in rows_by_image.values():
        marked_rows = [(line_number, row) for line_number, row in image_rows if row[RUN_LENGTH_COLUMN]]
        if len(marked_rows) > 1:
            marked_rows.sort(key=compute_area, reverse=True)
        for line_number, row in marked_rows:
            yield line_number, row | {"label": row["label"] or DEFAULT_LABEL}
        if not marked_rows:
            line_number, row = image_rows[0]
            # A single row that selects one of several classes labels the image, even without a mask.
            is_labeled = len(image_rows) == 1 and len(labels) > 1 and row["label"] not in ("", "0")
            yield line_number, row | {"label": row["label"] if is_labeled else GOOD}


def _convert_one_hot_rows(rows: list[tables.NumberedRow], names: list[str], location: str) -> TableLayout | None:
    """Return None unless the unknown columns with a 0 or a 1 hold nothing else. A row without a 1 labels nothing."""
    if any(any(cells[len(names) :]) for _, cells in rows):
        return None
    named_rows = list(_name_cells(rows, names, location))
    cells_by_name = {
        name: {row.get(name, "").lower() for _, row in named_rows} - {""}
        for name in names
        if name and name not in KNOWN_COLUMNS
    }
    class_names = [name for name, cells in cells_by_name.items() if not cells.isdisjoint(_INDICATOR_VALUES)]
    cells = {cell for name in class_names for cell in cells_by_name[name]}
    if not cells <= _INDICATOR_VALUES.keys() or not any(_INDICATOR_VALUES[cell] for cell in cells):
        return None
    if len(class_names) == 1 < len(cells_by_name):  # one flag among other metadata
        return None
    class_names = [name for name in class_names if normalize_name(name) not in UNLABELED_NAMES]
    has_only_good_column = len(class_names) == 1 and is_good_name(class_names[0].lower().removeprefix("is_"))

    def convert_rows() -> _Rows:
        for line_number, row in named_rows:
            labels = [name for name in class_names if _INDICATOR_VALUES[row.get(name, "").lower()]]
            if has_only_good_column and row.get(class_names[0]):
                labels = [GOOD if labels else DEFAULT_LABEL]
            known_cells = {name: cell for name, cell in row.items() if name in KNOWN_COLUMNS}
            for label in labels:
                yield line_number, known_cells | {"label": label}

    return TableLayout(names, convert_rows())


def _is_box_row(cells: list[str]) -> bool:
    """Whether `cells` are `image, x1, y1, x2, y2, class`, as in RetinaNet's tables, which have no header."""
    if len(cells) < 6 or any(cells[6:]) or not is_image_name(cells[0]):
        return False
    return not any(cells[1:]) or (
        all(map(_NUMBER_PATTERN.fullmatch, cells[1:5])) and not _NUMBER_PATTERN.fullmatch(cells[5])
    )


def _convert_box_rows(rows: Iterable[tables.NumberedRow], location: str) -> TableLayout:
    """A row with only an image is a negative example."""
    names = ["image", *CORNER_COLUMNS, "label"]
    converted_rows = (
        (line_number, row if any(list(row.values())[1:]) else {"image": row["image"], "label": GOOD})
        for line_number, row in _name_cells(rows, names, location)
    )
    return TableLayout(names, converted_rows)
