"""Build archives of one image size and format from Magnetic Tile. Most files are hard links to the first few."""

import os
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample


class ArchiveSpec(NamedTuple):
    height: int
    width: int
    extension: str
    file_count: int
    unique_image_count: int


ARCHIVE_SPECS = {
    "small JPEG": ArchiveSpec(288, 384, "jpg", file_count=2000, unique_image_count=400),
    "small PNG": ArchiveSpec(288, 384, "png", file_count=2000, unique_image_count=400),
    "5 MP JPEG": ArchiveSpec(1920, 2560, "jpg", file_count=400, unique_image_count=24),
    "5 MP PNG": ArchiveSpec(1920, 2560, "png", file_count=200, unique_image_count=24),
}


def get_or_create_archive(
    parent_directory: Path, samples: list[Sample], kind: str, count_multiplier: float = 1
) -> Path:
    spec = ARCHIVE_SPECS[kind]
    file_count = round(spec.file_count * count_multiplier)
    directory = parent_directory / f"{kind}-{file_count}".replace(" ", "-")
    if directory.exists():
        return directory
    staging_directory = parent_directory / "partial"
    staging_directory.mkdir(parents=True, exist_ok=True)
    encoder_options = [cv2.IMWRITE_JPEG_QUALITY, 90] if spec.extension == "jpg" else []
    rng = np.random.default_rng(0)
    for index in range(file_count):
        path = staging_directory / f"{index}.{spec.extension}"
        path.unlink(missing_ok=True)
        if index < spec.unique_image_count:
            cv2.imwrite(str(path), _generate_image(samples, spec, rng), encoder_options)
        else:
            os.link(staging_directory / f"{index % spec.unique_image_count}.{spec.extension}", path)
    return staging_directory.rename(directory)


def _generate_image(samples: list[Sample], spec: ArchiveSpec, rng: np.random.Generator) -> np.ndarray:
    """Small images are grayscale. Large ones get color and sensor noise, which dominate the decoding time."""
    pixels, _ = load_pixels_and_mask(samples[rng.integers(len(samples))])
    pixels = cv2.resize(pixels, (spec.width, spec.height))
    if spec.width <= 1000:
        return pixels
    noise = 2 * rng.standard_normal(pixels.shape, np.float32)
    return cv2.convertScaleAbs((pixels + noise)[..., None] * np.array([0.95, 1, 1.02], np.float32))
