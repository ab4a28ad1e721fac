import numpy as np
import pytest

from defectray.imaging.thresholding import compute_iterative_threshold, extract_mask, find_workpiece
from image_helpers import PIXEL_FORMATS, generate_texture, render_part


@pytest.mark.parametrize("seed", range(5))
def test_threshold_converges_to_the_midpoint_of_the_class_means(seed):
    rng = np.random.default_rng(seed)
    values = np.concatenate([rng.normal(40, 8, 900), rng.normal(rng.uniform(90, 200), 8, 100)])
    threshold = compute_iterative_threshold(values)
    midpoint = (values[values > threshold].mean() + values[values <= threshold].mean()) / 2
    assert threshold == pytest.approx(midpoint, abs=0.5)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize("label", ["scratch", "pit"])
def test_extract_mask_localizes_the_defect(pixel_format, label):
    for seed in range(4):
        pixels, expected_mask = render_part(label, seed, pixel_format)
        good_pixels, _ = render_part("good", seed, pixel_format)
        mask, salience = extract_mask(pixels)
        _, good_salience = extract_mask(good_pixels)
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.5
        assert salience > good_salience


def test_workpiece_is_segmented_from_a_dark_or_bright_background():
    pixels, _ = render_part("pit", 0)
    expected_mask = pixels[..., 0] > 45
    for image in (pixels, 255 - pixels):
        assert (find_workpiece(image) == expected_mask).mean() > 0.97


def test_workpiece_covers_an_image_without_background():
    unevenly_lit = (generate_texture(0) * np.linspace(0.2, 1.5, 160)[:, None]).astype(np.uint8)
    assert find_workpiece(unevenly_lit).all()
    assert find_workpiece(np.zeros((40, 40, 1), np.uint8)).all()
