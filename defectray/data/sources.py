"""Merge several data sources: later labels take precedence, and earlier samples keep their split."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.data.dataset import read_dataset
from defectray.data.groups import build_near_duplicate_sets
from defectray.data.parsed_dataset import ParsedDataset, ReadOptions
from defectray.data.sample import FROM_MASK, ClassAnnotation, Sample, get_class_names, normalize_name


class _Assignment(NamedTuple):
    split: str
    group: str


def read_sources(data: storage.Location | Sequence[storage.Location], options: ReadOptions) -> list[ParsedDataset]:
    sources = [data] if isinstance(data, str | os.PathLike) else data
    first_source, *later_sources = sources or [""]  # `read_dataset` rejects an empty location
    first_dataset = read_dataset(first_source, options)
    later_datasets = [_read_later_source(source, options) for source in later_sources]
    if first_dataset.samples and all(sample.feedback for sample in first_dataset.samples):
        raise InputError(
            f"{first_source} holds only feedback, which cannot calibrate a threshold. Pass the training data before it."
        )
    if any(sample.label in (GOOD, FROM_MASK) for dataset in later_datasets for sample in dataset.samples):
        first_dataset.requires_good = False
    return [first_dataset, *later_datasets]


def merge_sources(
    earlier: list[Sample], later: list[Sample], digests: dict[str, str], near_duplicates: Iterable[tuple[str, str]]
) -> list[Sample]:
    """Merge two sources that were split independently.

    A later copy of an earlier image relabels it. A later image of an earlier part takes that part's split and group.
    """
    later = _match_label_spelling(later, get_class_names(earlier))
    earlier_real = [sample for sample in earlier if not sample.synthetic]
    later_real = [sample for sample in later if not sample.synthetic]
    later_synthetic = [sample for sample in later if sample.synthetic]
    assignments_by_group = _find_earlier_assignments(earlier_real, later, digests, near_duplicates)

    later_by_digest = {digests[sample.image]: sample for sample in later_real}
    merged = [_relabel_sample(sample, later_by_digest.get(digests[sample.image])) for sample in earlier]
    earlier_digests = {digests[sample.image] for sample in earlier_real}
    new_samples = [sample for sample in later_real if digests[sample.image] not in earlier_digests]
    merged += _assign_new_samples(new_samples, assignments_by_group)

    held_out_groups = {sample.group for sample in merged if sample.split != "train"}
    for group, assignments in assignments_by_group.items():
        if any(assignment.split != "train" for assignment in assignments):
            held_out_groups.add(group)
    return merged + [
        sample for sample in later_synthetic if not held_out_groups & {sample.source_group, sample.background_group}
    ]


def _read_later_source(source: storage.Location, options: ReadOptions) -> ParsedDataset:
    is_label_file = storage.is_file(storage.resolve(source))
    label_pattern = None if is_label_file else options.label_pattern
    return read_dataset(source, replace(options, label_pattern=label_pattern, is_later_source=True))


def _match_label_spelling(samples: list[Sample], class_names: list[str]) -> list[Sample]:
    spelling_by_name = {normalize_name(name): name for name in class_names}
    new_labels = {label: spelling_by_name.get(normalize_name(label), label) for label in get_class_names(samples)}
    return [sample.with_renamed_labels(new_labels) for sample in samples]


def _find_earlier_assignments(
    earlier: list[Sample], later: list[Sample], digests: dict[str, str], near_duplicates: Iterable[tuple[str, str]]
) -> dict[str, set[_Assignment]]:
    """For each group in `later`, collect the assignments of earlier samples that match by group name or content."""
    digest_sets = build_near_duplicate_sets(set(digests.values()), near_duplicates)
    assignments_by_name: dict[str, set[_Assignment]] = defaultdict(set)
    assignments_by_content: dict[str, set[_Assignment]] = defaultdict(set)
    for sample in earlier:
        assignment = _Assignment(sample.split, sample.group)
        assignments_by_name[sample.group.casefold()].add(assignment)
        assignments_by_content[digest_sets[digests[sample.image]]].add(assignment)

    assignments_by_group: dict[str, set[_Assignment]] = defaultdict(set)
    for sample in later:
        assignments_by_group[sample.group] |= assignments_by_name[sample.group.casefold()]
        assignments_by_group[sample.group] |= assignments_by_content[digest_sets[digests[sample.image]]]
    return assignments_by_group


def _assign_new_samples(samples: list[Sample], assignments_by_group: dict[str, set[_Assignment]]) -> list[Sample]:
    """Drop samples that match parts in two splits, and feedback that matches a held-out part."""
    assigned_samples = []
    for sample in samples:
        assignments = assignments_by_group[sample.group] or {_Assignment(sample.split, sample.group)}
        split, group = min(assignments)
        spans_splits = any(assignment.split != split for assignment in assignments)
        is_held_out_feedback = sample.feedback and split != "train"
        if not (spans_splits or is_held_out_feedback):
            assigned_samples.append(replace(sample, split=split, group=group))
    dropped_count = len(samples) - len(assigned_samples)
    if dropped_count:
        log.info(f"Excluding {dropped_count:,} images of a later source that show a validation or test part.")
    return assigned_samples


def _relabel_sample(earlier: Sample, later: Sample | None) -> Sample:
    """Apply the label of `later`. A defect label without a mask or shapes keeps those of `earlier`.

    The boxes of feedback are often the model's, so they replace only those of earlier feedback.
    """
    if later is None or earlier.synthetic:
        return earlier
    has_feedback_boxes = later.feedback and not later.mask and not earlier.feedback
    keeps_annotations = has_feedback_boxes and earlier.is_localized and not earlier.is_good
    if later.is_localized and not keeps_annotations:
        return replace(later, split=earlier.split, group=earlier.group, feedback=later.feedback and earlier.feedback)
    if later.is_good or earlier.is_good or not earlier.is_localized:
        relabeled = earlier.with_annotations([ClassAnnotation(later.label)])
        return replace(relabeled, false_positive_box=later.false_positive_box)
    if later.label in earlier.labels:
        return earlier.with_main_class(later.label)
    return replace(earlier, label=later.label)
