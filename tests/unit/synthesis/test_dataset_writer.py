import numpy as np
import pytest

from defectray.imaging.decode import decode_image
from defectray.synthesis.dataset_writer import _encode_png


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (3, 1, 1), (1, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_written_png_is_lossless(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    assert np.array_equal(decode_image(_encode_png(pixels)), np.atleast_3d(pixels))
