"""Warp a defect into a rectangle of the target image, and hold the blended pixels of that rectangle."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from defectray.imaging.morphology import Box


@dataclass
class BlendedPatch:
    box: Box  # in the target image
    pixels: np.ndarray  # (h, w, C), with the target's dtype
    mask: np.ndarray  # (h, w) bool

    @classmethod
    def from_float(cls, pixels: np.ndarray, dtype: np.dtype, box: Box, mask: np.ndarray) -> Self:
        """Round `pixels`, and saturate them to the range of `dtype`."""
        return cls(box, np.rint(pixels).clip(0, np.iinfo(dtype).max).astype(dtype, order="C"), mask)

    def compute_change(self, background: np.ndarray) -> float:
        """Return the RMS difference from `background` inside the mask."""
        value_count = max(int(np.count_nonzero(self.mask)), 1) * self.pixels.shape[2]
        return cv2.norm(self.pixels, background, cv2.NORM_L2, self.mask.view(np.uint8)) / math.sqrt(value_count)


def shift_transform(transform: np.ndarray, source_origin: np.ndarray, target_box: Box) -> np.ndarray:
    """Convert a (2, 3) transform between two images to one from a crop at `source_origin` to `target_box`."""
    rows, columns = target_box
    shifted = transform.copy()
    shifted[:, 2] += transform[:, :2] @ source_origin - (columns.start, rows.start)
    return shifted


def warp_mask(mask: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    # Bilinear interpolation of the values 0 and 1 rounds to the nearer one.
    return _warp_array(mask.view(np.uint8), transform, shape, cv2.INTER_LINEAR).view(bool)


def warp_pixels(pixels: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (height, width, C) float32 pixels."""
    warped = _warp_array(pixels, transform, shape, cv2.INTER_CUBIC)
    return warped.reshape(shape[0], shape[1], -1).astype(np.float32)


def _warp_array(array: np.ndarray, transform: np.ndarray, shape: tuple[int, ...], interpolation: int) -> np.ndarray:
    return cv2.warpAffine(array, transform, (shape[1], shape[0]), flags=interpolation, borderMode=cv2.BORDER_REPLICATE)
