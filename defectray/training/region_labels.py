"""Restrict the labels and the metadata of samples to a region of interest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.data.loading import load_sample
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import ClassAnnotation, Sample
from defectray.imaging.region_of_interest import RegionOfInterest

type _PixelCounts = dict[str, int]  # by label, for each localized class of one image
type _SampleMapper = Callable[[str, list[Sample], Callable[[Sample], _PixelCounts]], dict[str, _PixelCounts]]


def restrict_to_region(
    samples: list[Sample], metadata: dict[str, ImageMetadata], region: RegionOfInterest, map_samples: _SampleMapper
) -> tuple[list[Sample], dict[str, ImageMetadata]]:
    """Remove the defects outside `region` from `samples`, and return metadata whose sizes are those inside it.

    Test samples keep their labels, as they do in `evaluate`, so that the metrics show what the region misses.
    """
    for sample in samples:
        _check_image_size(sample.image, metadata[sample.image], region)
    localized_samples = [sample for sample in samples if metadata[sample.image].defect_pixels and not sample.is_good]
    counts_by_image = map_samples(
        "Locating defects in the region of interest", localized_samples, lambda sample: _count_pixels(sample, region)
    )

    restricted_samples = []
    restricted_metadata = dict(metadata)
    outside_count = 0
    for sample in samples:
        pixel_counts = counts_by_image.get(sample.image, {})
        restricted = _remove_invisible_classes(sample, pixel_counts)
        outside_count += restricted.is_good and not (sample.is_good or sample.synthetic)
        if sample.split == "test":
            restricted_samples.append(sample)
        elif not (sample.synthetic and restricted.is_good and not sample.is_good):
            restricted_samples.append(restricted)
        restricted_metadata[sample.image] = replace(
            metadata[sample.image],
            height=region.shape[0],
            width=region.shape[1],
            defect_pixels=sum(pixel_counts.values()),
            pixels_by_class={label: count for label, count in pixel_counts.items() if count},
        )

    if outside_count:
        log.warning(
            f"{outside_count:,} images have defects only outside the region of interest {region}. They count as good "
            "in training and calibration, and as defective in the test."
        )
    if unlocalized_count := sum(not sample.is_good for sample in samples) - len(localized_samples):
        log.warning(
            f"{unlocalized_count:,} defective images have no mask or box, so their defects are assumed to be inside "
            "the region of interest. Label those that are outside it as good."
        )
    return restricted_samples, restricted_metadata


def _check_image_size(image: str, metadata: ImageMetadata, region: RegionOfInterest) -> None:
    description = f"{image} is {metadata.width}x{metadata.height} pixels"
    if not region.fits_in(metadata.height, metadata.width):
        raise InputError(
            f"{description}, and does not contain the region of interest {region}. Correct the region, or remove the "
            "image from the data."
        )
    if (mask_shape := region.mask_image_shape) and mask_shape != (metadata.height, metadata.width):
        raise InputError(
            f"{description}, but the mask of the region of interest is {mask_shape[1]}x{mask_shape[0]}. Use a mask and "
            "images of one size."
        )


def _count_pixels(sample: Sample, region: RegionOfInterest) -> _PixelCounts:
    """A class counts as 0 if only the empty corner of its box is inside `region`."""
    loaded = load_sample(sample)
    pixel_counts = {}
    for label, class_mask in loaded.class_masks.items():
        is_visible = region.crop_annotation(loaded.get_defect_mask(label)).any()
        pixel_counts[label] = int(np.count_nonzero(region.crop_annotation(class_mask))) if is_visible else 0
    return pixel_counts


def _remove_invisible_classes(sample: Sample, pixel_counts: _PixelCounts) -> Sample:
    annotations = [annotation for annotation in sample.class_annotations if pixel_counts.get(annotation.label) != 0]
    if len(annotations) == len(sample.class_annotations):
        return sample
    return sample.with_annotations(annotations or [ClassAnnotation(GOOD)])
