"""Read the headers of files whose stored score covers only the first frame. See `FIRST_FRAME_CORRECTION`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from defectray import storage
from defectray.core.errors import StorageError
from defectray.storage.entry import FileEntry

_HEADER_BYTES = 128 << 10  # a full EXIF segment has 64 KiB
_MAX_QUEUED_FILES = 1000


def check_single_frames(entries: Sequence[FileEntry]) -> list[bool | None]:
    """Return whether each file has one frame, or None if it cannot be read now."""
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as pool:
        batches = batched(entries, _MAX_QUEUED_FILES, strict=False)
        return [result for batch in batches for result in pool.map(_check_single_frame, batch)]


def _check_single_frame(entry: FileEntry) -> bool | None:
    from defectray.imaging.decode import declares_single_frame

    try:
        is_small = entry.size <= _HEADER_BYTES
        header = storage.read(entry.path) if is_small else storage.read_range(entry.path, 0, _HEADER_BYTES)
    except StorageError as error:
        # A file in Glacier keeps its score. Otherwise every run would repeat the request.
        return True if error.status == "archived" else None
    return declares_single_frame(header)
