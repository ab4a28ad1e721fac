"""Report which image perturbations trigger a drift warning, and how many images then get no score.

    python benchmarks/drift.py MODEL LABELS.csv

LABELS.csv lists parts that MODEL was not trained on. Its good images are scored once per perturbation.
"""

import argparse
import tempfile
from collections.abc import Callable

import cv2
import numpy as np

import defectray
from defectray import storage
from defectray.data.dataset import read_samples
from defectray.data.loading import load_pixels_and_mask
from defectray.distributed.session import ray_session
from defectray.imaging.decode import encode_png


def translate_image(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    return cv2.warpAffine(pixels, np.array([[1, 0, 0.05 * width], [0, 1, 0]]), (width, height))


PERTURBATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda pixels: pixels,
    "10% less light": lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.9),
    "25% less light": lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.75),
    "shifted by 5% of the width": translate_image,
    "blurred, sigma 1": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 1),
    "12 bits in a 16-bit file": lambda pixels: pixels.astype(np.uint16) * 16,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table")
    arguments = parser.parse_args()
    images = [load_pixels_and_mask(sample)[0] for sample in read_samples(arguments.table) if sample.is_good]
    with tempfile.TemporaryDirectory() as work_directory, ray_session():
        archive = f"{work_directory}/archive"
        for run_index, (name, perturb_image) in enumerate(PERTURBATIONS.items()):
            for image_index, pixels in enumerate(images):
                storage.write(f"{archive}/{run_index}/{image_index}.png", encode_png(perturb_image(pixels)))
            summary = defectray.score(arguments.model, archive, f"{work_directory}/results")
            drifted_statistics = [statistic for statistic, drift in summary.drift.items() if drift.drifted]
            print(f"{name}: drift in {drifted_statistics}, {summary.statuses}")


if __name__ == "__main__":
    main()
