"""Generate images of brushed metal plates, with and without defects, for the demo and the tests."""

import cv2
import numpy as np

from defectray import storage
from defectray.core.labels import GOOD
from defectray.data.dataset import TABLE_NAME
from defectray.data.readers.table import write_table
from defectray.data.sample import Sample
from defectray.imaging.decode import encode_png

DEFECTS = ("scratch", "pit", "chip")
_IMAGE_HEIGHT = 160
_IMAGE_WIDTH = 208
_PLATE_HEIGHT = 130
_PLATE_WIDTH = 178
_BACKGROUND_LEVEL = 25.0
_DEFECT_MARGIN = 50  # minimum distance from a defect's center to the image border


def draw_part(label: str, seed: int, views: int = 1) -> tuple[list[np.ndarray], np.ndarray]:
    """Return `views` exposures of one plate, each (height, width, 1) uint8, and its (height, width) defect mask."""
    rng = np.random.default_rng(seed)
    top, left = rng.integers(10, 20, 2).tolist()
    plate_mask = np.zeros((_IMAGE_HEIGHT, _IMAGE_WIDTH), bool)
    plate_mask[top : top + _PLATE_HEIGHT, left : left + _PLATE_WIDTH] = True
    texture = cv2.GaussianBlur(rng.normal(0, 1, plate_mask.shape), (0, 0), sigmaX=12, sigmaY=0.6)
    illumination = np.linspace(-1, 1, _IMAGE_WIDTH) * rng.uniform(-15, 15)
    surface = 150 + 6 * texture / texture.std() + illumination

    defect_mask = _draw_defect_mask(label, top, rng) & plate_mask
    contrast = rng.uniform(0.3, 0.5) * (1 if label == "scratch" else -1)
    surface *= 1 + contrast * cv2.GaussianBlur(defect_mask.astype(float), (0, 0), 0.6)

    scene = cv2.GaussianBlur(np.where(plate_mask, surface, _BACKGROUND_LEVEL), (0, 0), 0.5)
    return [_simulate_exposure(scene, rng) for _ in range(views)], defect_mask


def write_labeled_dataset(directory: str, good_parts: int, parts_per_defect: int, seed: int = 0) -> str:
    """Write two views of each part, their masks and a label table. Return the table's location."""
    part_labels = [GOOD] * good_parts + list(DEFECTS) * parts_per_defect
    samples = []
    for part_seed, label in enumerate(part_labels, start=seed):
        group = f"plate-{part_seed:04}"
        views, defect_mask = draw_part(label, part_seed, views=2)
        for view_index, pixels in enumerate(views):
            file_name = f"{label}/{group}-{view_index}.png"
            image_path = f"images/{file_name}"
            mask_path = "" if label == GOOD else f"masks/{file_name}"
            storage.write(storage.join(directory, image_path), encode_png(pixels))
            if mask_path:
                storage.write(storage.join(directory, mask_path), encode_png(defect_mask * np.uint8(255)))
            samples.append(Sample(image_path, label, mask_path, group))
    table_location = storage.join(directory, TABLE_NAME)
    write_table(table_location, samples)
    return table_location


def write_archive(directory: str, images: int, seed: int = 10_000) -> None:
    """Write `images` unlabeled images, every tenth one defective. Existing files are not overwritten."""
    existing_locations = {entry.path for entry in storage.list_files(directory)}
    for index in range(images):
        location = storage.join(directory, f"day-{index // 100 + 1}", f"{index:05}.png")
        if location in existing_locations:
            continue
        label = DEFECTS[index // 10 % len(DEFECTS)] if index % 10 == 0 else GOOD
        (pixels,), _ = draw_part(label, seed + index)
        storage.write(location, encode_png(pixels))


def _draw_defect_mask(label: str, plate_top: int, rng: np.random.Generator) -> np.ndarray:
    """Return an empty mask if `label` is not in `DEFECTS`."""
    canvas = np.zeros((_IMAGE_HEIGHT, _IMAGE_WIDTH), np.uint8)
    x = int(rng.integers(_DEFECT_MARGIN, _IMAGE_WIDTH - _DEFECT_MARGIN))
    y = int(rng.integers(_DEFECT_MARGIN, _IMAGE_HEIGHT - _DEFECT_MARGIN))
    if label == "scratch":
        angles = rng.uniform(0, np.pi) + np.cumsum(rng.normal(0, 0.15, 6))
        points = np.cumsum(7 * np.column_stack([np.cos(angles), np.sin(angles)]), axis=0)  # (6, 2)
        points = points - points.mean(axis=0) + (x, y)
        cv2.polylines(canvas, [points.astype(np.int32)], isClosed=False, color=1, thickness=2)
    elif label == "pit":
        radii = (int(rng.integers(3, 7)), int(rng.integers(3, 6)))
        angle = rng.uniform(0, 180)
        cv2.ellipse(canvas, (x, y), radii, angle, startAngle=0, endAngle=360, color=1, thickness=cv2.FILLED)
    elif label == "chip":
        edge_y = plate_top if rng.random() < 0.5 else plate_top + _PLATE_HEIGHT - 1
        radius = int(rng.integers(8, 13))
        cv2.circle(canvas, (x, edge_y), radius, color=1, thickness=cv2.FILLED)
    return canvas.astype(bool)


def _simulate_exposure(scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gain = rng.uniform(0.75, 1.1)
    noise = rng.normal(0, 2, scene.shape)
    return (scene * gain + noise).clip(0, 255).astype(np.uint8)[..., None]
