"""Handcrafted region descriptors: CS-LBP and HOG, concatenated."""

import cv2
import numpy as np

REGION_SIZE = 64
_GRID_SIZE = 4
_PATTERN_COUNT = 16
_LBP_THRESHOLD = 0.03  # fraction of the region's mean brightness
_NEIGHBOR_OFFSETS = ((0, 1), (1, 1), (1, 0), (1, -1))  # (dy, dx); each neighbor is compared with the opposite one
DESCRIPTOR_LENGTH = _PATTERN_COUNT * _GRID_SIZE**2 + 36 * (REGION_SIZE // 8 - 1) ** 2


def compute_descriptor(gray: np.ndarray) -> np.ndarray:
    from skimage.feature import hog

    interpolation = cv2.INTER_AREA if gray.size > REGION_SIZE**2 else cv2.INTER_LINEAR
    region = cv2.resize(gray.astype(np.float32), (REGION_SIZE, REGION_SIZE), interpolation=interpolation)
    gradient_histograms = hog(region, orientations=9, pixels_per_cell=(8, 8), cells_per_block=(2, 2))
    return np.concatenate([compute_cs_lbp(region).ravel(), gradient_histograms]).astype(np.float32)


def compute_cs_lbp(region: np.ndarray) -> np.ndarray:
    """Return a normalized histogram of the center-symmetric binary patterns in each grid cell: (4, 4, 16)."""
    padded = np.pad(region, 1, mode="edge")
    patterns = np.zeros((REGION_SIZE, REGION_SIZE), int)
    for bit, (dy, dx) in enumerate(_NEIGHBOR_OFFSETS):
        neighbor = padded[1 + dy :, 1 + dx :][:REGION_SIZE, :REGION_SIZE]
        opposite = padded[1 - dy :, 1 - dx :][:REGION_SIZE, :REGION_SIZE]
        patterns += (neighbor - opposite > _LBP_THRESHOLD * region.mean()) << bit
    axis_cells = np.arange(REGION_SIZE) * _GRID_SIZE // REGION_SIZE
    cell_indices = _GRID_SIZE * axis_cells[:, None] + axis_cells
    counts = np.bincount((_PATTERN_COUNT * cell_indices + patterns).ravel(), minlength=_PATTERN_COUNT * _GRID_SIZE**2)
    return counts.reshape(_GRID_SIZE, _GRID_SIZE, _PATTERN_COUNT) / (REGION_SIZE // _GRID_SIZE) ** 2
