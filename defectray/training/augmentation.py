"""Random geometric and photometric transforms of training examples."""

from typing import NamedTuple

import cv2
import numpy as np

from defectray.training.examples import CROP_SIZE, GOOD_CLASS, Example

_TRANSPOSE_PROBABILITY = 0.3


class View(NamedTuple):
    """One augmented row of a batch."""

    pixels: np.ndarray  # (H, W, C) uint8
    brightness: np.ndarray  # float32 scalar, of the whole image
    mask: np.ndarray  # (H, W) uint8: each pixel's class index, or IGNORE_INDEX
    class_index: np.ndarray  # scalar


def sample_crop(example: Example, point: np.ndarray | None, rng: np.random.Generator) -> View:
    """Return a randomly zoomed crop that contains `point` (x, y), or a crop at a random location if it is None."""
    image_size = example.size_xy
    zoom = np.exp(rng.uniform(-0.2, 0.2) + rng.uniform(-0.1, 0.1, 2))
    half_extent = np.minimum(CROP_SIZE / zoom, image_size) / 2
    center = rng.random(2) * image_size if point is None else point + rng.uniform(-0.75, 0.75, 2) * half_extent
    center = np.clip(center, half_extent, image_size - half_extent)
    packed_mask = None if example.class_index == GOOD_CLASS else example.packed_mask
    output_size = np.array([CROP_SIZE, CROP_SIZE])
    return render_view(example, packed_mask, center, CROP_SIZE / (2 * half_extent), output_size, rng)


def render_view(
    example: Example,
    packed_mask: np.ndarray | None,
    center: np.ndarray,
    zoom: np.ndarray,
    output_size: np.ndarray,
    rng: np.random.Generator,
) -> View:
    """Warp the area around `center` to `output_size`, with random flips, exposure and gamma. Vectors are (x, y)."""
    linear = np.diag(zoom * rng.choice([-1, 1], 2))
    transform = np.column_stack([linear, (output_size - 1) / 2 - linear @ (center - 0.5)])
    width, height = output_size.tolist()
    pixels = cv2.warpAffine(example.pixels, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)

    mask = np.zeros((height, width), np.uint8)
    if packed_mask is not None:
        half_height = height / zoom[1] / 2 + 2  # only these rows are unpacked
        top = max(int(center[1] - half_height), 0)
        bottom = max(int(center[1] + half_height), 0)
        transform[:, 2] += linear[:, 1] * top
        for class_index, packed in [*example.packed_other_masks.items(), (example.class_index, packed_mask)]:
            class_mask = example.unpack_mask(packed[top:bottom]) * np.uint8(255)
            mask[cv2.warpAffine(class_mask, transform, (width, height)) > 100] = class_index

    gain, gamma, brightness_error = np.exp(rng.uniform(-1, 1, 3) * (0.4, 0.2, 0.15))
    brightness = max(example.brightness, 1.0)
    tone_curve = (gain * brightness * (np.arange(256) / brightness) ** gamma).round().clip(0, 255).astype(np.uint8)
    pixels = cv2.LUT(pixels, tone_curve).reshape(height, width, -1)
    view_brightness = np.array(brightness * gain * brightness_error, np.float32)
    return View(pixels, view_brightness, mask, np.array(example.class_index))


def jitter_lighting(view: View, rng: np.random.Generator) -> View:
    """Randomly transpose a square crop, and vary its sharpness, contrast and illumination gradient."""
    if rng.random() < _TRANSPOSE_PROBABILITY:
        view = view._replace(pixels=view.pixels.swapaxes(0, 1), mask=view.mask.T)
    pixels = view.pixels.astype(np.float32, order="C")
    pixels += rng.uniform(-0.7, 0.7) * (pixels - cv2.GaussianBlur(pixels, (0, 0), 1).reshape(pixels.shape))
    mean = pixels.mean((0, 1))
    pixels = mean + (pixels - mean) * float(np.exp(rng.uniform(-0.35, 0.3)))
    corner_gains = np.exp(0.12 * rng.standard_normal((2, 2), np.float32))
    pixels *= cv2.resize(corner_gains, view.mask.shape)[..., None]
    return view._replace(pixels=pixels.round().clip(0, 255).astype(np.uint8))
