"""The range of image statistics that a model accepts. An image outside it gets the status `out_of_range`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from defectray.core.errors import UnreadableError
from defectray.imaging.statistics import ImageStatistics

_MIN_EXPOSURE_FRACTION = 0.25  # of the minimum brightness and contrast in training
_SHARPNESS_FACTOR = 3
_MAX_OVERFLOW_FRACTION = 0.01  # of pixels above the white level; tolerates hot pixels


@dataclass(frozen=True)
class InputRange:
    """Inclusive bounds on `ImageStatistics`. Format 1 models lack the last three."""

    min_brightness: float
    min_contrast: float
    min_sharpness: float | None = None
    max_sharpness: float | None = None
    max_clipped: float | None = None


def compute_input_range(training_statistics: Sequence[ImageStatistics]) -> InputRange:
    minimum = ImageStatistics(*np.min(training_statistics, axis=0))
    maximum = ImageStatistics(*np.max(training_statistics, axis=0))
    return InputRange(
        min_brightness=round(float(_MIN_EXPOSURE_FRACTION * minimum.brightness), 3),
        min_contrast=round(float(_MIN_EXPOSURE_FRACTION * minimum.contrast), 3),
        min_sharpness=round(float(minimum.sharpness / _SHARPNESS_FACTOR), 6),
        max_sharpness=round(float(maximum.sharpness * _SHARPNESS_FACTOR), 6),
        max_clipped=round(float(1 + maximum.clipped) / 2, 3),
    )


def check_input_range(
    input_range: InputRange, white_level: int, decoded_pixels: np.ndarray, statistics: ImageStatistics
) -> None:
    """Raise `UnreadableError` if the bit depth of `decoded_pixels` or any of `statistics` is out of range."""
    violation = _find_bit_depth_violation(input_range, white_level, decoded_pixels, statistics)
    if violation is None:
        violation = find_range_violation(input_range, statistics)
    if violation is not None:
        raise UnreadableError("out_of_range", f"the image {violation}; check the camera, the light and the bit depth")


def find_range_violation(input_range: InputRange, statistics: ImageStatistics) -> str | None:
    """Describe the first bound that `statistics` violates, or return None."""
    if statistics.brightness < input_range.min_brightness or statistics.contrast < input_range.min_contrast:
        return "is far darker or flatter than any in training"
    if input_range.max_clipped is not None and statistics.clipped > input_range.max_clipped:
        return "is far more overexposed than any in training"
    if input_range.min_sharpness is not None and statistics.sharpness < input_range.min_sharpness:
        return "is far more blurred than any in training"
    if input_range.max_sharpness is not None and statistics.sharpness > input_range.max_sharpness:
        return "is far noisier than any in training"
    return None


def _find_bit_depth_violation(
    input_range: InputRange, white_level: int, pixels: np.ndarray, statistics: ImageStatistics
) -> str | None:
    if pixels.dtype == np.uint8:
        return None
    max_value = int(pixels.max())
    if max_value > white_level and np.count_nonzero(pixels > white_level) > _MAX_OVERFLOW_FRACTION * pixels.size:
        return f"has values up to {max_value:,}, but the model's white is {white_level:,}"
    min_training_brightness = input_range.min_brightness / _MIN_EXPOSURE_FRACTION
    if max_value <= white_level // 4 and statistics.brightness < min_training_brightness:
        return f"has values only up to {max_value:,}, but the model's white is {white_level:,}"
    return None
