"""The brightness and the colors with which reports and plots display an image and its anomaly map."""

import math

import cv2
import numpy as np

_MAX_OVERLAY_SIZE = 128  # the longer side, in cells
_MIN_WHITE_LEVEL = 32
# The score range over which the overlay fades to transparent.
_MIN_FADE_RANGE = 0.25
_MAX_FADE_RANGE = 4.0


def build_overlay(anomaly_map: np.ndarray, threshold: float) -> np.ndarray:
    """Return translucent uint8 RGBA pixels that are yellow near `threshold` and red above it."""
    # Max pooling preserves every peak.
    stride = math.ceil(max(anomaly_map.shape) / _MAX_OVERLAY_SIZE)
    scores = cv2.dilate(anomaly_map, np.ones((stride, stride), np.uint8))[::stride, ::stride]

    # The fade ends halfway to the median at most, so that normal surface stays transparent.
    full_opacity_score = min(threshold, scores.max())
    fade_range = np.clip((full_opacity_score - np.median(scores)) / 2, _MIN_FADE_RANGE, _MAX_FADE_RANGE)
    opacity = ((scores - full_opacity_score) / fade_range + 1).clip(0, 1)

    red = np.full_like(scores, 255)
    green = 220 * (0.5 - (scores - threshold) / _MAX_FADE_RANGE).clip(0, 1)
    blue = np.zeros_like(scores)
    return np.dstack([red, green, blue, 120 * opacity]).astype(np.uint8)


def estimate_white_level(pixels: np.ndarray) -> float:
    """Return the value to display as white. Production images are often dark, or use few of their 16 bits."""
    stride = max(min(pixels.shape[:2]) // 100, 1)
    highlight_level = float(np.quantile(pixels[::stride, ::stride], 0.99))
    return min(max(1.2 * highlight_level, _MIN_WHITE_LEVEL), np.iinfo(pixels.dtype).max)
