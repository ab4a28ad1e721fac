"""A trained model gives no score to an image outside its input range."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import defectray
from defectray.data.demo_data import draw_part
from defectray.inference.artifact import load_package
from defectray.inference.predictor import preprocess_pixels

(GOOD_IMAGE,), _ = draw_part("good", seed=7)
WIDE_IMAGE = GOOD_IMAGE.astype(np.uint16)  # 8-bit values in a 16-bit array


@pytest.mark.parametrize(
    ("pixels", "expected_cause"),
    [
        pytest.param(np.full_like(GOOD_IMAGE, 255), "flatter", id="white"),
        pytest.param(cv2.convertScaleAbs(GOOD_IMAGE, alpha=4), "overexposed", id="overexposed"),
        pytest.param(np.random.default_rng(0).integers(0, 256, GOOD_IMAGE.shape, np.uint8), "noisier", id="noise"),
        pytest.param(WIDE_IMAGE, "only up to", id="8-bit"),
        pytest.param(WIDE_IMAGE * 16, "only up to", id="12-bit"),
        pytest.param(WIDE_IMAGE * 64, "only up to", id="14-bit"),
    ],
)
def test_an_image_unlike_the_training_data_gets_no_score(trained_model, pixels, expected_cause):
    with pytest.raises(defectray.UnreadableError, match=expected_cause):
        defectray.load(trained_model.out).predict(pixels)


def test_a_12_bit_model_accepts_a_hot_pixel_but_not_a_14_bit_image(trained_model):
    artifact = load_package(trained_model.out).artifact
    artifact = replace(artifact, preprocessing=replace(artifact.preprocessing, white_level=4095))
    pixels = WIDE_IMAGE * 16
    pixels[0, 0] = 65535
    assert preprocess_pixels(artifact, pixels).statistics.brightness == pytest.approx(GOOD_IMAGE.mean(), abs=1)
    with pytest.raises(defectray.UnreadableError, match="white is 4,095"):
        preprocess_pixels(artifact, WIDE_IMAGE * 64)
