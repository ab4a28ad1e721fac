"""The check that an image shows the trained product, by its size, color and texture."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from defectray.imaging.texture import FEATURE_COUNT, compute_colorfulness, compute_features

type ColorMode = Literal["gray", "color", "any"]

MAX_GRAY_COLORFULNESS = 2.0  # in gray levels; tolerates chroma noise in gray images that are stored as RGB
MIN_COLOR_COLORFULNESS = 0.25
MATRIX_DTYPE = np.dtype("<f4")


class ImageDescriptor(NamedTuple):
    height: int  # of the original image
    width: int
    colorfulness: float
    features: np.ndarray  # (FEATURE_COUNT,)


class SizeRange(NamedTuple):
    """Inclusive bounds, in original pixels."""

    min_height: int
    max_height: int
    min_width: int
    max_width: int

    def contains(self, height: int, width: int) -> bool:
        return self.min_height <= height <= self.max_height and self.min_width <= width <= self.max_width

    def __str__(self) -> str:
        smallest = f"{self.min_width}x{self.min_height}"
        largest = f"{self.max_width}x{self.max_height}"
        return smallest if smallest == largest else f"{smallest} to {largest}"


@dataclass(frozen=True)
class ProductCheck:
    """The matrices are kept as bytes, so that a check compares by value and is stored exactly."""

    size_ranges: tuple[SizeRange, ...]
    color_mode: ColorMode
    max_distance: float  # from an image's projected features to the nearest reference, divided by its scale
    projection_data: bytes
    reference_data: bytes
    scale_data: bytes = b""  # empty if every scale is 1

    @cached_property
    def projection(self) -> np.ndarray:
        """(FEATURE_COUNT, FEATURE_COUNT): shrinks the directions in which the product's images vary."""
        return np.frombuffer(self.projection_data, MATRIX_DTYPE).reshape(FEATURE_COUNT, FEATURE_COUNT)

    @cached_property
    def references(self) -> np.ndarray:
        """(reference count, FEATURE_COUNT): the projected features of representative images."""
        return np.frombuffer(self.reference_data, MATRIX_DTYPE).reshape(-1, FEATURE_COUNT)

    @cached_property
    def scales(self) -> np.ndarray:
        """(reference count,): at most 1, and smaller where the product's images are close together."""
        if not self.scale_data:
            return np.ones(len(self.references), MATRIX_DTYPE)
        return np.frombuffer(self.scale_data, MATRIX_DTYPE)

    def accepts_size(self, height: int, width: int) -> bool:
        return any(size_range.contains(height, width) for size_range in self.size_ranges)

    def accepts_color(self, colorfulness: float) -> bool:
        if self.color_mode == "gray":
            return colorfulness <= MAX_GRAY_COLORFULNESS
        return self.color_mode == "any" or colorfulness >= MIN_COLOR_COLORFULNESS

    def compute_distance(self, features: np.ndarray) -> float:
        return float((np.linalg.norm(self.references - features @ self.projection, axis=1) / self.scales).min())


def describe_image(pixels: np.ndarray, height: int, width: int) -> ImageDescriptor:
    """`pixels` is resized to the model's input size, and still has the channels of the file."""
    return ImageDescriptor(height, width, compute_colorfulness(pixels), compute_features(pixels))


def find_format_violation(check: ProductCheck, image: ImageDescriptor) -> str | None:
    """Describe how the size or color of `image` differs from the product's, or return None."""
    if not check.accepts_size(image.height, image.width):
        accepted_sizes = " or ".join(map(str, check.size_ranges))
        return f"is {image.width}x{image.height} pixels, but the model's images are {accepted_sizes}"
    if not check.accepts_color(image.colorfulness):
        if check.color_mode == "gray":
            return "is in color, but the model's images are gray"
        return "is gray, but the model's images are in color"
    return None


def find_texture_violation(check: ProductCheck, image: ImageDescriptor) -> str | None:
    distance = check.compute_distance(image.features)
    if distance <= check.max_distance:
        return None
    return (
        f"does not resemble the model's product: its texture distance is {distance:.2f}, "
        f"and the limit is {check.max_distance:.2f}"
    )
