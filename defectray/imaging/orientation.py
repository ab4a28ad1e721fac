"""EXIF orientation, for annotations in an image's stored coordinates. `decode_image` orients the image itself."""

import io

import numpy as np
from PIL import Image

from defectray.imaging.pages import TIFF_SIGNATURES

ORIENTATION_TAG = 274

_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# Flips apply after the transposition.
_VERTICALLY_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)
_HORIZONTALLY_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)


def read_orientation(data: bytes) -> int:
    """Return the first full page's EXIF orientation, from 1 to 8. A missing or invalid tag gives 1, the identity."""
    if data.startswith(TIFF_SIGNATURES):
        from defectray.imaging.tiff import read_tiff_orientation

        return read_tiff_orientation(data)
    try:
        header = Image.open(io.BytesIO(data))
        if header.format == "PNG" and "exif" not in header.info:
            return 1  # `getexif` would decode the whole PNG to search for a trailing chunk
        orientation = header.getexif().get(ORIENTATION_TAG, 1)
    except OSError, ValueError, SyntaxError:
        return 1
    return orientation if orientation in range(1, 9) else 1


def get_stored_shape(shape: tuple[int, ...], orientation: int) -> tuple[int, int]:
    """Return the height and width that an image of `shape` had before `orientation` was applied."""
    height, width = shape[:2]
    return (width, height) if orientation in _TRANSPOSED_ORIENTATIONS else (height, width)


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Transform `array` from stored to display coordinates."""
    if orientation in _TRANSPOSED_ORIENTATIONS:
        array = array.swapaxes(0, 1)
    if orientation in _VERTICALLY_FLIPPED_ORIENTATIONS:
        array = array[::-1]
    if orientation in _HORIZONTALLY_FLIPPED_ORIENTATIONS:
        array = array[:, ::-1]
    return np.ascontiguousarray(array)
