import numpy as np
import pytest
from PIL import Image

from defectray.imaging.decode import decode_image, encode_png
from defectray.imaging.preprocess import Preprocessing
from image_helpers import GRAY_IMAGE, encode_image


@pytest.mark.parametrize("max_pixels", [20**2, 384**2])
def test_output_is_independent_of_the_file_encoding(max_pixels):
    preprocess = Preprocessing(max_pixels, channels=1)
    rgb_png = encode_png(GRAY_IMAGE.repeat(3, axis=2))
    uint16_png = encode_png(GRAY_IMAGE.astype(np.uint16) * 257)
    rgba_png = encode_image(Image.fromarray(GRAY_IMAGE[..., 0]).convert("RGBA"), "PNG")
    for data in (rgb_png, uint16_png, rgba_png):
        assert np.array_equal(preprocess(decode_image(data)), preprocess(GRAY_IMAGE))


@pytest.mark.parametrize("seed", range(12))
def test_downscaling_preserves_the_corners(seed):
    height, width = np.random.default_rng(seed).integers(10, 1500, 2)
    pixels = np.zeros((height, width, 1), np.uint8)
    pixels[:3, :3] = 255
    pixels[-3:, -3:] = 255
    output = Preprocessing(200**2, channels=3)(pixels)
    assert output.shape[0] % 16 == output.shape[1] % 16 == 0
    assert output[0, 0].all()
    assert output[-1, -1].all()


@pytest.mark.parametrize(
    ("fixed_shape", "input_shape", "expected_shape", "expected_factors"),
    [
        (None, (100, 10), (96, 32), []),
        (None, (1001, 1001), (128, 128), [(2, 2), (2, 2)]),
        (None, (1024, 1024), (128, 128), [(2, 2), (2, 2), (2, 2)]),
        ((64, 64), (128, 512), (64, 64), [(2, 2), (1, 2), (1, 2)]),
    ],
)
def test_resize_plan(fixed_shape, input_shape, expected_shape, expected_factors):
    preprocess = Preprocessing(128**2, channels=1, shape=fixed_shape)
    assert preprocess.get_output_shape(*input_shape) == expected_shape
    assert preprocess.get_halving_factors(*input_shape) == expected_factors
    assert preprocess(np.zeros((*input_shape, 1), np.uint8)).shape == (*expected_shape, 1)
