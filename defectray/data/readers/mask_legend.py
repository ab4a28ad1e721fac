"""Read the files that name the gray levels or colors of masks."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.data.readers.file_index import FileIndex
from defectray.data.readers.path_names import find_nearest_ancestor, split_words
from defectray.data.sample import MaskLegend, is_good_name
from defectray.storage import tables

_NAME_LIST_FILES = ("class_names.txt", "classes.txt")  # the line number is the value
_EXPLICIT_LEGEND_FILES = ("labelmap.txt", "label_colors.txt", "_classes.csv", "class_dict.csv")
_BACKGROUND_NAMES = {"bg", "unlabeled", "unlabelled", "void"}
_COLOR_LINE_PATTERN = re.compile(r"(\d+)\s+(\d+)\s+(\d+)\s+(.+)")  # "r g b name", as in CamVid

type _Entries = Iterator[tuple[str, str]]  # (value, name)


def read_mask_legends(file_index: FileIndex, good_label: str | None, read_name_lists: bool) -> dict[str, MaskLegend]:
    """Return the legends by directory. Without `read_name_lists`, skip the files that state no values."""
    file_names = _EXPLICIT_LEGEND_FILES + (_NAME_LIST_FILES if read_name_lists else ())
    paths = [path for path in file_index.documents if posixpath.basename(path).lower() in file_names]
    legends: dict[str, MaskLegend] = {}
    for path in sorted(paths, key=lambda path: path.lower().endswith(_NAME_LIST_FILES)):
        if posixpath.dirname(path) in legends:
            file_index.mark_unused(path, "another mask legend takes precedence")
            continue
        location = file_index.resolve_path(path)
        try:
            entries = list(_parse_table(location) if path.lower().endswith(".csv") else _parse_lines(location))
            if not all(name for _, name in entries):
                raise ValueError("a value has no class name")
        except (ValueError, LookupError, OverflowError) as error:
            raise InputError(f"{location} is not a valid mask legend: {error}. Correct it.") from None
        if entries:
            legends[posixpath.dirname(path)] = build_legend(entries, good_label)
            file_index.mark_used(path)
    return legends


def find_mask_legend(mask_path: str, legends: Mapping[str, MaskLegend]) -> MaskLegend:
    """Return the legend in the nearest ancestor directory of `mask_path`, or else the only distinct legend."""
    if not legends:
        return ()
    legend = find_nearest_ancestor(mask_path, legends)
    if legend is None and len(set(legends.values())) > 1:
        raise InputError(f"Several different mask legends could apply to {mask_path}. Copy one into its directory.")
    return legend or next(iter(legends.values()))


def build_legend(entries: Iterable[tuple[str, str]], good_label: str | None = None) -> MaskLegend:
    """Rename the background and the defect-free classes to `GOOD`."""
    return tuple(
        (value, GOOD if _is_background(name) or is_good_name(name, good_label) else name) for value, name in entries
    )


def _is_background(name: str) -> bool:
    words = split_words(name)
    return "background" in words or " ".join(words) in _BACKGROUND_NAMES


def _parse_table(location: str) -> _Entries:
    """Parse Roboflow's `Pixel Value, Class` table, or a table with the columns name, r, g and b."""
    for rows in tables.read_candidate_tables(location):
        for _, cells in rows:
            header = [" ".join(split_words(cell)) for cell in cells]
            name_column = next((name for name in ("class", "class name", "name", "label") if name in header), None)
            if name_column is None or not ("pixel value" in header or {"r", "g", "b"} <= set(header)):
                continue
            records = [dict(zip(header, row, strict=False)) for _, row in rows if row != cells]
            if "pixel value" in header:
                name_by_value = {str(int(float(record["pixel value"]))): record[name_column] for record in records}
                yield from ({"0": GOOD} | name_by_value).items()
            else:
                for record in records:
                    yield _format_color(record[channel] for channel in "rgb"), record[name_column]
            return


def _parse_lines(location: str) -> _Entries:
    """Parse the lines of CVAT and labelme: `name`, `name:r,g,b:...` or `r g b name`."""
    classes: list[tuple[str, str]] = []  # (name, color or "")
    for line in map(str.strip, tables.read_text(location).replace('"', "").splitlines()):
        name, _, attributes = line.partition(":")
        if match := _COLOR_LINE_PATTERN.fullmatch(line):
            classes.append((match[4], _format_color(match.groups()[:3])))
        elif line and not line.startswith("#") and name != "__ignore__":
            channels = re.findall(r"\d+", attributes.partition(":")[0])
            classes.append((name.strip(), _format_color(channels) if len(channels) == 3 else ""))
    if classes and not (is_good_name(classes[0][0]) or any(_is_background(name) for name, _ in classes)):
        classes.insert(0, (GOOD, ""))
    for class_index, (name, color) in enumerate(classes):
        yield str(class_index), name
        yield color or _compute_voc_color(class_index), name


def _format_color(channels: Iterable[str]) -> str:
    return "#" + bytes(map(int, channels)).hex()


def _compute_voc_color(class_index: int) -> str:
    """Pascal VOC's palette distributes the bits of `class_index` over R, G and B, most significant bit first."""
    channels = [sum((class_index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3)]
    return "#" + bytes(channels).hex()
