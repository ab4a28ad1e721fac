"""Segment the defect inside a bounding box by iterative thresholding."""

import cv2
import numpy as np

from defectray.imaging.morphology import dilate
from defectray.imaging.thresholding import compute_iterative_threshold

BoxCorners = tuple[int, int, int, int]  # x0, y0, x1, y1

_MARGIN = 6  # pixels of context around the box
_MAX_BACKGROUND_SIDE = 48  # resolution of the background estimate
_MIN_BOX_SIDE = 5
_MIN_DIFFUSE_COVERAGE = 0.15
_MIN_DIFFUSE_COMPONENTS = 20
_MIN_CONTRAST_TO_NOISE = 2.0
_MIN_EXTENT_FRACTION = 0.5  # boxes are tight, so a foreground that spans less of a side misses some of the defect


def segment_box(image: np.ndarray, box: BoxCorners) -> np.ndarray:
    """Return a mask with the shape of `box`. It is all True if no distinct foreground exists, as in a stain."""
    x0, y0, x1, y1 = box
    left = max(x0 - _MARGIN, 0)
    top = max(y0 - _MARGIN, 0)
    crop = image[top : y1 + _MARGIN, left : x1 + _MARGIN].astype(np.float32)
    box_slices = np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
    in_box = np.zeros(crop.shape[:2], bool)
    in_box[box_slices] = True
    full_mask = in_box[box_slices]
    if min(full_mask.shape) < _MIN_BOX_SIDE:
        return full_mask

    residual = cv2.GaussianBlur(crop - _estimate_background(crop, in_box), (0, 0), 1.0).reshape(crop.shape)
    distance = np.linalg.norm(residual, axis=2)
    clipped_distances = np.minimum(distance[in_box], np.quantile(distance[in_box], 0.99))
    foreground = distance[box_slices] > compute_iterative_threshold(clipped_distances)

    _, _, width, height = cv2.boundingRect(foreground.view(np.uint8))
    if width < _MIN_EXTENT_FRACTION * (x1 - x0) or height < _MIN_EXTENT_FRACTION * (y1 - y0):
        return full_mask
    if _is_diffuse(foreground):
        return full_mask
    noise_level = np.median(distance if in_box.all() else distance[~in_box])
    contrast = np.median(distance[box_slices][foreground])
    return dilate(foreground, 1) if contrast > _MIN_CONTRAST_TO_NOISE * noise_level else full_mask


def _is_diffuse(foreground: np.ndarray) -> bool:
    """Many small components throughout the box are the texture of one diffuse defect."""
    if foreground.mean() <= _MIN_DIFFUSE_COVERAGE:
        return False
    component_count, _ = cv2.connectedComponents(foreground.view(np.uint8))
    return component_count > _MIN_DIFFUSE_COMPONENTS


def _estimate_background(crop: np.ndarray, in_box: np.ndarray) -> np.ndarray:
    """Estimate the defect-free crop by inverse-distance interpolation of the pixels outside the box."""
    if in_box.all():
        return np.median(crop, axis=(0, 1))
    height, width = in_box.shape
    grid_width = min(width, _MAX_BACKGROUND_SIDE)
    grid_height = min(height, _MAX_BACKGROUND_SIDE)
    in_margin = (~in_box).astype(np.float32)
    coverage = cv2.resize(in_margin, (grid_width, grid_height), interpolation=cv2.INTER_AREA)
    margin_grid = cv2.resize(crop * in_margin[..., None], (grid_width, grid_height), interpolation=cv2.INTER_AREA)
    margin_grid = margin_grid.reshape(grid_height, grid_width, -1)

    rows, columns = np.nonzero(coverage > 0)
    margin_values = margin_grid[rows, columns] / coverage[rows, columns, None]  # (margin cells, C)
    grid_rows, grid_columns = np.indices(coverage.shape).reshape(2, -1, 1)
    squared_distances = (grid_rows - rows) ** 2 + (grid_columns - columns) ** 2  # (cells, margin cells)
    weights = coverage[rows, columns] / (squared_distances + 4.0) ** 2
    interpolated = weights @ margin_values / weights.sum(1, keepdims=True)  # (cells, C)
    background_grid = interpolated.astype(np.float32).reshape(margin_grid.shape)
    return cv2.resize(background_grid, (width, height)).reshape(crop.shape)
