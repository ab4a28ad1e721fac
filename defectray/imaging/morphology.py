"""Morphology, bounding boxes and connected components of boolean masks."""

from functools import cache

import cv2
import numpy as np

Box = tuple[slice, slice]  # rows, columns


def dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.astype(bool, copy=False).view(np.uint8), _build_disk(radius)).view(bool)


@cache
def _build_disk(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))


def compute_bounding_box(mask: np.ndarray, margin: int) -> Box:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return pad_box(x, y, width, height, margin=margin, shape=mask.shape)


def pad_box(x: int, y: int, width: int, height: int, *, margin: int, shape: tuple[int, ...]) -> Box:
    """Add `margin` to each side of a rectangle, and clip it to an image of the given `shape`."""
    return (
        slice(max(y - margin, 0), min(y + height + margin, shape[0])),
        slice(max(x - margin, 0), min(x + width + margin, shape[1])),
    )


def split_components(mask: np.ndarray, gap: int) -> list[tuple[Box, np.ndarray]]:
    """Return the box and the cropped mask of each component. Components less than `2 * gap` apart are merged."""
    if not mask.any():
        return []
    rows, columns = compute_bounding_box(mask, gap)
    dilated = dilate(mask[rows, columns], gap)
    _, component_map, stats, _ = cv2.connectedComponentsWithStats(dilated.view(np.uint8))
    components = []
    for component_id, (x, y, width, height, _) in enumerate(stats[1:].tolist(), start=1):
        box = pad_box(x + columns.start, y + rows.start, width, height, margin=0, shape=mask.shape)
        in_component = component_map[y : y + height, x : x + width] == component_id
        components.append((box, in_component & mask[box]))
    return components


def compute_thickness(mask: np.ndarray) -> float:
    """Return the diameter of the largest circle inscribed in `mask`."""
    return 2 * float(cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3).max())


def get_border_pixels(mask: np.ndarray) -> np.ndarray:
    """Return the first and last rows and columns as one vector."""
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def convert_to_gray(pixels: np.ndarray) -> np.ndarray:
    """Convert (H, W, C) pixels to (H, W) float32 luminance."""
    values = pixels.astype(np.float32)
    return values[..., 0] if pixels.shape[2] == 1 else cv2.cvtColor(values, cv2.COLOR_RGB2GRAY)
