"""Resolve the image and mask paths of a label table."""

import re
from functools import cached_property

from defectray import storage
from defectray.data.readers.file_index import FileIndex, ImageIndex
from defectray.data.readers.mask_pairing import pair_masks
from defectray.imaging.decode import is_image_name

_WINDOWS_ROOT_PATTERN = re.compile(r"[A-Za-z]:/|//")


class TablePathResolver:
    """Paths are relative to `directory`. Bare file names and absolute Windows paths are searched for below it."""

    def __init__(self, directory: str, file_index: FileIndex | None = None) -> None:
        self._directory = directory
        if file_index and file_index.root == directory:
            self._file_index = file_index
        self._first_location_by_pattern: dict[tuple[str, str], str] = {}
        self._exists_by_pattern: dict[tuple[str, str], bool] = {}

    def resolve_path(self, cell: str) -> str:
        if "\\" in cell and (cell.startswith("/") or storage.is_s3(cell)) and storage.is_file(cell):
            return cell  # the backslash is in a file name, and not a separator
        path = cell.replace("\\", "/")
        location = storage.resolve(path, self._directory)
        pattern = _get_path_pattern(path)
        self._first_location_by_pattern.setdefault(pattern, location)
        if "/" in path and not _WINDOWS_ROOT_PATTERN.match(path):
            return location
        has_extension = is_image_name(path) or path.endswith(".json")
        if has_extension and self._pattern_exists(pattern):
            return location
        image = self._search_image(path)
        return self._file_index.resolve_path(image) if image else location

    def _pattern_exists(self, pattern: tuple[str, str]) -> bool:
        """Check only the first path of each pattern, to avoid one storage request per row."""
        if pattern not in self._exists_by_pattern:
            self._exists_by_pattern[pattern] = storage.is_file(self._first_location_by_pattern[pattern])
        return self._exists_by_pattern[pattern]

    def _search_image(self, path: str) -> str | None:
        if not is_image_name(path):  # without an extension, the name would also match the image's mask
            return self._image_index.find_by_name(path)
        return self._image_and_mask_index.find_by_name(path, is_extension_required=True)

    @cached_property
    def _file_index(self) -> FileIndex:
        return FileIndex(self._directory)

    @cached_property
    def _image_index(self) -> ImageIndex:
        return ImageIndex(pair_masks(self._file_index).images)

    @cached_property
    def _image_and_mask_index(self) -> ImageIndex:
        return ImageIndex(self._file_index.images)


def _get_path_pattern(path: str) -> tuple[str, str]:
    """Return the first directory and the case-sensitive extension."""
    first_directory = path.partition("/")[0] if "/" in path else ""
    return first_directory, path[-4:]
