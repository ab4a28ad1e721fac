import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from defectray.core.errors import UnreadableError
from defectray.imaging.decode import decode_image, decode_pages, encode_png, is_image_name, read_plain_jpeg_header
from defectray.imaging.orientation import ORIENTATION_TAG, apply_orientation
from image_helpers import COLOR_IMAGE, GRAY_IMAGE, encode_image


def get_error_status(data):
    with pytest.raises(UnreadableError) as error_info:
        decode_image(data)
    return error_info.value.status


def build_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


@pytest.mark.parametrize("file_format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_formats_round_trip(file_format):
    assert np.array_equal(decode_image(encode_image(COLOR_IMAGE, file_format, lossless=True)), COLOR_IMAGE)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_png_round_trips(channels):
    pixels = np.random.default_rng(0).integers(0, 65536, (20, 30, channels), np.uint16)
    assert np.array_equal(decode_image(encode_png(pixels)), pixels)


def test_planar_16_bit_tiff_round_trips():
    planes = np.random.default_rng(0).integers(0, 65536, (3, 20, 30), np.uint16)
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, planes, photometric="rgb", planarconfig="separate", compression="zlib")
    assert np.array_equal(decode_image(buffer.getvalue()), np.moveaxis(planes, 0, 2))


def test_jpeg_exif_orientation_is_applied():
    unrotated = decode_image(encode_image(COLOR_IMAGE, "JPEG"))
    rotated = decode_image(encode_image(COLOR_IMAGE, "JPEG", exif=build_exif(6)))
    assert np.array_equal(rotated, np.rot90(unrotated, -1))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_apply_orientation_matches_the_decoder(orientation, file_format):
    data = encode_image(COLOR_IMAGE, file_format, exif=build_exif(orientation), lossless=True)
    assert np.array_equal(decode_image(data), apply_orientation(COLOR_IMAGE, orientation))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.6, 0.9])
def test_truncated_file_is_rejected(file_format, fraction):
    data = encode_image(COLOR_IMAGE, file_format)
    assert get_error_status(data[: int(len(data) * fraction)]) == "truncated"


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("pixels", [COLOR_IMAGE, GRAY_IMAGE[..., 0]], ids=["color", "gray"])
def test_truncated_jpeg_is_rejected_despite_an_end_marker_or_zero_padding(pixels, progressive):
    data = encode_image(pixels, "JPEG", progressive=progressive)
    for length in np.random.default_rng(0).integers(len(data) // 2, len(data) - 30, 8):
        assert get_error_status(data[:length] + b"\xff\xd9") in ("truncated", "corrupt")
        assert get_error_status(data[:length].ljust(len(data), b"\0")) in ("truncated", "corrupt")


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("pixels", [COLOR_IMAGE, GRAY_IMAGE[..., 0]], ids=["color", "gray"])
def test_complete_jpeg_is_decoded_despite_a_trailer_or_padding(pixels, progressive):
    data = encode_image(pixels, "JPEG", progressive=progressive)
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR).reshape(48, 64, -1)[..., ::-1]
    for variant in (data, data + b"camera trailer", data[:-2] + bytes(40) + data[-2:]):
        assert np.array_equal(decode_image(variant), expected)


def test_error_status_identifies_the_cause():
    png = encode_png(GRAY_IMAGE)
    oversized_header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    oversized_png = png[:12] + oversized_header + struct.pack(">I", zlib.crc32(oversized_header)) + png[33:]
    assert get_error_status(oversized_png) == "too_large"
    assert get_error_status(png[:60] + bytes(20) + png[80:]) == "corrupt"
    assert get_error_status(b"") == "empty"
    assert get_error_status(b"<html>404</html>") == "not_an_image"
    assert get_error_status(encode_image(GRAY_IMAGE[..., 0].astype(np.float32), "TIFF")) == "unsupported"


@pytest.mark.parametrize("name", ["a.jfif", "a.JPE", "a.pgm", "a.ppm", "a.pbm", "a.pnm", "a.pam", "a.btf", "a.mpo"])
def test_less_common_extensions_are_images(name):
    assert is_image_name(f"archive/{name}")


def build_frames(pixels, count):
    return [np.roll(pixels, 5 * index, axis=1) for index in range(count)]


def encode_frames(frames, file_format, **options):
    first, *others = map(Image.fromarray, frames)
    buffer = io.BytesIO()
    first.save(buffer, file_format, save_all=True, append_images=others, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("file_format", "pixels"),
    [
        ("PNG", COLOR_IMAGE),
        ("PNG", GRAY_IMAGE[..., 0]),
        ("PNG", GRAY_IMAGE[..., 0] * np.uint16(257)),
        ("WEBP", COLOR_IMAGE),
    ],
    ids=["png-color", "png-gray", "png-16-bit", "webp"],
)
def test_every_frame_of_an_animation_is_decoded(file_format, pixels):
    frames = build_frames(pixels, 3)
    data = encode_frames(frames, file_format, lossless=True)
    pages = list(decode_pages(data))
    assert [page.number for page in pages] == [1, 2, 3]
    assert all(np.array_equal(page.pixels, np.atleast_3d(frame)) for page, frame in zip(pages, frames, strict=True))
    with pytest.raises(UnreadableError, match="truncated"):
        list(decode_pages(data[:-200]))


def test_multi_picture_jpeg_has_a_page_per_view_and_none_for_a_preview():
    first, second = build_frames(COLOR_IMAGE, 2)
    data = encode_frames([first, first[::2, ::2], second], "MPO")
    pages = list(decode_pages(data))
    assert [page.number for page in pages] == [1, 3]
    assert np.array_equal(pages[1].pixels, decode_image(encode_image(second, "JPEG")))
    assert read_plain_jpeg_header(data) is None
    assert read_plain_jpeg_header(encode_frames([first, first[::2, ::2]], "MPO")).size == (64, 48)
    with pytest.raises(UnreadableError, match="truncated"):
        list(decode_pages(data[:-200]))
