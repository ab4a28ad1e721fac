from collections import Counter

import cv2
import numpy as np
import pytest

from defectray.data.demo_data import DEFECTS
from defectray.imaging.morphology import dilate
from defectray.imaging.thresholding import find_workpiece
from defectray.synthesis.blending import blend_defect
from defectray.synthesis.defect import Surface, compute_contrast, extract_defects
from defectray.synthesis.outcomes import Failure
from image_helpers import PIXEL_FORMATS, generate_texture, render_part


def blend_into_backgrounds(pixels, mask, backgrounds):
    """Return the (result, background) pairs that succeed, which must be at least half."""
    defect = extract_defects(Surface(pixels), mask)[0]
    pairs = []
    for seed, background in enumerate(backgrounds):
        if result := blend_defect(defect, Surface(background), np.random.default_rng(seed), max_attempts=30):
            pairs.append((result, background))
    assert len(pairs) >= len(backgrounds) / 2
    return pairs


def count_touched_borders(mask):
    """Return the sorted counts for the two axes."""
    row_count = mask[[0, -1]].any(axis=1).sum()
    column_count = mask[:, [0, -1]].any(axis=0).sum()
    return sorted([row_count, column_count])


def draw_round_part(center):
    return cv2.circle(np.full((160, 160, 1), 20, np.uint8), center, 60, 160, -1)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize("label", DEFECTS)
def test_blended_defect_is_visible_local_and_on_the_workpiece(pixel_format, label):
    pixels, mask = render_part(label, 1, pixel_format)
    backgrounds = [render_part("good", seed, pixel_format)[0] for seed in range(10)]
    for result, background in blend_into_backgrounds(pixels, mask, backgrounds):
        workpiece = find_workpiece(background)
        assert result.pixels.dtype == background.dtype
        assert result.pixels.shape == background.shape
        assert compute_contrast(result.pixels, result.mask) >= 0.8 * compute_contrast(pixels, mask)
        assert workpiece[result.mask].mean() > 0.8
        assert (dilate(result.mask, 3) & ~workpiece).any() == (label == "chip")
        is_distant = ~dilate(result.mask, 20)
        assert np.abs(result.pixels[is_distant].astype(int) - background[is_distant]).max() <= 0.1 * background.max()


@pytest.mark.parametrize("box", [np.s_[50:62, :9], np.s_[:8, 70:85], np.s_[-10:, -10:], np.s_[:12, :]])
def test_border_defect_touches_the_same_number_of_borders(box):
    mask = np.zeros((120, 160), bool)
    mask[box] = True
    pixels = generate_texture(0)
    pixels[mask] = 70
    backgrounds = [generate_texture(seed, (100, 200)) for seed in range(8)]
    for result, _ in blend_into_backgrounds(pixels, mask, backgrounds):
        assert count_touched_borders(result.mask) == count_touched_borders(mask)
        assert result.pixels[result.mask].mean() == pytest.approx(70, abs=12)


def test_edge_defect_stays_on_the_outline_of_a_round_part():
    pixels = draw_round_part((80, 80))
    mask = (cv2.circle(np.zeros((160, 160), np.uint8), (140, 80), 9, 1, -1) > 0) & (pixels[..., 0] > 20)
    pixels[mask] = 100
    pairs = blend_into_backgrounds(pixels, mask, [draw_round_part((75, 85))] * 8)
    centroids = np.array([np.argwhere(result.mask).mean(axis=0) for result, _ in pairs])
    assert np.linalg.norm(centroids - (85, 75), axis=1) == pytest.approx(56, abs=3)
    assert np.ptp(centroids, axis=0).min() > 30


def test_invisible_defect_is_rejected():
    uniform = Surface(np.full((100, 100, 1), 120, np.uint8))
    mask = np.zeros((100, 100), bool)
    mask[40:50, 40:50] = True
    rejections = Counter()
    defect = extract_defects(uniform, mask)[0]
    assert blend_defect(defect, uniform, np.random.default_rng(0), rejections=rejections) is None
    assert rejections == {Failure.LOW_CONTRAST: 8}


def test_large_stain_is_not_taken_for_the_workpiece():
    mask = cv2.circle(np.zeros((120, 160), np.uint8), (80, 60), 25, 1, -1).view(bool)
    pixels = generate_texture(0)
    pixels[mask] = 20
    assert find_workpiece(pixels)[mask].mean() > 0.9
    defect = extract_defects(Surface(pixels, mask), mask)[0]
    result = blend_defect(defect, Surface(generate_texture(1)), np.random.default_rng(0))
    assert result.pixels[result.mask].mean() < 40
