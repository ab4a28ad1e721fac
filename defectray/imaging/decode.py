"""Decode and encode images. Pixels are (H, W, C) arrays of uint8 or uint16, with C = 1 (gray) or 3 (RGB)."""

import io
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image
from PIL.MpoImagePlugin import MpoImageFile

from defectray.core.errors import UnreadableError
from defectray.imaging.netpbm import is_netpbm, list_netpbm_pages
from defectray.imaging.orientation import ORIENTATION_TAG, apply_orientation, read_orientation
from defectray.imaging.pages import (
    TIFF_SIGNATURES,
    EncodedPage,
    build_corrupt_error,
    build_too_large_error,
    build_truncated_error,
    check_page_count,
    check_pixel_counts,
)

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo"),
    *(".png", ".apng", ".bmp", ".webp"),
    *(".tif", ".tiff", ".btf"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pam"),
)
MAX_BYTES = 1 << 30

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_JPEG_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB"}  # by Pillow mode

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_PNG_SIGNATURE = b"\x89PNG"
_BMP_SIGNATURE = b"BM"
_RIFF_SIGNATURE = b"RIFF"
_JPEG_END_MARKER = b"\xff\xd9"
_PNG_END_CHUNK = b"IEND\xaeB`\x82"
_PNG_EXIF_CHUNK_TYPE = b"eXIf"
_PLAIN_PNG_MODES = ("L", "I;16", "RGB")
_MIN_LARGE_PNG_PIXELS = 2_000_000
_MPO_ENTRIES_TAG = 0xB002

# Failures are reported per file, so the libraries' log output would duplicate them.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
logging.getLogger("imagecodecs").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class Page(NamedTuple):
    number: int  # the position in the file, from 1; a skipped thumbnail keeps its number
    pixels: np.ndarray


def is_image_name(location: str) -> bool:
    """Return whether `location` has an image extension. AppleDouble files (`._*`) are excluded."""
    name = location.rpartition("/")[2].rpartition(os.sep)[2].lower()
    return name.endswith(EXTENSIONS) and name not in EXTENSIONS and not name.startswith("._")


def decode_pages(data: bytes) -> Iterator[Page]:
    """Decode each full-size page or frame in turn. Thumbnails and pyramid levels are skipped.

    Pixels have the file's bit depth, with the EXIF orientation applied and the alpha channel dropped.
    """
    with _open_pages(data) as pages:
        check_pixel_counts([page.pixel_count for page in pages])
        for page in pages:
            yield Page(page.number, validate_pixels(apply_orientation(page.decode(), page.orientation)))


def decode_image(data: bytes) -> np.ndarray:
    """Return the pixels of the first page that `decode_pages` yields."""
    return next(decode_pages(data)).pixels


def count_pages(data: bytes) -> int:
    """Return the number of pages that `decode_pages` yields."""
    with _open_pages(data) as pages:
        return len(pages)


def declares_single_frame(file_prefix: bytes) -> bool:
    """Return whether `file_prefix` has the whole header of a JPEG, PNG or BMP file with one frame."""
    try:
        return getattr(_read_header(file_prefix), "n_frames", 1) == 1
    except UnreadableError:
        return False


def read_plain_jpeg_header(data: bytes) -> Image.Image | None:
    """Return the header of a single-frame, gray or RGB JPEG without EXIF rotation, which the fast decoders require."""
    if not data.startswith(_JPEG_SIGNATURE):
        return None
    header = _read_header(data)
    return header if _is_plain_jpeg(header) and not _list_extra_jpeg_pages(data, header) else None


def decode_reduced_jpeg(data: bytes, header: Image.Image, halving_count: int, gray: bool) -> np.ndarray | None:
    """Decode a plain JPEG at 1 / 2**`halving_count` scale (at most 1/8), or return None if libjpeg cannot.

    The result equals area averaging of the full image, up to rounding.
    """
    height = math.ceil(header.height / 2**halving_count)
    width = math.ceil(header.width / 2**halving_count)
    color_space = "GRAY" if gray else _JPEG_COLOR_SPACES[header.mode]
    pixels = _decode_jpeg_strictly(data, color_space, min_height=height, min_width=width)
    return pixels if pixels is not None and pixels.shape[:2] == (height, width) else None


def validate_pixels(array: np.ndarray) -> np.ndarray:
    """Validate a gray, RGB or RGBA array, and return it as contiguous (H, W, C) without alpha."""
    if array.dtype not in (np.uint8, np.uint16):
        raise UnreadableError("unsupported", f"the pixels are {array.dtype}; use 8- or 16-bit unsigned integers")
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise UnreadableError("unsupported", f"the shape is {array.shape}; use height x width, with 1, 3 or 4 channels")
    return np.ascontiguousarray(pixels[..., :3])


def detect_extension(data: bytes) -> str:
    """Return the file extension for an image that `decode_image` accepts."""
    if is_netpbm(data):
        return ".pnm"
    extensions = {_JPEG_SIGNATURE: ".jpg", _PNG_SIGNATURE: ".png", _BMP_SIGNATURE: ".bmp", _RIFF_SIGNATURE: ".webp"}
    return next((extension for signature, extension in extensions.items() if data.startswith(signature)), ".tif")


def encode_png(pixels: np.ndarray) -> bytes:
    is_color = pixels.ndim == 3 and pixels.shape[2] == 3
    _, encoded = cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if is_color else pixels)
    return encoded.tobytes()


def _open_pages(data: bytes) -> AbstractContextManager[list[EncodedPage]]:
    if not data:
        raise UnreadableError("empty", "the file is empty")
    if data.startswith(TIFF_SIGNATURES):
        from defectray.imaging.tiff import open_tiff_pages  # most processes never need tifffile

        return open_tiff_pages(data)
    if is_netpbm(data):
        return nullcontext(list_netpbm_pages(data))
    header = _read_header(data)
    pixel_count = header.width * header.height
    frame_count = getattr(header, "n_frames", 1)
    check_page_count(frame_count)
    if frame_count > 1 and not isinstance(header, MpoImageFile):
        decode_frame = partial(_decode_animation_frame, data, header)
        return nullcontext([EncodedPage(i + 1, pixel_count, partial(decode_frame, i)) for i in range(frame_count)])
    first_page = EncodedPage(1, pixel_count, partial(_decode_single_image, data, header))
    return nullcontext([first_page, *_list_extra_jpeg_pages(data, header)])


def _decode_single_image(data: bytes, header: Image.Image) -> np.ndarray:
    if data.startswith(_JPEG_SIGNATURE):
        # OpenCV silently fills in missing JPEG data, so libjpeg validates every JPEG.
        jpeg_pixels = _decode_jpeg_strictly(data, _JPEG_COLOR_SPACES.get(header.mode, "RGB"))
        if jpeg_pixels is not None and _is_plain_jpeg(header):
            return jpeg_pixels
    elif (png_pixels := _decode_large_png(data, header)) is not None:
        return png_pixels
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise _build_decoding_error(data)
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _decode_large_png(data: bytes, header: Image.Image) -> np.ndarray | None:
    """Decode in half of OpenCV's time. Return None for a small, damaged, transparent, indexed or EXIF-tagged file."""
    is_large_png = header.format == "PNG" and header.width * header.height >= _MIN_LARGE_PNG_PIXELS
    if not is_large_png or header.mode not in _PLAIN_PNG_MODES or "transparency" in header.info:
        return None
    if not data.endswith(_PNG_END_CHUNK) or _PNG_EXIF_CHUNK_TYPE in data:
        return None
    import imagecodecs

    try:
        return np.asarray(imagecodecs.png_decode(data))
    except imagecodecs.PngError:
        return None


def _decode_animation_frame(data: bytes, animation: Image.Image, index: int) -> np.ndarray:
    """Decode a frame of an animated PNG or WebP. Pillow composes one at a time, whereas OpenCV keeps them all."""
    try:
        animation.seek(index)
        pixels = np.array(animation if animation.mode in ("L", "I;16") else animation.convert("RGB"))
    except OSError, ValueError, SyntaxError, EOFError:
        raise _build_decoding_error(data) from None
    return apply_orientation(pixels, read_orientation(data))


def _list_extra_jpeg_pages(data: bytes, header: Image.Image) -> list[EncodedPage]:
    """Return the further views of a multi-picture JPEG, without its previews, gain maps and depth maps."""
    if not isinstance(header, MpoImageFile):
        return []
    check_page_count(header.n_frames)
    assert header.mpinfo is not None
    primary_format = (header.size, header.mode)
    pages = []
    for index, entry in enumerate(header.mpinfo[_MPO_ENTRIES_TAG][1 : header.n_frames], start=1):
        picture_type = entry["Attribute"]["MPType"]
        if "Thumbnail" in picture_type:
            continue
        is_view = picture_type.startswith("Multi-Frame")
        try:
            container = Image.open(io.BytesIO(data), formats=["JPEG"])  # a failed `seek` would invalidate `header`
            container.seek(index)
        except OSError, ValueError, SyntaxError, EOFError:
            if is_view:
                raise build_truncated_error() from None
            continue  # editors remove auxiliary pictures, and keep their entries
        assert isinstance(container, MpoImageFile)
        if is_view or (container.size, container.mode) == primary_format:
            decode = partial(_decode_embedded_jpeg, data, container.offset)
            pages.append(EncodedPage(index + 1, container.width * container.height, decode))
    return pages


def _decode_embedded_jpeg(data: bytes, offset: int) -> np.ndarray:
    picture = data[offset:]
    return _decode_single_image(picture, _read_header(picture))


def _read_header(data: bytes) -> Image.Image:
    try:
        header = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise build_too_large_error() from None
    except OSError, ValueError:
        if _has_image_signature(data):
            raise _build_decoding_error(data) from None
        raise UnreadableError("not_an_image", "the file is not a JPEG, PNG, BMP, TIFF, WebP or Netpbm image") from None
    check_pixel_counts([header.width * header.height])
    return header


def _has_image_signature(data: bytes) -> bool:
    # A text file may also start with "BM", so the four reserved zero bytes are checked too.
    is_bmp = data.startswith(_BMP_SIGNATURE) and data[6:10] == bytes(4)
    is_webp = data[8:12] == b"WEBP"
    return is_bmp or is_webp or data.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE))


def _is_plain_jpeg(header: Image.Image) -> bool:
    return header.mode in _JPEG_COLOR_SPACES and header.getexif().get(ORIENTATION_TAG, 1) == 1


def _decode_jpeg_strictly(data: bytes, color_space: str, min_height: int = 0, min_width: int = 0) -> np.ndarray | None:
    """Raise on data loss. Return None on a harmless libjpeg warning, such as one about padding bytes."""
    try:
        return simplejpeg.decode_jpeg(data, color_space, min_height=min_height, min_width=min_width, strict=True)
    except ValueError as error:
        message = str(error).lower()
    if "premature end" in message:
        raise build_truncated_error()
    if "corrupt" in message and "extraneous" not in message:
        raise build_corrupt_error()
    return None


def _is_truncated(data: bytes) -> bool:
    """Return whether the file lacks its end marker, or is shorter than its header declares."""
    if data.startswith(_JPEG_SIGNATURE):
        return _JPEG_END_MARKER not in data[-1024:]
    if data.startswith(_PNG_SIGNATURE):
        return _PNG_END_CHUNK not in data
    size_field = data[2:6] if data.startswith(_BMP_SIGNATURE) else data[4:8]  # BMP or RIFF
    return int.from_bytes(size_field, "little") > len(data)


def _build_decoding_error(data: bytes) -> UnreadableError:
    return build_truncated_error() if _is_truncated(data) else build_corrupt_error()
