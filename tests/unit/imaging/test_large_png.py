"""The decoder for large PNGs, compared with OpenCV's."""

import io

import numpy as np
import pytest
from PIL import Image

from defectray import UnreadableError
from defectray.imaging import decode
from defectray.imaging.orientation import ORIENTATION_TAG

RNG = np.random.default_rng(0)
COLOR = RNG.integers(0, 256, (24, 40, 3), np.uint8)


def save_png(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "PNG", **options)
    return buffer.getvalue()


def decode_both_ways(data, monkeypatch):
    """Return the pixels or the status, with the file treated as small and then as large."""
    outcomes = []
    for min_pixels in (10**9, 0):
        monkeypatch.setattr(decode, "_MIN_LARGE_PNG_PIXELS", min_pixels)
        try:
            pixels = decode.decode_image(data)
            outcomes.append((pixels.dtype, pixels.tolist()))
        except UnreadableError as error:
            outcomes.append(error.status)
    return outcomes


@pytest.mark.parametrize("shape", [(24, 40, 1), (24, 40, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_plain_png_is_decoded_without_opencv(shape, dtype, monkeypatch):
    pixels = RNG.integers(0, np.iinfo(dtype).max, shape, dtype)
    monkeypatch.setattr(decode, "_MIN_LARGE_PNG_PIXELS", 0)
    monkeypatch.delattr(decode.cv2, "imdecode")
    assert np.array_equal(decode.decode_image(decode.encode_png(pixels)), pixels)


def test_other_pngs_have_the_same_pixels(monkeypatch):
    image = Image.fromarray(COLOR)
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    files = [save_png(image.convert(mode)) for mode in ("1", "P", "LA", "RGBA")]
    files += [save_png(image, exif=exif), save_png(image.convert("L"), transparency=7)]
    for data in files:
        expected, actual = decode_both_ways(data, monkeypatch)
        assert actual == expected


def test_damaged_png_has_the_same_status(monkeypatch):
    data = decode.encode_png(COLOR)
    files = [data[:-length] for length in (1, 4, 12, 14, 100)] + [data[:200] + data[-12:]]
    files += [data[:index] + bytes([data[index] ^ 16]) + data[index + 1 :] for index in range(50, len(data) - 12, 101)]
    for damaged_data in files:
        expected, actual = decode_both_ways(damaged_data, monkeypatch)
        assert actual == expected
        assert actual in ("truncated", "corrupt")
