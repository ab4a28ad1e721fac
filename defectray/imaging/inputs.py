"""The kinds of image that the Python API accepts."""

import os

import numpy as np
from PIL import Image

from defectray import storage
from defectray.core.errors import UnreadableError
from defectray.imaging.decode import validate_pixels
from defectray.imaging.orientation import ORIENTATION_TAG, apply_orientation
from defectray.imaging.pages import build_corrupt_error, build_truncated_error, check_pixel_counts

type ImageInput = storage.Location | bytes | np.ndarray | Image.Image

_GRAY_MODES = ("1", "L", "LA")


def read_image_input(image: ImageInput) -> bytes | np.ndarray:
    """Return the bytes of a file, which may have several pages, or validated (H, W, C) pixels."""
    if isinstance(image, str | os.PathLike):
        return storage.read(storage.resolve(image))
    if isinstance(image, bytes):
        return image
    if isinstance(image, np.ndarray):
        return validate_pixels(image)
    if isinstance(image, Image.Image):
        return _convert_pil_image(image)
    raise TypeError(f"image must be a path, bytes, a NumPy array or a PIL image, not {type(image).__name__}.")


def _convert_pil_image(image: Image.Image) -> np.ndarray:
    """Return the pixels that decoding the image's file would give: upright, and without alpha."""
    check_pixel_counts([image.width * image.height])
    try:
        # A JPEG's further frames are usually previews.
        page_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        image.load()  # first, because it applies and removes a TIFF's orientation
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
    except (OSError, SyntaxError) as error:
        raise build_truncated_error() if "truncated" in str(error).lower() else build_corrupt_error() from None
    if page_count > 1:
        raise UnreadableError(
            "unsupported",
            f"the PIL image has {page_count} pages; pass its path or bytes to score them all, or `image.copy()` to "
            "score the current one",
        )
    if image.mode.startswith("I"):  # 16 bits in either byte order, or 32 bits
        pixels = np.asarray(image)
        if pixels.size and pixels.min() >= 0 and pixels.max() <= np.iinfo(np.uint16).max:
            pixels = pixels.astype(np.uint16)
    elif image.mode in ("L", "RGB", "RGBA", "F"):
        pixels = np.asarray(image)
    else:
        pixels = np.asarray(image.convert("L" if image.mode in _GRAY_MODES else "RGBA"))
    return validate_pixels(apply_orientation(pixels, orientation))
