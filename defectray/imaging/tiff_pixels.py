"""Convert the samples of one TIFF page to gray or RGB pixels."""

import cv2
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TIFF, TiffPage

from defectray.core.errors import UnreadableError
from defectray.imaging.pages import build_corrupt_error, scale_to_full_range

_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MAX_SAMPLES_PER_PIXEL = 5  # CMYK and alpha


def get_tiff_orientation(page: TiffPage) -> int:
    orientation = page.tags.valueof("Orientation", 1)
    return int(orientation) if orientation in range(1, 9) else 1


def get_unapplied_orientation(page: TiffPage) -> int:
    """Return the orientation to apply to the result of `decode_tiff_page`. OpenCV always applies the tag itself."""
    return 1 if _requires_libtiff(page) else get_tiff_orientation(page)


def decode_tiff_page(data: bytes, page: TiffPage) -> np.ndarray:
    """Return (H, W) or (H, W, C) pixels without alpha. `data` is the file that `page` belongs to."""
    _check_supported(page)
    if _requires_libtiff(page):
        return _decode_with_libtiff(data, page)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, interleaved samples)
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    if samples.dtype == bool:
        samples = samples.view(np.uint8)
    return _convert_samples(samples, page)


def _check_supported(page: TiffPage) -> None:
    if page.sampleformat not in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.VOID) or page.bitspersample not in range(1, 17):
        raise UnreadableError("unsupported", f"the pixels are {page.dtype}; use 8- or 16-bit unsigned integers")
    max_sample_count = 4 if page.photometric in _GRAY_PHOTOMETRICS else _MAX_SAMPLES_PER_PIXEL
    if page.samplesperpixel > max_sample_count:
        raise UnreadableError("unsupported", f"the image has {page.samplesperpixel} channels; use gray or RGB")
    if page.imagedepth > 1:
        raise UnreadableError("unsupported", "the TIFF is a volume; save one page per slice")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise UnreadableError("unsupported", f"TIFF compression {int(page.compression)} is unknown; use LZW or Deflate")


def _requires_libtiff(page: TiffPage) -> bool:
    """tifffile converts no color space, except through the JPEG codec, and supports few old-style JPEG files."""
    if page.compression == COMPRESSION.OJPEG:
        return True
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression != COMPRESSION.JPEG or page.planarconfig == PLANARCONFIG.SEPARATE
    return page.photometric == PHOTOMETRIC.CIELAB


def _decode_with_libtiff(data: bytes, page: TiffPage) -> np.ndarray:
    """OpenCV reads the directory that the file header links to, so it gets a copy that links to `page`."""
    layout = page.parent.tiff
    link = page.offset.to_bytes(layout.offsetsize, "little" if layout.byteorder == "<" else "big")
    relinked = data[: layout.offsetsize] + link + data[2 * layout.offsetsize :]
    pixels = cv2.imdecode(np.frombuffer(relinked, np.uint8), cv2.IMREAD_ANYCOLOR)
    if pixels is None:
        raise UnreadableError("unsupported", "libtiff cannot decode this YCbCr, CIELAB or old-style JPEG TIFF; use RGB")
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _convert_samples(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    bit_depth = page.bitspersample
    if page.photometric == PHOTOMETRIC.PALETTE:
        return _apply_palette(samples[..., 0], page.colormap)
    if page.photometric in _GRAY_PHOTOMETRICS:
        # GDAL and others label 16-bit RGB as gray with two extra samples.
        is_color = samples.shape[2] >= 3 and not any(kind in _ALPHA_SAMPLES for kind in page.extrasamples[:2])
        samples = samples[..., : 3 if is_color else 1]
        # tifffile reports a missing tag as WhiteIsZero.
        if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
            samples = (2**bit_depth - 1) - samples
        return _expand_bit_depth(samples, bit_depth)
    if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        return _expand_bit_depth(samples[..., :3], bit_depth)
    if page.photometric == PHOTOMETRIC.SEPARATED and samples.shape[2] >= 4:
        return _convert_cmyk(_expand_bit_depth(samples[..., :4], bit_depth))
    if page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW) and samples.shape[2] in (1, 3):
        return _expand_bit_depth(samples, bit_depth)
    raise UnreadableError("unsupported", f"the TIFF has photometric interpretation {page.photometric}; use gray or RGB")


def _expand_bit_depth(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    if bit_depth in (8, 16):
        return samples
    if bit_depth < 8:
        return scale_to_full_range(samples, 2**bit_depth - 1)
    return samples << (16 - bit_depth)  # as OpenCV does, on whose pixels stored models were trained


def _apply_palette(indices: np.ndarray, colormap: np.ndarray | None) -> np.ndarray:
    if colormap is None:
        raise build_corrupt_error()
    # Entries have 16 bits, but some writers store 8-bit values.
    colors = (colormap >> 8 if colormap.max() > 255 else colormap).astype(np.uint8).T  # (entries, 3)
    return np.take(colors, indices, axis=0)


def _convert_cmyk(inks: np.ndarray) -> np.ndarray:
    white_level = np.iinfo(inks.dtype).max
    inverted = white_level - inks
    return (inverted[..., :3] * inverted[..., 3:].astype(np.uint32) // white_level).astype(inks.dtype)
