"""Convert decoded pixels to model input. Training, evaluation, scoring and `predict` share this code."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from defectray.imaging.region_of_interest import RegionOfInterest

SIDE_MULTIPLE = 16
MIN_SIDE = 32
_MAX_JPEG_HALVINGS = 3  # libjpeg scales down to 1/8


@dataclass(frozen=True)
class Preprocessing:
    """Cropping to the region of interest, then conversion of bit depth, size and channel count.

    `get_halving_factors` and `get_output_shape` define the resize plan that every backend follows: area averaging
    by each pair of halving factors in turn, then one bilinear resize to the output shape.
    """

    max_pixels: int  # larger images are downscaled to this area, never cropped
    channels: int
    white_level: int = 65535  # the 16-bit value that maps to 255
    shape: tuple[int, int] | None = None  # a fixed output height and width, which ignores the aspect ratio
    tile_size: int | None = None  # the maximum side of one model input
    region_of_interest: RegionOfInterest | None = None  # if set, its size replaces that of every image

    def get_output_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width after preprocessing."""
        if self.shape:
            return self.shape
        if self.region_of_interest:
            height, width = self.region_of_interest.shape
        scale = min(1.0, math.sqrt(self.max_pixels / (height * width)))
        return _round_side(height * scale), _round_side(width * scale)

    def get_halving_factors(self, height: int, width: int) -> list[tuple[int, int]]:
        """Return the (vertical, horizontal) factor, 1 or 2, of each downscaling step before the final resize.

        Repeated halving is several times faster than one INTER_AREA resize, and also uses every input pixel.
        """
        if self.region_of_interest:
            height, width = self.region_of_interest.shape
        output_height, output_width = self.get_output_shape(height, width)
        factors: list[tuple[int, int]] = []
        while True:
            factor_y = 2 if height >= 2 * output_height else 1
            factor_x = 2 if width >= 2 * output_width else 1
            # Only a fixed output shape allows halving a single axis.
            if factor_y == factor_x == 1 or (factor_y != factor_x and not self.shape):
                return factors
            factors.append((factor_y, factor_x))
            height = math.ceil(height / factor_y)
            width = math.ceil(width / factor_x)

    def count_jpeg_halvings(self, height: int, width: int) -> int:
        """Return how many of the first halving steps a JPEG decoder can apply."""
        if self.region_of_interest:
            return 0
        return self.get_halving_factors(height, width)[:_MAX_JPEG_HALVINGS].count((2, 2))

    def __call__(
        self, pixels: np.ndarray, original_shape: tuple[int, int] | None = None, halving_count: int = 0
    ) -> np.ndarray:
        """Return uint8 pixels of shape (H, W, `channels`).

        If the decoder has already applied the first `halving_count` steps, pass the image's `original_shape` too.
        That is not possible with a region of interest.
        """
        original_height, original_width = original_shape or pixels.shape[:2]
        if self.region_of_interest:
            pixels = self.region_of_interest.crop_pixels(pixels)
        pixels = convert_to_uint8(pixels, self.white_level)
        for factor_y, factor_x in self.get_halving_factors(original_height, original_width)[halving_count:]:
            pixels = _downscale(pixels, factor_y, factor_x)
        height, width = self.get_output_shape(original_height, original_width)
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
        return convert_channels(pixels.reshape(height, width, -1), self.channels)


def convert_to_uint8(pixels: np.ndarray, white_level: int) -> np.ndarray:
    """Scale 16-bit pixels so that `white_level` maps to 255. Larger values saturate."""
    if pixels.dtype == np.uint8:
        return pixels
    return cv2.convertScaleAbs(pixels, alpha=255 / white_level).reshape(pixels.shape)


def convert_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert between gray (`channels` = 1) and RGB (`channels` = 3)."""
    if pixels.shape[2] == channels:
        return pixels
    converted = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if channels == 3 else cv2.COLOR_RGB2GRAY)
    return converted.reshape(*pixels.shape[:2], channels)


def compute_exposure(pixels: np.ndarray) -> tuple[float, float]:
    """Return brightness and contrast: the mean and the standard deviation, each averaged over channels."""
    means, standard_deviations = cv2.meanStdDev(pixels)
    return float(means.mean()), float(standard_deviations.mean())


def _round_side(side: float) -> int:
    return max(round(side / SIDE_MULTIPLE) * SIDE_MULTIPLE, MIN_SIDE)


def _downscale(pixels: np.ndarray, factor_y: int, factor_x: int) -> np.ndarray:
    """Average blocks of `factor_y` x `factor_x` pixels. An odd side is padded with its last row or column."""
    bottom_padding = pixels.shape[0] % factor_y
    right_padding = pixels.shape[1] % factor_x
    if bottom_padding or right_padding:
        pixels = cv2.copyMakeBorder(pixels, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, None, fx=1 / factor_x, fy=1 / factor_y, interpolation=cv2.INTER_AREA)
