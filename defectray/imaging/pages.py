"""What the decoders of all formats share: a lazily decoded page, the size limits, and the errors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from defectray.core.errors import UnreadableError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PAGES = 256
MAX_PAGE_PIXELS = 170_000_000
MAX_FILE_PIXELS = 1_000_000_000


class EncodedPage(NamedTuple):
    number: int  # the position in the file, from 1
    pixel_count: int
    decode: Callable[[], np.ndarray]  # returns (H, W) or (H, W, C)
    orientation: int = 1  # to apply to the result of `decode`


def check_page_count(page_count: int) -> None:
    if page_count > MAX_PAGES:
        raise UnreadableError("too_large", f"the file has more than {MAX_PAGES} pages or frames")


def check_pixel_counts(pixel_counts: Sequence[int]) -> None:
    """`pixel_counts` has one element per page."""
    if max(pixel_counts) > MAX_PAGE_PIXELS:
        raise build_too_large_error()
    if sum(pixel_counts) > MAX_FILE_PIXELS:
        raise UnreadableError("too_large", f"the pages have more than {MAX_FILE_PIXELS:,} pixels in total")


def scale_to_full_range(samples: np.ndarray, max_value: int) -> np.ndarray:
    """Map 0 to `max_value` onto the range of uint8, or of uint16 if `max_value` exceeds 255."""
    dtype = np.uint8 if max_value <= 255 else np.uint16
    white_level = np.iinfo(dtype).max
    if max_value == white_level:
        return samples.astype(dtype)
    lookup_table = np.rint(np.arange(max_value + 1) * (white_level / max_value)).astype(dtype)
    return lookup_table[samples]


def build_truncated_error() -> UnreadableError:
    return UnreadableError("truncated", "the file is truncated")


def build_corrupt_error() -> UnreadableError:
    return UnreadableError("corrupt", "the image data is corrupt")


def build_too_large_error() -> UnreadableError:
    return UnreadableError("too_large", f"the image has more than {MAX_PAGE_PIXELS:,} pixels")
