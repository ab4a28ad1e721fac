"""Load a sample's pixels and rasterize the mask of each of its classes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from defectray import storage
from defectray.core.errors import StorageError, UnreadableError
from defectray.core.labels import GOOD
from defectray.data import shapes
from defectray.data.image_bytes import is_embedded_image, read_image_bytes
from defectray.data.readers.table import get_class_level
from defectray.data.sample import ClassAnnotation, Sample
from defectray.imaging.box_segmentation import BoxCorners, segment_box
from defectray.imaging.decode import decode_image, detect_extension, encode_png
from defectray.imaging.masks import Mask, read_legend_mask, read_mask
from defectray.imaging.orientation import apply_orientation, get_stored_shape, read_orientation

_MAX_NAME_LENGTH = 60


@dataclass
class LoadedSample:
    data: bytes  # the encoded image
    pixels: np.ndarray  # (height, width, channels)
    orientation: int = 1  # EXIF value; read only if a defect is localized
    class_masks: dict[str, np.ndarray] = field(default_factory=dict)  # non-empty masks by label, with boxes filled
    boxes: dict[str, list[BoxCorners]] = field(default_factory=lambda: defaultdict(list))  # by label
    masks: dict[str, Mask] = field(default_factory=dict)  # decoded mask files by location

    def get_defect_mask(self, label: str) -> np.ndarray:
        """Return the mask of `label`, with each filled box replaced by the defect segmented inside it."""
        mask = self.class_masks[label].copy()
        for x0, y0, x1, y1 in self.boxes[label]:
            mask[y0:y1, x0:x1] = False
        for x0, y0, x1, y1 in self.boxes[label]:
            mask[y0:y1, x0:x1] |= segment_box(self.pixels, (x0, y0, x1, y1))
        return mask


def load_pixels_and_mask(sample: Sample) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the pixels and the main class's mask, which is None if it is missing or empty or the sample is good."""
    loaded = load_sample(sample)
    if sample.label not in loaded.class_masks:
        return loaded.pixels, None
    return loaded.pixels, loaded.get_defect_mask(sample.label)


def load_sample(sample: Sample) -> LoadedSample:
    with _add_location_to_errors(sample.image):
        data = read_image_bytes(sample.image)
        loaded = LoadedSample(data, decode_image(data))
    for annotation in sample.class_annotations:
        if annotation.label == GOOD or not (annotation.mask or annotation.shapes):
            continue
        loaded.orientation = read_orientation(data)
        class_mask = _load_class_mask(annotation, sample, loaded)
        if class_mask.any():
            loaded.class_masks[annotation.label] = class_mask | loaded.class_masks.get(annotation.label, False)
    return loaded


def load_mask(location: str, sample: Sample, loaded: LoadedSample) -> Mask:
    """Decode the mask file at `location`, and cache it in `loaded.masks`."""
    if location not in loaded.masks:
        with _add_location_to_errors(location):
            orientation = read_orientation(loaded.data)
            mask_data = storage.read(location)
            mask = None
            if sample.mask_legend:
                mask = read_legend_mask(mask_data, loaded.pixels.shape, orientation, dict(sample.mask_legend))
            mask = mask or read_mask(mask_data, loaded.pixels.shape, orientation, sample.white_mask_background)
        loaded.masks[location] = mask
    return loaded.masks[location]


def fits_table_row(sample: Sample) -> bool:
    """Whether a label table row can reference the files of `sample` without `convert_to_table_row`."""
    return not (
        sample.shapes
        or sample.other_annotations
        or sample.value
        or sample.white_mask_background
        or sample.mask_legend
        or is_embedded_image(sample.image)
    )


def build_file_name(label: str, index: int, stem: str) -> str:
    """Return a relative path without an extension."""
    return f"{_sanitize_name(label)}/{index:06}-{_sanitize_name(stem)}"


def convert_to_table_row(sample: Sample, output_directory: str, file_name: str, copy_image: bool) -> Sample:
    """Write all classes of `sample` to one mask, `masks/{file_name}.png`, and return the sample that references it.

    The image is written too if it is embedded or `copy_image` is set. New paths are relative to `output_directory`.
    """
    loaded = load_sample(sample)
    image_path = sample.image
    if copy_image or is_embedded_image(sample.image):
        image_path = f"images/{file_name}{detect_extension(loaded.data)}"
        storage.write(storage.join(output_directory, image_path), loaded.data)
    labels = list(dict.fromkeys(sample.labels))
    mask_path = ""
    if loaded.class_masks:
        mask_path = f"masks/{file_name}.png"
        storage.write(storage.join(output_directory, mask_path), encode_png(_combine_class_masks(loaded, labels)))
    annotations = [
        ClassAnnotation(label, mask_path, shapes=tuple(map(shapes.make_box, loaded.boxes[label]))) for label in labels
    ]
    converted = replace(sample, image=image_path, annotated_size=None, white_mask_background=False, mask_legend=())
    return converted.with_annotations(annotations)


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:_MAX_NAME_LENGTH]


def _combine_class_masks(loaded: LoadedSample, labels: list[str]) -> np.ndarray:
    """Return a (height, width) mask with one gray level per class. The smaller class wins where two overlap."""
    levels = np.zeros(loaded.pixels.shape[:2], np.uint8)
    for label in sorted(loaded.class_masks, key=lambda label: -loaded.class_masks[label].sum()):
        levels[loaded.class_masks[label]] = get_class_level(labels.index(label))
    return levels


def _load_class_mask(annotation: ClassAnnotation, sample: Sample, loaded: LoadedSample) -> np.ndarray:
    """Return the boolean mask of `annotation`, and add its boxes to `loaded.boxes`. A mask file overrides shapes."""
    mask = load_mask(annotation.mask, sample, loaded) if annotation.mask else None
    with _add_location_to_errors(sample.image):
        canvas_size, orientation = _get_annotation_geometry(sample, loaded)
        canvas = np.zeros(canvas_size, np.uint8)
        for shape in annotation.shapes:
            shapes.draw_shape(shape, canvas)
            if shape.kind != shapes.BOX:
                continue
            x0, y0, x1, y1 = _compute_upright_box(shape, canvas_size, orientation)
            # A mask that covers only some of the box is already more precise than `segment_box`.
            if x1 > x0 and (mask is None or mask.foreground[y0:y1, x0:x1].all()):
                loaded.boxes[annotation.label].append((x0, y0, x1, y1))
    if mask is None:
        return apply_orientation(canvas, orientation).view(bool)
    return _select_mask_value(mask, annotation.value, sample)


def _compute_upright_box(box: shapes.Shape, canvas_size: tuple[int, int], orientation: int) -> BoxCorners:
    """Clip `box` to the canvas and apply the EXIF `orientation`."""
    canvas = np.zeros(canvas_size, np.uint8)
    shapes.draw_shape(box, canvas)
    x, y, width, height = cv2.boundingRect(apply_orientation(canvas, orientation))
    return x, y, x + width, y + height


def _select_mask_value(mask: Mask, value: str, sample: Sample) -> np.ndarray:
    """Return the pixels of `mask` that have `value`, or all defect pixels if `value` is empty."""
    if not value:
        return mask.foreground
    mask_by_value = mask.split_by_value()
    empty_mask = np.zeros_like(mask.foreground)
    if value != str(get_class_level(0)):
        return mask_by_value.get(value, empty_mask)
    # The main class also gets the values that belong to no other class.
    other_values = {annotation.value for annotation in sample.class_annotations} - {value}
    other_masks = [mask_by_value[other_value] for other_value in other_values if other_value in mask_by_value]
    return mask.foreground & ~np.logical_or.reduce([empty_mask, *other_masks])


def _get_annotation_geometry(sample: Sample, loaded: LoadedSample) -> tuple[tuple[int, int], int]:
    """Return the (height, width) that the shapes refer to, and the EXIF orientation that makes them upright."""
    height, width = loaded.pixels.shape[:2]
    if sample.annotated_size is None or sample.annotated_size == (height, width):
        return (height, width), 1
    if sample.annotated_size == get_stored_shape((height, width), loaded.orientation):
        return (width, height), loaded.orientation
    annotated_height, annotated_width = sample.annotated_size
    raise UnreadableError(
        "annotation_size", f"it is {width}x{height}, but was annotated at {annotated_width}x{annotated_height}"
    )


@contextmanager
def _add_location_to_errors(location: str) -> Iterator[None]:
    try:
        yield
    except StorageError:  # its message already names the location
        raise
    except UnreadableError as error:
        message = f"Cannot use {location}: {error}. Replace it, or remove it from the dataset."
        raise UnreadableError(error.status, message) from None
