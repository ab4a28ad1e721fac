"""Generate images of commutator end faces that are aligned to within two pixels."""

import cv2
import numpy as np

from defectray import storage
from defectray.core.labels import GOOD
from defectray.data.sample import Sample
from defectray.imaging.decode import encode_png

DEFECT_CLASSES = ("scratch", "pit", "stain", "blocked slot")
_IMAGE_SIZE = 256
_SLOT_COUNT = 12
_INNER_RADIUS = 50
_OUTER_RADIUS = 115
_DEFECT_GAINS = {"scratch": 1.35, "pit": 0.55, "stain": 0.75}


def draw_face(label: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 pixels (H, W, 1) and a boolean defect mask (H, W)."""
    rng = np.random.default_rng(seed)
    center_x, center_y = _IMAGE_SIZE / 2 + rng.uniform(-1.5, 1.5, 2)
    axis = np.arange(_IMAGE_SIZE)
    coordinates = np.add.outer(1j * (axis - center_y), axis - center_x)  # complex x + iy, relative to the center
    radius = np.abs(coordinates)
    slot_phase = (np.angle(coordinates) + rng.normal(0, 0.01)) * _SLOT_COUNT / (2 * np.pi)
    ring_mask = (radius > _INNER_RADIUS) & (radius < _OUTER_RADIUS)
    slot_mask = np.abs(slot_phase - slot_phase.round()) * radius < 5
    copper_mask = ring_mask & ~slot_mask
    texture = cv2.GaussianBlur(rng.normal(0, 1, radius.shape), (0, 0), 0.8)
    copper = 160 + 5 * np.sin(radius * 1.3 + rng.uniform(0, 7)) + 5 * texture / texture.std()
    image = np.where(copper_mask, copper, np.where(radius < _OUTER_RADIUS, 70, 30))

    slot_index = rng.integers(1 - _SLOT_COUNT // 2, _SLOT_COUNT // 2)
    slot_offset = 0 if label == "blocked slot" else 0.5  # the other defects lie between two slots
    defect_center = rng.uniform(68, 98) * np.exp(2j * np.pi / _SLOT_COUNT * (slot_index + slot_offset))
    offset = (coordinates - defect_center) * np.exp(1j * rng.uniform(0, np.pi))  # in the defect's rotated frame
    masks = {
        GOOD: np.zeros_like(ring_mask),
        "scratch": (np.abs(offset.real) < rng.uniform(10, 20)) & (np.abs(offset.imag) < 1) & copper_mask,
        "pit": np.abs(offset) < rng.uniform(2.5, 4.5),
        "stain": (np.abs(offset.real + 1.5j * offset.imag) < rng.uniform(9, 14)) & copper_mask,
        "blocked slot": (np.abs(offset) < 9) & slot_mask,
    }
    mask = masks[label]
    defect_pixels = _DEFECT_GAINS[label] * image if label in _DEFECT_GAINS else copper
    image = cv2.GaussianBlur(np.where(mask, defect_pixels, image), (0, 0), 0.6) * rng.uniform(0.85, 1.1)
    image = image + rng.normal(0, 2, image.shape)
    return image.clip(0, 255).astype(np.uint8)[..., None], mask


def write_faces(directory: str, labels: list[str], first_seed: int) -> list[Sample]:
    samples = []
    for seed, label in enumerate(labels, first_seed):
        pixels, mask = draw_face(label, seed)
        image_path = storage.join(directory, "images", f"{seed}.png")
        mask_path = storage.join(directory, "masks", f"{seed}.png")
        storage.write(image_path, encode_png(pixels))
        storage.write(mask_path, encode_png(mask * np.uint8(255)))
        samples.append(Sample(image_path, label, "" if label == GOOD else mask_path, f"face-{seed}"))
    return samples
