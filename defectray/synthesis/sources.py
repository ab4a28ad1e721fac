"""Describe the real images that synthesis uses, and select those whose defects can be localized."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from defectray.core.progress import log
from defectray.data.loading import load_pixels_and_mask
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import Sample, get_class_names
from defectray.imaging.thresholding import extract_mask

# Applies a function to samples, possibly in parallel, and returns the results by `Sample.image`.
SampleMapper = Callable[[list[Sample], Callable[[Sample], float]], Mapping[str, float]]

_MAX_GOOD_REFERENCE_IMAGES = 100
_GOOD_SALIENCE_QUANTILE = 0.9
_MIN_SALIENCE = 2.5


@dataclass(frozen=True)
class SourceImage:
    """The properties of a real image that determine how synthesis may use it."""

    label: str
    group: str
    has_mask: bool
    is_source: bool  # its defect can be localized, by a mask or by thresholding
    area: int  # in pixels; determines the size of the generator's caches
    has_other_defects: bool = False  # if so, inpainting this defect does not give a defect-free image


def describe_samples(
    samples: Sequence[Sample], metadata: Mapping[str, ImageMetadata], map_samples: SampleMapper
) -> list[SourceImage]:
    """Return one `SourceImage` per sample. `map_samples` is called only if some defect has no annotation."""
    thresholded_images = _select_thresholded_images(samples, map_samples)
    source_images = []
    for sample in samples:
        image_metadata = metadata[sample.image]
        has_mask = sample.label in image_metadata.pixels_by_class
        has_other_defects = bool(sample.other_annotations)
        is_source = has_mask or (sample.image in thresholded_images and not has_other_defects)
        area = image_metadata.height * image_metadata.width
        source_images.append(SourceImage(sample.label, sample.group, has_mask, is_source, area, has_other_defects))
    return source_images


def describe_loaded_sample(sample: Sample, pixels: np.ndarray, mask: np.ndarray | None) -> SourceImage:
    """Describe a sample that has no `ImageMetadata`. It is a defect source only if it has a `mask`."""
    has_mask = mask is not None
    height, width = pixels.shape[:2]
    return SourceImage(sample.label, sample.group, has_mask, has_mask, height * width, bool(sample.other_annotations))


def get_source_labels(source_images: Iterable[SourceImage]) -> list[str]:
    """Return the sorted defect classes that can be synthesized."""
    return sorted({image.label for image in source_images if image.is_source})


def _select_thresholded_images(samples: Sequence[Sample], map_samples: SampleMapper) -> set[str]:
    """Return the unannotated defective images in which thresholding finds a more salient region than in good ones."""
    unannotated = [sample for sample in samples if not sample.is_good and not sample.is_localized]
    if not unannotated:
        return set()
    good_samples = [sample for sample in samples if sample.is_good]
    good_samples = good_samples[:: len(good_samples) // _MAX_GOOD_REFERENCE_IMAGES + 1]
    salience = map_samples(unannotated + good_samples, _compute_salience)

    threshold = _MIN_SALIENCE
    if good_samples:
        good_salience = [salience[sample.image] for sample in good_samples]
        threshold = max(float(np.quantile(good_salience, _GOOD_SALIENCE_QUANTILE)), _MIN_SALIENCE)

    selected_images: set[str] = set()
    for label in get_class_names(unannotated):
        class_images = [sample.image for sample in unannotated if sample.label == label]
        salient_images = {image for image in class_images if salience[image] > threshold}
        # Up to 10% of good images exceed the threshold too. Near that rate, the regions are probably not defects.
        if len(salient_images) >= len(class_images) / 3:
            selected_images |= salient_images
    log.info(
        f"Thresholding located the defect in {len(selected_images):,} of {len(unannotated):,} images without a mask."
    )
    return selected_images


def _compute_salience(sample: Sample) -> float:
    pixels, _ = load_pixels_and_mask(sample)
    _, salience = extract_mask(pixels)
    return salience
