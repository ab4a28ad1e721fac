"""The embedding of an image's highest-scoring region, which `select` compares.

It is computed from the pixels and the region's box, so it is the same for every architecture and backend.
Its layout is a stored format.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from defectray.imaging.preprocess import MIN_SIDE, convert_channels
from defectray.imaging.texture import FEATURE_COUNT, NOISE_FLOOR, compute_color_ratios

_LEVEL_COUNT = 3
_FEATURES_PER_LEVEL = 5
EMBEDDING_SIZE = FEATURE_COUNT + _LEVEL_COUNT * _FEATURES_PER_LEVEL + 3  # in bytes
EMBEDDING_BLOCKS = (slice(0, FEATURE_COUNT), slice(FEATURE_COUNT, EMBEDDING_SIZE))  # the whole image, and the region

_MAX_WINDOW_SIDE = 128  # makes the cost independent of the region's size
_WINDOW_SIDE_MULTIPLE = 8
_BACKGROUND_KERNEL = (5, 5)
_MIN_FEATURE = -5.6  # every feature is a logarithm, and log(NOISE_FLOOR) is above this
_STEPS_PER_UNIT = 32


def compute_embedding(pixels: np.ndarray, texture: np.ndarray, brightness: float, box: tuple[float, ...]) -> bytes:
    """`pixels` is the model's input, `texture` its `compute_features`, and `box` is x0, y0, x1, y1 in `pixels`."""
    x0, y0, x1, y1 = box
    window = pixels[_compute_window(y0, y1, pixels.shape[0]), _compute_window(x0, x1, pixels.shape[1])]
    magnitudes = np.fromiter(_generate_magnitudes(convert_channels(window, 1)[..., 0]), float)
    region_features = np.log(magnitudes / (brightness + 1) + NOISE_FLOOR)
    features = np.concatenate([texture, region_features, compute_color_ratios(window)])
    return ((features - _MIN_FEATURE) * _STEPS_PER_UNIT).round().clip(0, 255).astype(np.uint8).tobytes()


def _compute_window(start: float, stop: float, length: int) -> slice:
    """Center a window of about the same size on the interval, and shift it into the image."""
    side = round((stop - start) / _WINDOW_SIDE_MULTIPLE) * _WINDOW_SIDE_MULTIPLE
    side = min(max(side, MIN_SIDE), _MAX_WINDOW_SIDE, length)
    offset = min(max(int(start + stop - side) // 2, 0), length - side)
    return slice(offset, offset + side)


def _generate_magnitudes(level: np.ndarray) -> Iterator[float]:
    """Yield the mean, then per pyramid level the RMS of d/dx, d/dy and d2/dxdy, and the brightest and darkest spot."""
    yield cv2.mean(level)[0]
    for index in range(_LEVEL_COUNT):
        if index:
            level = cv2.resize(level, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        scale = 1 / math.sqrt(level.size)
        yield scale * cv2.norm(level[:, 1:], level[:, :-1], cv2.NORM_L2)
        yield scale * cv2.norm(level[1:], level[:-1], cv2.NORM_L2)
        yield scale * cv2.norm(cv2.Sobel(level, cv2.CV_16S, 1, 1), cv2.NORM_L2)
        contrast = cv2.subtract(level, cv2.blur(level, _BACKGROUND_KERNEL), dtype=cv2.CV_16S)
        min_contrast, max_contrast, _, _ = cv2.minMaxLoc(contrast)
        yield max(max_contrast, 0)
        yield max(-min_contrast, 0)
