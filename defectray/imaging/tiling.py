"""Split a preprocessed image into overlapping tiles, and merge the tiles' output maps."""

import math
from collections.abc import Callable, Sequence
from itertools import islice, pairwise, product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from defectray.imaging.preprocess import SIDE_MULTIPLE

if TYPE_CHECKING:
    from torch import Tensor

type Pixels = np.ndarray | Tensor  # uint8 (H, W, C); a tensor if the image is already on the backend's device


class TileSpan(NamedTuple):
    """The extent of a tile along one axis. The output is kept for the inner range; the rest is context."""

    start: int
    stop: int
    inner_start: int
    inner_stop: int

    def get_inner_slice(self, stride: int) -> slice:
        """Return the inner range in the coordinates of the tile's output map."""
        return slice((self.inner_start - self.start) // stride, (self.inner_stop - self.start) // stride)


def compute_margin(tile_size: int) -> int:
    """Return the context on each side of a tile, in pixels."""
    return max(tile_size // 16 // SIDE_MULTIPLE, 2) * SIDE_MULTIPLE


def compute_spans(length: int, tile_size: int | None) -> list[TileSpan]:
    """Partition an axis of `length` pixels into nearly equal inner ranges, and add the margin to each."""
    if tile_size is None:
        return [TileSpan(0, length, 0, length)]
    margin = compute_margin(tile_size)
    tile_count = 1 if length <= tile_size else math.ceil(length / (tile_size - 2 * margin))
    boundaries = [length // SIDE_MULTIPLE * index // tile_count * SIDE_MULTIPLE for index in range(tile_count + 1)]
    return [
        TileSpan(max(start - margin, 0), min(stop + margin, length), start, stop)
        for start, stop in pairwise(boundaries)
    ]


class Tiling:
    """The grid of tiles for one image shape, in row-major order."""

    def __init__(self, shape: tuple[int, ...], tile_size: int | None) -> None:
        height, width = shape[:2]
        if not tile_size or height * width <= tile_size**2:
            tile_size = None  # an image within the area of one tile is not split, even if one side is longer
        self._row_spans = compute_spans(height, tile_size)
        self._column_spans = compute_spans(width, tile_size)

    def __len__(self) -> int:
        return len(self._row_spans) * len(self._column_spans)

    @property
    def origins(self) -> list[tuple[int, int]]:
        """The (x, y) of each tile's top left corner."""
        return [(column.start, row.start) for row, column in product(self._row_spans, self._column_spans)]

    def split_image[Image: (np.ndarray, Tensor, Pixels)](self, image: Image) -> list[Image]:
        """Return the tiles as views of `image`."""
        return [
            image[row.start : row.stop, column.start : column.stop]
            for row, column in product(self._row_spans, self._column_spans)
        ]

    def merge_maps(self, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Merge one (..., h, w) map per tile into the map of the whole image."""
        if len(maps) == 1:
            return maps[0]
        stride = self._row_spans[0].stop // maps[0].shape[-2]
        row_slices = [span.get_inner_slice(stride) for span in self._row_spans]
        column_slices = [span.get_inner_slice(stride) for span in self._column_spans]
        map_iterator = iter(maps)
        return np.block([[next(map_iterator)[..., rows, columns] for columns in column_slices] for rows in row_slices])


def run_tiled(
    images: Sequence[Pixels],
    brightness: Sequence[float],
    tile_size: int | None,
    run_model: Callable[[list[Pixels], list[float]], Sequence[Sequence[np.ndarray]]],
) -> list[list[np.ndarray]]:
    """Call `run_model(tiles, brightness)` once on all tiles, and return each image's merged output maps."""
    tilings = [Tiling(image.shape, tile_size) for image in images]
    tiles = [tile for tiling, image in zip(tilings, images, strict=True) for tile in tiling.split_image(image)]
    tile_brightness = np.repeat(brightness, [len(tiling) for tiling in tilings]).tolist()
    tile_outputs = iter(run_model(tiles, tile_brightness))
    image_outputs = []
    for tiling in tilings:
        maps_by_output = zip(*islice(tile_outputs, len(tiling)), strict=True)
        image_outputs.append([tiling.merge_maps(maps) for maps in maps_by_output])
    return image_outputs
