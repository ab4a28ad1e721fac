"""Derive labels from masks: an empty mask is defect-free, and each gray level or color is a class."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from defectray.core.labels import GOOD
from defectray.data.metadata import ImageMetadata
from defectray.data.readers.annotation import DEFAULT_LABEL
from defectray.data.sample import FROM_MASK, ClassAnnotation, MaskLegend, Sample

_BINARY_MASK_VALUES = {"1", "255", "65535"}  # one dataset often mixes these
_MAX_CLASS_COUNT = 32  # more distinct values than this are intensities, not class codes


def assign_labels_from_masks(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> None:
    """Label each `FROM_MASK` sample by the values in its masks. Updates `samples` and `metadata` in place."""
    indices_by_legend: dict[MaskLegend, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.label == FROM_MASK and sample.mask_labels:
            samples[index] = _label_from_class_masks(sample, metadata[sample.image].pixels_by_class)
        elif sample.label == FROM_MASK:
            indices_by_legend[sample.mask_legend].append(index)
    for legend, indices in indices_by_legend.items():
        mask_values = {value for index in indices for value in metadata[samples[index].image].pixels_by_class}
        name_by_value = _assign_class_names(mask_values, dict(legend))
        for index in indices:
            image = samples[index].image
            samples[index], metadata[image] = _label_from_mask(samples[index], metadata[image], name_by_value)


def _label_from_class_masks(sample: Sample, pixels_by_class: Mapping[str, int]) -> Sample:
    """Keep the classes whose masks are not empty, the largest first."""
    annotations = [
        replace(annotation, label=label)
        for annotation, label in zip(sample.class_annotations, sample.mask_labels, strict=True)
        if label != GOOD and label in pixels_by_class
    ]
    annotations.sort(key=lambda annotation: -pixels_by_class[annotation.label])
    return replace(sample, mask_labels=()).with_annotations(annotations or [ClassAnnotation(GOOD)])


def _assign_class_names(mask_values: set[str], legend: Mapping[str, str]) -> dict[str, str]:
    """Map each mask value to its name in `legend`, or else to a generated name."""
    is_single_class = len(mask_values) == 1 or mask_values <= _BINARY_MASK_VALUES or len(mask_values) > _MAX_CLASS_COUNT
    if is_single_class and mask_values.isdisjoint(legend):
        return dict.fromkeys(mask_values, DEFAULT_LABEL)
    return {value: legend.get(value, f"{DEFAULT_LABEL}-{value.lstrip('#')}") for value in mask_values}


def _label_from_mask(
    sample: Sample, metadata: ImageMetadata, name_by_value: Mapping[str, str]
) -> tuple[Sample, ImageMetadata]:
    """Resolve a `FROM_MASK` label, and rekey `pixels_by_class` from mask values to class names."""
    pixels_by_value = Counter(metadata.pixels_by_class)
    defect_values = [value for value, _ in pixels_by_value.most_common() if name_by_value[value] != GOOD]
    pixels_by_class: Counter[str] = Counter()
    for value, pixel_count in pixels_by_value.items():
        if name_by_value[value] != GOOD:
            pixels_by_class[name_by_value[value]] += pixel_count
    masks = [annotation.mask for annotation in sample.class_annotations]
    if not defect_values:
        annotations = [ClassAnnotation(sample.empty_mask_label, sample.mask)]
    elif len(pixels_by_class) == 1 and len(defect_values) == len(pixels_by_value):
        annotations = [ClassAnnotation(name_by_value[defect_values[0]], mask) for mask in masks]
    else:
        annotations = [ClassAnnotation(name_by_value[value], mask, value) for value in defect_values for mask in masks]
    return sample.with_annotations(annotations), replace(metadata, pixels_by_class=dict(pixels_by_class))
