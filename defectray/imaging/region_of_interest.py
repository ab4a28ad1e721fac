"""The fixed area of every image that a model inspects: a box, or the white pixels of a mask."""

import math
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from defectray import storage
from defectray.core.errors import InputError, UnreadableError
from defectray.imaging.decode import decode_image, encode_png
from defectray.imaging.masks import decode_mask_pixels

_MIN_SIDE = 16
_MAX_MIDTONE_FRACTION = 0.1  # a mask has intermediate levels only along its edges
_COORDINATES_PATTERN = re.compile(r"[\d\s.+-]*(,[\d\s.+-]*)+")
_USAGE = "Pass four whole pixel coordinates X0,Y0,X1,Y1, or the path of a mask image."


class _DecodedMask(NamedTuple):
    image_shape: tuple[int, int]
    is_inside: np.ndarray  # bool, cropped to the box


@dataclass(frozen=True)
class RegionOfInterest:
    """A box in original image pixels, after EXIF orientation. `x1` and `y1` are exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int
    mask_png: bytes = field(default=b"", repr=False)  # of the whole image; the box bounds its white pixels

    def __str__(self) -> str:
        return f"{self.x0},{self.y0},{self.x1},{self.y1}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.y1 - self.y0, self.x1 - self.x0

    @property
    def mask(self) -> np.ndarray | None:
        """A boolean array of `shape`, or None if the whole box is inspected."""
        return _decode_mask(self).is_inside if self.mask_png else None

    @property
    def mask_image_shape(self) -> tuple[int, int] | None:
        return _decode_mask(self).image_shape if self.mask_png else None

    def fits_in(self, height: int, width: int) -> bool:
        return self.y1 <= height and self.x1 <= width

    def crop_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Crop (H, W, C) `pixels` to the box. Raise `UnreadableError` if they do not contain it.

        Pixels outside the mask become the mean of those inside, so that they cannot affect any score or statistic.
        """
        height, width, channel_count = pixels.shape
        if not self.fits_in(height, width):
            detail = f"the image is {width}x{height} pixels, and does not contain the model's region of interest {self}"
            raise UnreadableError("out_of_range", f"{detail}; check the camera and the choice of model")
        cropped = pixels[self.y0 : self.y1, self.x0 : self.x1]
        if (mask := self.mask) is None:
            return cropped
        # Integer division of the exact sum, which the ONNX export and the GPU decoder reproduce.
        pixel_count = np.count_nonzero(mask)
        sums = np.rint(np.multiply(cv2.mean(cropped, mask.view(np.uint8))[:channel_count], pixel_count))
        filled = np.empty(cropped.shape, cropped.dtype)
        filled[0] = sums // pixel_count
        filled[1:] = filled[0]  # broadcasting a row is much faster than broadcasting a pixel
        return cv2.copyTo(cropped, mask.view(np.uint8), filled).reshape(cropped.shape)

    def crop_annotation(self, annotation: np.ndarray) -> np.ndarray:
        """Return the part of a boolean (H, W) mask that is inspected, as an array of `shape`."""
        cropped = annotation[self.y0 : self.y1, self.x0 : self.x1]
        return cropped.copy() if self.mask is None else cropped & self.mask

    def get_cell_mask(self, map_shape: tuple[int, ...]) -> np.ndarray:
        """Return whether each cell of a map of the box has an inspected pixel."""
        return _compute_cell_mask(self, map_shape)

    def mask_map(self, anomaly_map: np.ndarray) -> np.ndarray:
        """Give each cell without an inspected pixel the lowest score of the others."""
        if not self.mask_png:
            return anomaly_map
        is_inside = self.get_cell_mask(anomaly_map.shape)
        return np.where(is_inside, anomaly_map, anomaly_map[is_inside].min())

    def expand_map(self, anomaly_map: np.ndarray, height: int, width: int) -> np.ndarray:
        """Resample a map of the box to a grid that covers the whole image. Other cells get the map's minimum."""
        if anomaly_map.size == 1:  # a classifier's score has no location
            return anomaly_map
        rows = _map_cells(self.y0, self.y1, anomaly_map.shape[0], height)
        columns = _map_cells(self.x0, self.x1, anomaly_map.shape[1], width)
        return np.pad(anomaly_map, 1, constant_values=anomaly_map.min()).take(columns, axis=1).take(rows, axis=0)


def parse_region_of_interest(value: storage.Location | Sequence[int] | None) -> RegionOfInterest | None:
    """Accept "X0,Y0,X1,Y1", a sequence of those four integers, or the location of a mask image."""
    if value is None:
        return None
    if isinstance(value, os.PathLike) or (isinstance(value, str) and not _COORDINATES_PATTERN.fullmatch(value)):
        region = _read_mask_file(storage.resolve(value))
    else:
        try:
            x0, y0, x1, y1 = map(int, value.split(",")) if isinstance(value, str) else map(operator.index, value)
        except ValueError, TypeError:
            raise InputError(f"--region-of-interest cannot be '{value}'. {_USAGE}") from None
        region = RegionOfInterest(x0, y0, x1, y1)
    if min(region.x0, region.y0) < 0 or min(region.shape) < _MIN_SIDE:
        raise InputError(
            f"--region-of-interest cannot cover {region}. X0 and Y0 must be at least 0, and X1 and Y1 must exceed them "
            f"by at least {_MIN_SIDE} pixels."
        )
    return region


def _read_mask_file(location: str) -> RegionOfInterest:
    if not storage.is_file(location):
        raise InputError(f"--region-of-interest {location} is not a file. {_USAGE}")
    data = storage.read(location)
    try:
        levels = decode_mask_pixels(data).max(axis=2)
    except UnreadableError as error:
        raise InputError(f"Cannot use --region-of-interest {location}: {error}. {_USAGE}") from None
    max_level = int(levels.max())
    midtone_count = np.count_nonzero((levels > max_level // 8) & (levels < max_level - max_level // 8))
    if max_level == 0 or midtone_count > _MAX_MIDTONE_FRACTION * levels.size:
        raise InputError(
            f"--region-of-interest {location} is not a mask. It must be white where images are inspected, and black "
            "elsewhere."
        )
    mask = (levels > max_level // 2).view(np.uint8)
    x, y, width, height = cv2.boundingRect(mask)
    return RegionOfInterest(x, y, x + width, y + height, encode_png(mask * np.uint8(255)))


@lru_cache(32)
def _decode_mask(region: RegionOfInterest) -> _DecodedMask:
    pixels = decode_image(region.mask_png)
    return _DecodedMask((pixels.shape[0], pixels.shape[1]), pixels[region.y0 : region.y1, region.x0 : region.x1, 0] > 0)


@lru_cache(32)
def _compute_cell_mask(region: RegionOfInterest, map_shape: tuple[int, ...]) -> np.ndarray:
    if region.mask is None:
        return np.ones(map_shape, bool)
    return cv2.resize(region.mask.astype(np.float32), map_shape[::-1], interpolation=cv2.INTER_AREA) > 0


def _map_cells(start: int, stop: int, cell_count: int, length: int) -> np.ndarray:
    """For each cell of a whole axis, return its index in the padded map of [`start`, `stop`).

    The new cells are at most as large as the map's, so that none of its values is lost.
    """
    output_count = math.ceil(length * cell_count / (stop - start))
    # Twice each cell's center relative to `start`, times `output_count`, so that the arithmetic is exact.
    scaled_centers = (2 * np.arange(output_count) + 1) * length - 2 * output_count * start
    indices = scaled_centers * cell_count // (2 * output_count * (stop - start))
    return (indices + 1).clip(0, cell_count + 1)
