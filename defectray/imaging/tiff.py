"""Find the full-size pages of a TIFF or BigTIFF file, and check that none is missing."""

import io
import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
import tifffile

from defectray.core.errors import UnreadableError
from defectray.imaging.pages import (
    MAX_PAGES,
    EncodedPage,
    build_corrupt_error,
    build_truncated_error,
    check_page_count,
    check_pixel_counts,
)
from defectray.imaging.tiff_pixels import decode_tiff_page, get_tiff_orientation, get_unapplied_orientation

_MAX_DIRECTORIES = 16 * MAX_PAGES  # thumbnails and pyramid levels included
# The tags that decoding depends on, and whose values may be stored outside the directory.
_LAYOUT_TAGS = frozenset({258, 273, 279, 320, 324, 325, 330, 338, 339, 347})
_MAX_THUMBNAIL_SIZE = 256
_MIN_THUMBNAIL_REDUCTION = 4
# A pyramid level without a flag is recognized by the mean brightness of each cell of a grid.
_GRID_SIZE = 16
_MAX_CELL_DIFFERENCE = 0.05  # relative to the brightest cell

_JPEG_END_MARKER = b"\xff\xd9"

_captured_records: ContextVar[list[logging.LogRecord] | None] = ContextVar("tifffile_records", default=None)


def _capture_record(record: logging.LogRecord) -> bool:
    """Divert tifffile's log records inside `_translate_errors`, and pass the application's own."""
    records = _captured_records.get()
    if records is not None:
        records.append(record)
    return records is None


logging.getLogger("tifffile").setLevel(logging.WARNING)
logging.getLogger("tifffile").addFilter(_capture_record)


class _Directory(NamedTuple):
    number: int  # of the top-level directory, from 1
    page: tifffile.TiffPage

    @property
    def pixel_count(self) -> int:
        return self.page.imagelength * self.page.imagewidth


@contextmanager
def open_tiff_pages(data: bytes) -> Iterator[list[EncodedPage]]:
    with _open_full_pages(data) as directories:
        yield [
            EncodedPage(
                directory.number,
                directory.pixel_count,
                partial(_decode_directory, data, directory),
                get_unapplied_orientation(directory.page),
            )
            for directory in directories
        ]


def read_tiff_orientation(data: bytes) -> int:
    """Return the orientation of the first full-size page."""
    with _open_full_pages(data) as directories:
        return get_tiff_orientation(directories[0].page)


@contextmanager
def _open_full_pages(data: bytes) -> Iterator[list[_Directory]]:
    with io.BytesIO(data) as file:  # closing it releases `data`, which tifffile's reference cycles would keep
        with _translate_errors(data):
            # These vendor modes derive directories from the first ones, instead of reading them.
            tiff = tifffile.TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False)
            directories = _select_full_pages(data, _read_directories(data, tiff))
        yield directories


@contextmanager
def _translate_errors(data: bytes) -> Iterator[list[logging.LogRecord]]:
    """Convert tifffile's exceptions to `UnreadableError`, and yield the list that receives its log records."""
    records: list[logging.LogRecord] = []
    try:
        with _captured_records.set(records):
            yield records
    except UnreadableError, MemoryError, ImportError:
        raise
    except Exception:  # the exception type depends on the damaged field and on the codec
        raise (build_truncated_error() if _has_truncated_directory(data) else build_corrupt_error()) from None


def _read_directories(data: bytes, tiff: tifffile.TiffFile) -> list[_Directory]:
    pages = list(islice(tiff.pages, _MAX_DIRECTORIES + 1))
    if len(pages) + sum(len(page.subifds or ()) for page in pages) > _MAX_DIRECTORIES:
        check_page_count(_MAX_DIRECTORIES)
    # tifffile only logs a broken link to the next directory, which would hide the remaining pages.
    if _read_next_offset(data, tiff.tiff, pages[-1].offset) != 0:
        raise tifffile.TiffFileError("the chain of directories is broken")
    if tiff.is_imagej and (tiff.imagej_metadata or {}).get("images", 1) > len(pages):
        raise UnreadableError("unsupported", "the ImageJ stack lacks a directory per image; save it as multi-page TIFF")
    directories = []
    for number, page in enumerate(pages, start=1):
        directories.append(_Directory(number, page.aspage()))
        for child_index, offset in enumerate(page.subifds or ()):
            tiff.filehandle.seek(offset)
            directories.append(_Directory(number, tifffile.TiffPage(tiff, (number - 1, child_index))))
    for directory in directories:
        _check_layout_tags(data, directory.page)
    return directories


def _check_layout_tags(data: bytes, page: tifffile.TiffPage) -> None:
    """tifffile replaces a tag whose values are past the end of the file with its default."""
    layout = page.parent.tiff
    (tag_count,) = struct.unpack_from(layout.tagnoformat, data, page.offset)
    for index in range(tag_count):
        (code,) = struct.unpack_from(
            f"{layout.byteorder}H", data, page.offset + layout.tagnosize + index * layout.tagsize
        )
        if code in _LAYOUT_TAGS and code not in page.tags:
            raise build_truncated_error()


def _read_next_offset(data: bytes, layout: tifffile.TiffFormat, offset: int) -> int:
    """Return the link at the end of the directory at `offset`. Raise `struct.error` if `data` ends before that."""
    (tag_count,) = struct.unpack_from(layout.tagnoformat, data, offset)
    return struct.unpack_from(layout.offsetformat, data, offset + layout.tagnosize + tag_count * layout.tagsize)[0]


def _has_truncated_directory(data: bytes) -> bool:
    is_bigtiff = b"+" in data[2:4]
    if data.startswith(b"II"):
        layout = tifffile.TIFF.BIG_LE if is_bigtiff else tifffile.TIFF.CLASSIC_LE
    else:
        layout = tifffile.TIFF.BIG_BE if is_bigtiff else tifffile.TIFF.CLASSIC_BE
    try:
        (offset,) = struct.unpack_from(layout.offsetformat, data, layout.offsetsize)
        for _ in range(_MAX_DIRECTORIES):
            if offset == 0:
                break
            offset = _read_next_offset(data, layout, offset)
    except struct.error, OverflowError:
        return True
    return False


def _select_full_pages(data: bytes, directories: list[_Directory]) -> list[_Directory]:
    """Drop transparency masks, thumbnails and pyramid levels. Any other small page is kept: it may show a defect."""
    images = [directory for directory in directories if not directory.page.is_mask] or directories
    largest = max(images, key=lambda directory: directory.pixel_count)
    candidates = [directory for directory in images if not _is_thumbnail(directory, largest)]
    check_page_count(len(candidates))
    check_pixel_counts([directory.pixel_count for directory in candidates])
    for directory in candidates:
        _check_segments(data, directory.page)

    @cache
    def compute_grid(index: int) -> np.ndarray:
        pixels = np.atleast_3d(_decode_directory(data, candidates[index]))
        grid = np.atleast_3d(cv2.resize(pixels, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)).mean(axis=2)
        return grid / max(grid.max(), 1)

    def is_pyramid_level(index: int) -> bool:
        return any(
            _has_reduced_shape(candidates[index].page, other.page)
            and np.abs(compute_grid(index) - compute_grid(other_index)).max() <= _MAX_CELL_DIFFERENCE
            for other_index, other in enumerate(candidates)
        )

    return [directory for index, directory in enumerate(candidates) if not is_pyramid_level(index)]


def _is_thumbnail(directory: _Directory, largest: _Directory) -> bool:
    page = directory.page
    if page.is_reduced:
        return directory.pixel_count < largest.pixel_count
    return (
        max(page.imagelength, page.imagewidth) <= _MAX_THUMBNAIL_SIZE
        and page.imagelength * _MIN_THUMBNAIL_REDUCTION <= largest.page.imagelength
        and page.imagewidth * _MIN_THUMBNAIL_REDUCTION <= largest.page.imagewidth
    )


def _has_reduced_shape(page: tifffile.TiffPage, other: tifffile.TiffPage) -> bool:
    """Return whether `page` is at most half as wide as `other`, with the same aspect ratio up to rounding."""
    is_smaller = page.imagewidth < other.imagewidth and page.imagewidth <= math.ceil(other.imagewidth / 2)
    aspect_error = abs(page.imagelength * other.imagewidth - other.imagelength * page.imagewidth)
    return is_smaller and aspect_error <= other.imagewidth + other.imagelength


def _check_segments(data: bytes, page: tifffile.TiffPage) -> None:
    """Require every strip or tile, since tifffile fills in missing ones."""
    byte_counts = page.databytecounts
    if len(page.dataoffsets) == 1 and page.is_contiguous:
        byte_counts = (page.nbytes,)  # some cameras write a wrong count for a single uncompressed strip
    if max(map(sum, zip(page.dataoffsets, byte_counts, strict=True))) > len(data):
        raise build_truncated_error()
    if page.is_tiled:
        check_pixel_counts([page.tiledepth * page.tilelength * page.tilewidth])
    if page.compression == tifffile.COMPRESSION.OJPEG:
        return  # its segments do not follow the strips
    if len(page.dataoffsets) < math.prod(page.chunked) or 0 in page.dataoffsets or 0 in byte_counts:
        raise build_corrupt_error()
    if page.compression == tifffile.COMPRESSION.JPEG:  # libjpeg fills in the missing rows of a segment
        for offset, byte_count in zip(page.dataoffsets, byte_counts, strict=True):
            if data.rfind(_JPEG_END_MARKER, offset, offset + byte_count) < 0:
                raise build_corrupt_error()


def _decode_directory(data: bytes, directory: _Directory) -> np.ndarray:
    with _translate_errors(data) as records:
        pixels = decode_tiff_page(data, directory.page)
    if any(record.levelno >= logging.ERROR for record in records):  # tifffile pads a short strip, and only logs it
        raise build_corrupt_error()
    return pixels
