"""Statistics of a preprocessed image, used to detect faults and drift of the camera or the lighting."""

from typing import NamedTuple

import cv2
import numpy as np

from defectray.imaging.preprocess import compute_exposure, convert_channels

SATURATION_LEVEL = 249
# Stored names, in the order of the fields of `ImageStatistics`.
STATISTIC_NAMES = ("brightness", "contrast", "sharpness", "clipped", "centre_x", "centre_y")


class ImageStatistics(NamedTuple):
    brightness: float  # mean, in gray levels
    contrast: float  # standard deviation, in gray levels
    sharpness: float  # mean absolute difference of adjacent pixels, relative to the brightness
    clipped: float  # fraction of pixels above SATURATION_LEVEL
    center_x: float  # intensity centroid, as a fraction of the width
    center_y: float  # intensity centroid, as a fraction of the height

    def to_record(self) -> dict[str, float]:
        """Return the values under their stored names."""
        return dict(zip(STATISTIC_NAMES, self, strict=True))


def compute_statistics(pixels: np.ndarray) -> ImageStatistics:
    brightness, contrast = compute_exposure(pixels)
    gray = convert_channels(pixels, 1)[..., 0]
    vertical_variation = cv2.norm(gray[1:], gray[:-1], cv2.NORM_L1)
    horizontal_variation = cv2.norm(gray[:, 1:], gray[:, :-1], cv2.NORM_L1)
    return ImageStatistics(
        brightness=brightness,
        contrast=contrast,
        sharpness=(vertical_variation + horizontal_variation) / (2 * gray.size * max(brightness, 1)),
        clipped=np.count_nonzero(gray > SATURATION_LEVEL) / gray.size,
        center_x=_compute_centroid(gray, summed_axis=0),
        center_y=_compute_centroid(gray, summed_axis=1),
    )


def _compute_centroid(gray: np.ndarray, summed_axis: int) -> float:
    profile = cv2.reduce(gray, summed_axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
    total = float(profile.sum())
    if total == 0:
        return 0.5
    pixel_centers = np.arange(len(profile)) + 0.5
    return float((profile * pixel_centers).sum() / (total * len(profile)))
