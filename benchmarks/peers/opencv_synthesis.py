"""Defect synthesis with OpenCV in a Ray Data `map`: inpaint a full image, `seamlessClone` a defect, write PNGs.

python benchmarks/peers/opencv_synthesis.py LABELS.csv OUT COUNT
"""

import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import ray

from defectray.data.dataset import read_samples
from defectray.distributed.session import ray_session


def read_image_and_mask(
    image_path: str, mask_path: str, size: tuple[int, ...] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`size` is (width, height). The mask's values are 0 and 255."""
    pixels = cv2.imread(image_path)
    mask = cv2.imread(mask_path, cv2.IMREAD_GRAYSCALE)
    if pixels is None or mask is None:
        raise OSError(f"Cannot read {image_path} or {mask_path}.")
    pixels = cv2.resize(pixels, size or pixels.shape[1::-1])
    mask = cv2.resize(mask, size or mask.shape[1::-1])
    return pixels, (mask > mask.max() // 2) * np.uint8(255)


def main(labels_path: str, output_directory: str, image_count: str) -> None:
    paths_by_label: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for sample in read_samples(labels_path):
        if not sample.is_good and sample.mask:
            paths_by_label[sample.label].append((sample.image, sample.mask))
    paths_by_class = list(paths_by_label.values())
    Path(output_directory).mkdir(parents=True)

    def synthesize_image(row: dict[str, int]) -> dict[str, int]:
        rng = np.random.default_rng(row["id"])
        source_paths = paths_by_class[row["id"] % len(paths_by_class)]
        background_paths = paths_by_class[rng.integers(len(paths_by_class))]
        image, background_mask = read_image_and_mask(*background_paths[rng.integers(len(background_paths))])
        image = cv2.inpaint(image, background_mask, 3, cv2.INPAINT_TELEA)
        source, mask = read_image_and_mask(*source_paths[rng.integers(len(source_paths))], image.shape[1::-1])
        mask = np.pad(mask[2:-2, 2:-2], 2)  # `seamlessClone` fails on a mask that touches the border
        x, y, width, height = cv2.boundingRect(mask)
        if min(width, height) > 2:
            center = (x + width // 2, y + height // 2)
            image = cv2.seamlessClone(source, image, mask.copy(), center, cv2.NORMAL_CLONE)
        cv2.imwrite(f"{output_directory}/{row['id']}.png", cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))
        cv2.imwrite(f"{output_directory}/{row['id']}-mask.png", mask)
        return row

    with ray_session():
        ray.data.range(int(image_count), override_num_blocks=16).map(synthesize_image).materialize()


if __name__ == "__main__":
    main(*sys.argv[1:])
