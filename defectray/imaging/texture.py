"""Texture and color features of a resized image, which distinguish one product from another."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from defectray.imaging.preprocess import convert_channels

LEVEL_COUNT = 4
_DIFFERENCE_COUNT = 5
FEATURE_COUNT = _DIFFERENCE_COUNT * (2 * LEVEL_COUNT - 1) + 2
SIDE_DIVISOR = 2 ** (LEVEL_COUNT - 1)
FULL_SIZE_ROW_STRIDE = 3  # the first level is measured on every third row
NOISE_FLOOR = 0.004  # relative to the brightness; smaller differences are quantization and compression noise
COLOR_STRIDE = 8  # color is measured on every eighth row and column
CHANNEL_OFFSET = 8.0  # in gray levels; stabilizes the ratio of two dark channels


def compute_features(pixels: np.ndarray) -> np.ndarray:
    """Return float32 (FEATURE_COUNT,) for uint8 (H, W, C) `pixels`. Each side must be at least 3 * SIDE_DIVISOR.

    Each pyramid level gives the log mean absolute value of its first and second differences, and each reduced level
    also their log RMS. They are relative to the brightness, so exposure has no effect. Two log color ratios follow.
    """
    height, width = pixels.shape[:2]
    level = convert_channels(pixels, 1)[: height - height % SIDE_DIVISOR, : width - width % SIDE_DIVISOR, 0]
    brightness = cv2.mean(level)[0] + 1
    magnitudes = [
        cv2.norm(following, preceding, cv2.NORM_L1) / following.size
        for following, preceding in _generate_difference_operands(level, FULL_SIZE_ROW_STRIDE)
    ]
    for _ in range(1, LEVEL_COUNT):
        level = cv2.resize(level, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        for following, preceding in _generate_difference_operands(level, row_stride=1):
            magnitudes.append(cv2.norm(following, preceding, cv2.NORM_L1) / following.size)
            magnitudes.append(cv2.norm(following, preceding, cv2.NORM_L2) / math.sqrt(following.size))
    texture = np.log(np.array(magnitudes) / brightness + NOISE_FLOOR)
    return np.append(texture, compute_color_ratios(pixels)).astype(np.float32)


def compute_colorfulness(pixels: np.ndarray) -> float:
    """Return the mean absolute difference of red and blue from green, in gray levels. It is 0 for gray in RGB."""
    if pixels.shape[2] == 1:
        return 0.0
    red, green, blue = cv2.split(pixels[::COLOR_STRIDE, ::COLOR_STRIDE])
    return (cv2.norm(red, green, cv2.NORM_L1) + cv2.norm(blue, green, cv2.NORM_L1)) / (2 * green.size)


def _generate_difference_operands(level: np.ndarray, row_stride: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the minuend and subtrahend of the differences d/dx, d/dy, d2/dxdy, d2/dx2 and d2/dy2."""
    top = level[:-2:row_stride]
    middle = level[1:-1:row_stride]
    bottom = level[2::row_stride]
    horizontal = cv2.subtract(middle[:, 1:], middle[:, :-1], dtype=cv2.CV_16S)
    vertical = cv2.subtract(middle, top, dtype=cv2.CV_16S)
    yield middle[:, 1:], middle[:, :-1]
    yield middle, top
    yield vertical[:, 1:], vertical[:, :-1]
    yield horizontal[:, 1:], horizontal[:, :-1]
    yield cv2.subtract(bottom, middle, dtype=cv2.CV_16S), vertical


def compute_color_ratios(pixels: np.ndarray) -> tuple[float, float]:
    if pixels.shape[2] == 1:
        return 0.0, 0.0
    red, green, blue = np.add(cv2.mean(pixels[::COLOR_STRIDE, ::COLOR_STRIDE])[:3], CHANNEL_OFFSET)
    return math.log(red / green), math.log(blue / green)
