"""Measure the fraction of a thin defect's contrast that blending retains, against OpenCV's `seamlessClone`.

    python benchmarks/fusion.py LABELS.csv [--label crack]

Contrast is the mean intensity inside the mask minus that of a surrounding ring. Exits with status 1 if the median
retained fraction is below 80%.
"""

import argparse
import sys

import cv2
import numpy as np

from defectray.data.dataset import read_samples
from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample
from defectray.imaging.morphology import dilate
from defectray.synthesis.blending import blend_defect
from defectray.synthesis.defect import BLEND_DILATION, Defect, Surface, extract_defects
from defectray.synthesis.poisson import blend_gradients

MIN_RETAINED_CONTRAST = 0.8
_BACKGROUNDS_PER_DEFECT = 10
_PIPELINE = "`balance` pipeline"
_SOLVER = "solver alone"
_OPENCV = "seamlessClone"


def compute_contrast(pixels: np.ndarray, mask: np.ndarray) -> float:
    ring = dilate(mask, 5) & ~dilate(mask, 1)
    return float(pixels[mask].mean() - pixels[ring].mean())


def crop_center(background: np.ndarray, height: int, width: int) -> np.ndarray:
    """Upscale `background` first if it is too small. Returns (height, width, channels)."""
    resized = cv2.resize(background, (max(background.shape[1], width + 8), max(background.shape[0], height + 8)))
    top = (resized.shape[0] - height) // 2
    left = (resized.shape[1] - width) // 2
    return resized[top : top + height, left : left + width].reshape(height, width, -1)


def blend_with_opencv(defect: Defect, patch: np.ndarray) -> np.ndarray:
    mask = np.pad(defect.mask, 4).astype(np.uint8) * 255
    x, y, width, height = cv2.boundingRect(mask)
    center = (x + width // 2, y + height // 2)
    blended = cv2.seamlessClone(_pad_to_color(defect.pixels), _pad_to_color(patch), mask, center, cv2.NORMAL_CLONE)
    return blended[4:-4, 4:-4]


def _pad_to_color(pixels: np.ndarray) -> np.ndarray:
    """`seamlessClone` needs a border and three channels."""
    padded = np.pad(pixels, ((4, 4), (4, 4), (0, 0)), "edge")
    return np.broadcast_to(padded, (*padded.shape[:2], 3)).copy()


def measure_blended_contrast(defect: Defect, background: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    """By method. Both solvers get the same patch, without the pipeline's transform, gain and rejection steps."""
    patch = crop_center(background, *defect.mask.shape)
    solved = blend_gradients(defect.pixels, patch, dilate(defect.mask, BLEND_DILATION)).clip(0, 255)
    contrasts = {
        _SOLVER: compute_contrast(solved, defect.mask),
        _OPENCV: compute_contrast(blend_with_opencv(defect, patch), defect.mask),
    }
    if blended := blend_defect(defect, Surface(background), rng):
        contrasts[_PIPELINE] = compute_contrast(blended.pixels, blended.mask)
    return contrasts


def measure_retained_contrast(samples: list[Sample], label: str) -> dict[str, list[float]]:
    """By method, the ratio of blended to original contrast for each blend."""
    rng = np.random.default_rng(0)
    good_samples = [sample for sample in samples if sample.is_good]
    defect_samples = [sample for sample in samples if sample.label == label]
    fractions: dict[str, list[float]] = {_PIPELINE: [], _SOLVER: [], _OPENCV: []}
    for pixels, mask in map(load_pixels_and_mask, defect_samples):
        if mask is None:
            continue
        for defect in extract_defects(Surface(pixels), mask):
            original_contrast = compute_contrast(defect.pixels, defect.mask)
            for _ in range(_BACKGROUNDS_PER_DEFECT):
                background, _ = load_pixels_and_mask(good_samples[rng.integers(len(good_samples))])
                for method, contrast in measure_blended_contrast(defect, background, rng).items():
                    fractions[method].append(contrast / original_contrast)
    return fractions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels")
    parser.add_argument("--label", default="crack")
    arguments = parser.parse_args()
    fractions_by_method = measure_retained_contrast(read_samples(arguments.labels), arguments.label)
    for method, fractions in fractions_by_method.items():
        fifth_percentile, median = np.quantile(fractions, [0.05, 0.5])
        pass_rate = np.mean(np.array(fractions) >= MIN_RETAINED_CONTRAST)
        print(
            f"{method}: {len(fractions)} blends, median {median:.0%}, 5th percentile {fifth_percentile:.0%}, "
            f"{pass_rate:.1%} retain {MIN_RETAINED_CONTRAST:.0%}"
        )
    if np.median(fractions_by_method[_PIPELINE]) < MIN_RETAINED_CONTRAST:
        sys.exit(1)


if __name__ == "__main__":
    main()
