import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from defectray.core.errors import UnreadableError
from defectray.imaging.decode import count_pages, decode_image, decode_pages
from defectray.imaging.orientation import ORIENTATION_TAG, read_orientation
from defectray.imaging.pages import MAX_PAGES
from image_helpers import COLOR_IMAGE, GRAY_IMAGE

GRAY = GRAY_IMAGE[..., 0]


def encode_pages(*pages, bigtiff=False, byteorder="<"):
    """Each page is an array and the options to write it with."""
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, bigtiff=bigtiff, byteorder=byteorder) as writer:
        for samples, options in pages:
            writer.write(samples, metadata=None, **options)
    return buffer.getvalue()


def encode_page(samples, **options):
    return encode_pages((samples, options))


def build_samples(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max + 1, shape, dtype)


def build_scene(seed):
    return cv2.resize(build_samples((6, 8), np.uint8, seed), (640, 480), interpolation=cv2.INTER_LINEAR)


def get_page_numbers(data):
    return [page.number for page in decode_pages(data)]


def get_error_status(data):
    with pytest.raises(UnreadableError) as error_info:
        list(decode_pages(data))
    return error_info.value.status


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd", "lzma"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("is_planar", [False, True])
def test_rgba_round_trips_without_alpha_in_every_layout(compression, dtype, is_planar):
    rgba = build_samples((20, 30, 4), dtype)
    options = {"photometric": "rgb", "extrasamples": ["unassalpha"], "compression": compression}
    samples = rgba
    if is_planar:
        samples = np.moveaxis(rgba, 2, 0)
        options["planarconfig"] = "separate"
    striped = encode_pages((samples, options | {"rowsperstrip": 7}))
    tiled = encode_pages((samples, options | {"tile": (16, 16)}), bigtiff=True, byteorder=">")
    assert np.array_equal(decode_image(striped), rgba[..., :3])
    assert np.array_equal(decode_image(tiled), rgba[..., :3])


@pytest.mark.parametrize(("bit_depth", "scale"), [(1, 255), (2, 85), (4, 17), (8, 1), (12, 16), (16, 1)])
def test_white_is_zero_is_inverted_at_every_bit_depth(bit_depth, scale):
    dtype = np.uint8 if bit_depth <= 8 else np.uint16
    expected = build_samples((20, 32), dtype) >> (np.iinfo(dtype).bits - bit_depth)
    data = encode_page(2**bit_depth - 1 - expected, photometric="miniswhite", bitspersample=bit_depth)
    assert np.array_equal(decode_image(data)[..., 0], expected * scale)


def test_extra_samples_of_a_gray_image_are_alpha_or_color():
    samples = build_samples((20, 30, 3), np.uint16)
    with_alpha = encode_page(samples[..., :2], photometric="minisblack", extrasamples=["unassalpha"])
    assert np.array_equal(decode_image(with_alpha), samples[..., :1])
    assert np.array_equal(decode_image(encode_page(samples, photometric="minisblack", planarconfig="contig")), samples)
    multispectral = encode_page(build_samples((20, 30, 6), np.uint8), photometric="minisblack", planarconfig="contig")
    assert get_error_status(multispectral) == "unsupported"


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("L", "jpeg"),
        ("P", "tiff_lzw"),
        ("RGB", "jpeg"),
        ("CMYK", "raw"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "raw"),
        ("LAB", "raw"),
    ],
)
def test_each_page_matches_libtiff(mode, compression):
    first, second = (Image.fromarray(pixels).convert(mode) for pixels in (COLOR_IMAGE, COLOR_IMAGE[::-1]))
    buffer = io.BytesIO()
    first.save(buffer, "TIFF", compression=compression, save_all=True, append_images=[second])
    _, expected_pages = cv2.imdecodemulti(np.frombuffer(buffer.getvalue(), np.uint8), cv2.IMREAD_ANYCOLOR)
    assert len(expected_pages) == 2
    for page, expected in zip(decode_pages(buffer.getvalue()), expected_pages, strict=True):
        assert np.array_equal(page.pixels, np.atleast_3d(expected)[..., ::-1])


@pytest.mark.parametrize("thumbnail_options", [{}, {"subfiletype": 1}], ids=["unflagged", "flagged"])
def test_a_thumbnail_on_page_1_is_skipped(thumbnail_options):
    rotation = {"extratags": [(ORIENTATION_TAG, "H", 1, 6, True)]}
    data = encode_pages((GRAY[::4, ::4], thumbnail_options), (GRAY, rotation), (GRAY, {}))
    assert get_page_numbers(data) == [2, 3]
    assert count_pages(data) == 2
    assert read_orientation(data) == 6
    assert np.array_equal(decode_image(data), np.rot90(GRAY_IMAGE, -1))


def test_pyramid_levels_are_skipped_but_a_smaller_view_is_not():
    scene = build_scene(0)
    level = cv2.resize(scene, (320, 240), interpolation=cv2.INTER_AREA)
    other_view = build_scene(1)[::2, ::2]
    assert get_page_numbers(encode_pages((scene, {}), (level, {}), (other_view, {}))) == [1, 3]
    assert get_page_numbers(encode_pages((scene, {"subifds": 1}), (level, {"subfiletype": 1}), (scene, {}))) == [1, 2]


def test_the_full_image_may_be_a_child_of_its_thumbnail():
    data = encode_pages((GRAY[::2, ::2], {"subifds": 1, "subfiletype": 1}), (GRAY, {}))
    assert np.array_equal(decode_image(data), GRAY_IMAGE)


@pytest.mark.parametrize("bigtiff", [False, True])
def test_no_truncation_hides_a_page(bigtiff):
    data = encode_pages(*[(GRAY[:8, :8], {"rowsperstrip": 3})] * 2, bigtiff=bigtiff)
    assert get_page_numbers(data) == [1, 2]
    assert {get_error_status(data[:length]) for length in range(4, len(data), 3)} == {"truncated"}


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_truncation_within_the_trailing_tag_values_is_detected(mode):
    buffer = io.BytesIO()
    Image.fromarray(COLOR_IMAGE).convert(mode).save(buffer, "TIFF", compression="tiff_lzw")
    assert get_error_status(buffer.getvalue()[:-2]) == "truncated"


@pytest.mark.parametrize("byte_count", [0, 1 << 20])
def test_a_single_uncompressed_strip_needs_no_valid_byte_count(byte_count):
    file = io.BytesIO(encode_page(GRAY))
    with tifffile.TiffFile(file) as tiff:
        tiff.pages[0].tags["StripByteCounts"].overwrite(byte_count)
    assert np.array_equal(decode_image(file.getvalue()), GRAY_IMAGE)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd", "jpeg"])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 16}, {"tile": (16, 16)}], ids=["strips", "tiles"])
def test_a_short_segment_is_not_padded(compression, layout, caplog):
    file = io.BytesIO(encode_page(GRAY, compression=compression, **layout))
    with tifffile.TiffFile(file) as tiff:
        tag = tiff.pages[0].tags["TileByteCounts" if "tile" in layout else "StripByteCounts"]
        tag.overwrite((tag.value[0] - 32, *tag.value[1:]))
    assert get_error_status(file.getvalue()) == "corrupt"
    assert not caplog.records


def test_a_missing_tile_is_not_filled_in():
    tiles = iter([GRAY[:16, :16], None])
    assert get_error_status(encode_page(tiles, shape=(16, 32), dtype=np.uint8, tile=(16, 16))) == "corrupt"


def test_damaged_files_raise_only_unreadable_error():
    data = encode_pages(*[(COLOR_IMAGE[:8, :8], {"compression": "lzw", "rowsperstrip": 4})] * 2)
    rng = np.random.default_rng(0)
    statuses = set()
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.integers(4, len(data))] = rng.integers(256)
        try:
            list(decode_pages(bytes(damaged)))
        except UnreadableError as error:
            statuses.add(error.status)
    assert {"corrupt", "truncated"} <= statuses


def test_the_page_count_is_limited():
    page = (GRAY[:2, :2], {})
    assert count_pages(encode_pages(*[page] * MAX_PAGES)) == MAX_PAGES
    assert get_error_status(encode_pages(*[page] * (MAX_PAGES + 1))) == "too_large"
