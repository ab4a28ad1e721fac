import cv2
import numpy as np
import pytest

from defectray.imaging.morphology import dilate
from defectray.imaging.thresholding import find_workpiece
from defectray.synthesis.generator import DefectGenerator
from defectray.synthesis.sources import SourceImage

SHAPE = (200, 260)
# The colors of the part and of the backdrop.
COLORS = {
    "bright_part": ((220, 170, 100), (60, 62, 66)),
    "dark_part": ((70, 40, 30), (190, 200, 200)),
    "equal_luminance": ((190, 90, 60), (60, 140, 140)),
}


def render_cracked_part(seed, colors, is_cracked):
    """Return the pixels, the crack's mask and the part's mask of an ellipse at a random position."""
    rng = np.random.default_rng(seed)
    center = rng.integers((75, 75), (185, 125))
    axes = rng.integers(52, 66, 2)
    part = cv2.ellipse(np.zeros(SHAPE, np.uint8), center.tolist(), axes.tolist(), 0, 0, 360, 1, -1).view(bool)
    crack = np.zeros(SHAPE, np.uint8)
    if is_cracked:
        cv2.fillConvexPoly(crack, (center + np.array([[5, 0], [75, -22], [75, 18]])).astype(np.int32), 1)
    mask = crack.view(bool) & part
    pixels = np.where((part & ~mask)[..., None], *colors) * rng.uniform(0.9, 1.1) + rng.normal(0, 3, (*SHAPE, 3))
    return pixels.clip(0, 255).astype(np.uint8), mask, part


def build_generator(colors, dtype):
    labels = ["crack", "good", "good", "good"]
    images = [render_cracked_part(seed, colors, label == "crack") for seed, label in enumerate(labels)]
    scale = dtype(np.iinfo(dtype).max // 255)
    images = [(pixels * scale, mask, part) for pixels, mask, part in images]
    sources = [
        SourceImage(label, str(index), has_mask=label == "crack", is_source=label == "crack", area=52_000)
        for index, label in enumerate(labels)
    ]
    return DefectGenerator(sources, lambda index: images[index][:2], seed=0), images


@pytest.mark.parametrize("colors", COLORS.values(), ids=COLORS)
def test_workpiece_is_segmented_by_luminance_or_chroma(colors):
    pixels, _, part = render_cracked_part(0, colors, is_cracked=False)
    assert (find_workpiece(pixels) == part).mean() > 0.99


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("colors", COLORS.values(), ids=COLORS)
def test_crack_opens_to_the_backdrop_and_matches_its_mask(colors, dtype):
    generator, images = build_generator(colors, dtype)
    results = list(generator.generate_images({"crack": 4}))
    assert len(results) == 4
    for result in results:
        background, _, part = images[result.background_index]
        backdrop_color = background[~part].mean(axis=0)
        part_color = background[part].mean(axis=0)
        tolerance = 0.25 * np.linalg.norm(part_color - backdrop_color)
        shows_backdrop = np.linalg.norm(result.pixels - backdrop_color, axis=2) < tolerance
        removed = shows_backdrop & part
        assert result.pixels.dtype == dtype
        assert (removed & result.mask).sum() / (removed | result.mask).sum() > 0.8
        assert cv2.connectedComponents(shows_backdrop.view(np.uint8))[0] == 2
        assert shows_backdrop[~dilate(part, 1)].all()
        is_distant = ~dilate(result.mask, 16)
        assert np.array_equal(result.pixels[is_distant], background[is_distant])


def test_synthetic_negatives_keep_the_outline():
    generator, images = build_generator(COLORS["bright_part"], np.uint8)
    results = list(generator.generate_images({"good": 6}))
    assert len(results) == 6
    for result in results:
        _, _, part = images[result.background_index]
        assert result.method == "decoy"
        assert part[result.mask].all()
        assert (find_workpiece(result.pixels) == part).mean() > 0.99
