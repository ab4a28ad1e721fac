"""Training examples: preprocessed uint8 images with a class and an optional bit-packed mask."""

from dataclasses import dataclass, field, replace

import numpy as np

from defectray.imaging.preprocess import compute_exposure

GOOD_CLASS = 0  # reserved for `good`, even if the data has no good images
NO_PART = -1
IGNORE_INDEX = 255  # the mask value of pixels that the loss treats as neither good nor defective
CROP_SIZE = 128
WINDOW_SIZE = 2 * CROP_SIZE  # leaves room to shift and zoom a crop


@dataclass(frozen=True)
class Example:
    pixels: np.ndarray  # (H, W, C)
    class_index: int
    packed_mask: np.ndarray | None  # for a good image, the location of a synthetic negative or a false positive
    brightness: float  # of the whole image, of which `pixels` may be a window
    synthetic: bool
    packed_other_masks: dict[int, np.ndarray] = field(default_factory=dict)  # by class index
    row_index: int = 0
    part: int = NO_PART  # the index of its part; for a synthetic image, that of its background
    source_part: int = NO_PART  # for a synthetic image, the part that the defect came from
    original_pixel_count: int = 0  # of a real image, before preprocessing

    @property
    def is_localized(self) -> bool:
        return self.class_index == GOOD_CLASS or self.packed_mask is not None

    @property
    def pixel_count(self) -> int:
        return self.pixels.shape[0] * self.pixels.shape[1]

    @property
    def size_xy(self) -> np.ndarray:
        """Width and height."""
        return np.array(self.pixels.shape[1::-1])

    @property
    def mask(self) -> np.ndarray | None:
        return None if self.packed_mask is None else self.unpack_mask(self.packed_mask)

    def unpack_mask(self, packed_mask: np.ndarray) -> np.ndarray:
        return np.unpackbits(packed_mask, axis=1, count=self.pixels.shape[1])


def make_example(
    pixels: np.ndarray,
    class_index: int,
    mask: np.ndarray | None,
    synthetic: bool,
    other_masks: dict[int, np.ndarray] | None = None,
) -> Example:
    packed_mask = None if mask is None else np.packbits(mask, axis=1)
    packed_other_masks = {index: np.packbits(other, axis=1) for index, other in (other_masks or {}).items()}
    brightness, _ = compute_exposure(pixels)
    return Example(pixels, class_index, packed_mask, brightness, synthetic, packed_other_masks)


def sample_mask_point(packed_mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (x, y) of a random mask pixel. Only its row is unpacked, since an image may be very large."""
    cumulative_counts = np.bitwise_count(packed_mask).sum(1, dtype=int).cumsum()
    pixel_index = rng.integers(cumulative_counts[-1])
    row = int(np.searchsorted(cumulative_counts, pixel_index, side="right"))
    columns = np.flatnonzero(np.unpackbits(packed_mask[row]))
    return np.array([columns[pixel_index - cumulative_counts[row]], row])


def crop_window(example: Example, size: int, rng: np.random.Generator) -> Example:
    """Crop a square around a random mask pixel, or around any pixel if the example has no mask."""
    packed_mask = example.packed_mask
    center = rng.integers(example.size_xy) if packed_mask is None else sample_mask_point(packed_mask, rng)
    x, y = np.clip(center - size // 2, 0, np.maximum(example.size_xy - size, 0))
    if packed_mask is not None:
        packed_mask = np.packbits(example.unpack_mask(packed_mask[y : y + size])[:, x : x + size], axis=1)
    pixels = example.pixels[y : y + size, x : x + size].copy()
    return replace(example, pixels=pixels, packed_mask=packed_mask, packed_other_masks={})
