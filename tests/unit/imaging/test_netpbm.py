import numpy as np
import pytest

from defectray.core.errors import UnreadableError
from defectray.imaging.decode import decode_image, decode_pages, detect_extension, is_image_name
from image_helpers import GRAY_IMAGE, encode_image


def encode_netpbm(samples, max_value, layout="binary"):
    height, width, channel_count = samples.shape
    raster = samples.astype(">u2" if max_value > 255 else "u1").tobytes()
    if layout == "pam":
        return (
            f"P7\nWIDTH {width}\nHEIGHT {height}\nDEPTH {channel_count}\nMAXVAL {max_value}\nENDHDR\n".encode() + raster
        )
    kind = 2 if channel_count == 1 else 3
    if layout == "plain":
        raster = " ".join(map(str, samples.flat)).encode() + b"\n"
    else:
        kind += 3
    return f"P{kind}\n# camera 1\n{width} {height}\n{max_value}\n".encode() + raster


@pytest.mark.parametrize("layout", ["binary", "plain", "pam"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("max_value", [1, 100, 255, 256, 4095, 65535])
def test_the_maximum_value_is_white(max_value, channel_count, layout):
    samples = np.random.default_rng(max_value).integers(0, max_value + 1, (9, 11, channel_count))
    data = encode_netpbm(samples, max_value, layout)
    pixels = decode_image(data)
    assert pixels.dtype == (np.uint8 if max_value <= 255 else np.uint16)
    assert np.abs(pixels - samples / max_value * np.iinfo(pixels.dtype).max).max() <= 0.5 + 1e-9
    assert is_image_name(f"image{detect_extension(data)}")


def test_a_set_bit_is_black():
    is_white = GRAY_IMAGE[:, :61, 0] > GRAY_IMAGE.mean()
    assert np.array_equal(decode_image(encode_image(is_white, "PPM"))[..., 0], is_white * 255)
    assert decode_image(b"P1 3 1\n10 1").ravel().tolist() == [0, 255, 0]


def test_concatenated_images_are_pages():
    frames = [np.full((4, 5, 1), value) for value in (10, 32, 0)]  # whitespace and padding bytes
    pages = list(decode_pages(b"".join(encode_netpbm(frame, 255) for frame in frames) + b"\n"))
    assert [(page.number, page.pixels.mean()) for page in pages] == [(1, 10), (2, 32), (3, 0)]


@pytest.mark.parametrize("layout", ["binary", "plain", "pam"])
def test_every_truncation_is_detected(layout):
    data = encode_netpbm(np.full((4, 5, 1), 7), 4095, layout)
    for length in range(4, len(data) - 1):
        with pytest.raises(UnreadableError, match="truncated"):
            decode_image(data[:length])


@pytest.mark.parametrize(
    ("data", "expected_status"),
    [
        (b"P5 1 1 100\n\xff", "corrupt"),
        (b"P5 1 1 0\n\0", "corrupt"),
        (b"P5 0 1 255\n", "corrupt"),
        (b"P2 2 1 255\n1 -2", "corrupt"),
        (b"P5 1 1 255\n\x01\x02\x03", "corrupt"),
        (b"P5 1 1 255\n\x01P5 1 1 255\n", "truncated"),
        (b"P5 20000 20000 255\n", "too_large"),
        (b"P5 1 1 255\n\x01" * 257, "too_large"),
        (b"P5 is the name of a press", "not_an_image"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_error_status_identifies_the_cause(data, expected_status):
    with pytest.raises(UnreadableError) as error_info:
        decode_image(data)
    assert error_info.value.status == expected_status
