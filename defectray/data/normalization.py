"""Normalize the samples of any reader: one spelling per class, and one sample per image."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.data.accounting import FileAccounting
from defectray.data.parsed_dataset import NO_GOOD_LABEL, ReadOptions
from defectray.data.sample import FROM_MASK, Sample, ValidationIssue, is_good_name, normalize_name


def normalize_labels(samples: list[Sample], options: ReadOptions, accounting: FileAccounting) -> list[Sample]:
    """Rename each label to its most frequent spelling, and defect-free labels to `good`."""
    good_label = options.good_label
    label_counts = Counter(label for sample in samples for label in sample.labels)
    spelling_by_name: dict[str, str] = {}
    for label, _ in label_counts.most_common():
        is_good = is_good_name(label, good_label)
        spelling_by_name.setdefault(normalize_name(label), GOOD if is_good else label)
    for sample in samples:
        if is_good_name(sample.label, good_label) and (sample.label != GOOD or not accounting.good_labels):
            accounting.add_good_label(sample.label, sample.image)

    is_declared = normalize_name(good_label or "") in {NO_GOOD_LABEL, *map(normalize_name, accounting.good_labels)}
    may_lack_good_label = options.is_later_source or FROM_MASK in label_counts or is_declared or not samples
    if good_label and normalize_name(good_label) not in spelling_by_name and not may_lack_good_label:
        known_labels = ", ".join(spelling_by_name.values())
        raise InputError(
            f"No image has the label '{good_label}' given by --good-label. The labels are: {known_labels}."
        )

    new_labels = {label: spelling_by_name[normalize_name(label)] for label in label_counts}
    changed_labels = {label for label, new_label in new_labels.items() if label != new_label}
    return [
        sample if changed_labels.isdisjoint(sample.labels) else sample.with_renamed_labels(new_labels)
        for sample in samples
    ]


def assign_group(sample: Sample, find_group: Callable[[str], str]) -> Sample:
    if sample.group or sample.synthetic:
        return sample
    try:
        return replace(sample, group=find_group(sample.image))
    except InputError:
        if sample.feedback:  # feedback comes from an archive, which may use another naming scheme
            return sample
        raise


def merge_samples_by_image(samples: list[Sample]) -> tuple[list[Sample], list[ValidationIssue]]:
    """Return one sample per image, and the conflicts. Sorting by path makes splits independent of row order."""
    samples_by_image: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_image[sample.image].append(sample)
    merged_samples = []
    conflicts = []
    for image, image_samples in sorted(samples_by_image.items()):
        merged_sample = _merge_samples(image_samples)
        if merged_sample is None:
            message = f"{image} is listed twice, as both good and defective or with two groups or splits. Keep one row."
            conflicts.append(ValidationIssue("conflicting_labels", image, message))
        else:
            merged_samples.append(merged_sample)
    return merged_samples, conflicts


def _merge_samples(samples: list[Sample]) -> Sample | None:
    """Merge the classes and boxes of one image's samples. Return None if their labels, groups or splits conflict."""
    if len(samples) == 1:
        return samples[0]
    labels = {label for sample in samples for label in sample.labels}
    groups = {sample.group for sample in samples if sample.group}
    splits = {sample.split for sample in samples if sample.split}
    is_good_and_defective = GOOD in labels and len(labels) > 1
    if is_good_and_defective or len(set(map(normalize_name, groups))) > 1 or len(splits) > 1:
        return None
    annotations = [annotation for sample in samples for annotation in sample.class_annotations]
    merged_sample = samples[0].with_annotations(annotations)
    return replace(merged_sample, group=min(groups, default=""), split=min(splits, default=""))
