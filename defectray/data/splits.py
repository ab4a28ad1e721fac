"""Split real samples by physical part, stratified by class, before any synthesis."""

import hashlib
import re
from collections import Counter, defaultdict
from dataclasses import replace

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.data.groups import INFERRED_GROUP_PREFIX, map_groups_to_parts
from defectray.data.readers.path_names import get_stem
from defectray.data.sample import Sample

# Fractions of parts to hold out. Validation mainly calibrates the threshold, which needs good parts.
_GOOD_FRACTIONS = {"test": 0.15, "val": 0.2}
_DEFECT_FRACTIONS = {"test": 0.15, "val": 0.1}
_MIN_DEFECT_PARTS = {"test": 3, "val": 8}  # a class with fewer parts contributes none to that split
_MAX_BLOCK_LENGTH = 8  # consecutively captured parts that are held out together
_MIN_BLOCK_COUNT = 25


def split_by_part(samples: list[Sample], digests: dict[str, str], seed: int) -> list[Sample]:
    """Assign a split to every sample. Every real sample must have a group.

    `digests` maps each image to its content hash, so that identical files count as one part. Explicit splits are
    kept. Feedback and synthetic samples go to `train`, and are dropped if they derive from a held-out part.
    """
    real_samples = [sample for sample in samples if not (sample.synthetic or sample.feedback)]
    real_samples = _split_real_samples(real_samples, digests, seed)
    held_out_samples = [sample for sample in real_samples if sample.split != "train"]
    feedback_samples = [sample for sample in samples if sample.feedback and not sample.synthetic]
    synthetic_samples = [sample for sample in samples if sample.synthetic]
    return [
        *real_samples,
        *_filter_feedback_samples(feedback_samples, held_out_samples, digests),
        *_filter_synthetic_samples(synthetic_samples, held_out_samples),
    ]


def _split_real_samples(samples: list[Sample], digests: dict[str, str], seed: int) -> list[Sample]:
    part_by_group = map_groups_to_parts(samples, digests)
    samples_by_part: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_part[part_by_group[sample.group]].append(sample)

    explicit_splits = {part_by_group[sample.group]: sample.split for sample in samples if sample.split}
    labels_by_train_part = {
        part: {label for sample in samples_by_part[part] for label in sample.labels}
        for part in _shuffle_parts(samples_by_part, digests, seed)
        if explicit_splits.get(part, "train") == "train"
    }
    missing_splits = _get_missing_splits(set(explicit_splits.values()))
    part_splits = explicit_splits | _select_held_out_parts(labels_by_train_part, missing_splits)

    # A part with two explicit splits is a leak. Only `audit` accepts one, and it reports those splits unchanged.
    leaked_parts = {
        part for part, views in samples_by_part.items() if len({view.split for view in views if view.split}) > 1
    }
    assigned_samples = []
    for sample in samples:
        part = part_by_group[sample.group]
        if sample.split and part in leaked_parts:
            assigned_samples.append(sample)
        else:
            assigned_samples.append(replace(sample, split=part_splits.get(part, "train")))
    return assigned_samples


def _get_missing_splits(explicit_splits: set[str]) -> list[str]:
    """Return the splits to take from the training parts. `val` has priority, because the threshold requires it."""
    if not explicit_splits:
        return ["val", "test"]
    return [] if "val" in explicit_splits else ["val"]


def _shuffle_parts(samples_by_part: dict[str, list[Sample]], digests: dict[str, str], seed: int) -> list[str]:
    """Order the parts by a hash of `seed` and their content, so that moving files or rows changes no split."""
    block_by_part = _assign_capture_blocks(samples_by_part)

    def compute_sort_key(part: str) -> tuple[bytes, int]:
        first_part, offset = block_by_part.get(part, (part, 0))
        digest = min(digests[sample.image] for sample in samples_by_part[first_part])
        return hashlib.sha256(f"{seed}/{digest}".encode()).digest(), offset

    return sorted(samples_by_part, key=compute_sort_key)


def _assign_capture_blocks(samples_by_part: dict[str, list[Sample]]) -> dict[str, tuple[str, int]]:
    """Return (first part of its block, offset in the block) for each inferred part with numbered file names.

    Group inference sees the sides of one part as different parts, but they are captured consecutively. Holding out
    whole blocks keeps most of them in one split.
    """
    frame_number_by_part = {}
    for part, samples in samples_by_part.items():
        frame_numbers = [
            frame_number
            for sample in samples
            if sample.group.startswith(INFERRED_GROUP_PREFIX)
            and (frame_number := _parse_frame_number(sample.image)) is not None
        ]
        if frame_numbers:
            frame_number_by_part[part] = min(frame_numbers)
    parts = sorted(frame_number_by_part, key=lambda part: (frame_number_by_part[part], part))
    block_length = min(len(parts) // _MIN_BLOCK_COUNT + 1, _MAX_BLOCK_LENGTH)
    block_by_part = {}
    for index, part in enumerate(parts):
        offset = index % block_length
        block_by_part[part] = (parts[index - offset], offset)
    return block_by_part


def _parse_frame_number(image: str) -> int | None:
    """Return the longest number in the file name, and the last one on a tie."""
    numbers = re.findall(r"[0-9]+", get_stem(image))
    return int(max(reversed(numbers), key=len)) if numbers else None


def _select_held_out_parts(labels_by_part: dict[str, set[str]], splits: list[str]) -> dict[str, str]:
    """Select parts for each of `splits`, in the order of `labels_by_part`. A part's stratum is its rarest defect."""
    train_part_counts = Counter(label for labels in labels_by_part.values() for label in labels)
    parts_by_stratum: dict[str, list[str]] = defaultdict(list)
    for part, labels in labels_by_part.items():
        stratum = min(labels, key=lambda label: (label == GOOD, train_part_counts[label], label))
        parts_by_stratum[stratum].append(part)
    parts_with_good_view = [part for part, labels in labels_by_part.items() if GOOD in labels]
    held_out_splits: dict[str, str] = {}

    def hold_out_parts(candidates: list[str], count: int, split: str) -> None:
        for part in candidates:
            if count <= 0:
                break
            keeps_every_class_in_train = all(train_part_counts[label] > 1 for label in labels_by_part[part])
            if part not in held_out_splits and keeps_every_class_in_train:
                held_out_splits[part] = split
                train_part_counts.subtract(labels_by_part[part])
                count -= 1

    def count_good_parts(split: str) -> int:
        return sum(held_out_splits.get(part) == split for part in parts_with_good_view)

    for split in splits:
        for stratum, parts in sorted(parts_by_stratum.items()):
            if stratum != GOOD and len(parts) >= _MIN_DEFECT_PARTS[split]:
                hold_out_parts(parts, _compute_quota(parts, _DEFECT_FRACTIONS[split]), split)
        good_quota = _compute_quota(parts_with_good_view, _GOOD_FRACTIONS[split])
        hold_out_parts(parts_by_stratum.get(GOOD, []), good_quota - count_good_parts(split), split)
        # If nearly every part has a defective view, the good views must come from defective parts.
        if count_good_parts(split) == 0:
            hold_out_parts(parts_with_good_view, _compute_quota(parts_with_good_view, _DEFECT_FRACTIONS[split]), split)
    return held_out_splits


def _compute_quota(parts: list[str], fraction: float) -> int:
    return max(1, round(fraction * len(parts)))


def _filter_feedback_samples(
    samples: list[Sample], held_out_samples: list[Sample], digests: dict[str, str]
) -> list[Sample]:
    held_out_groups = {sample.group.casefold() for sample in held_out_samples}
    held_out_digests = {digests[sample.image] for sample in held_out_samples}
    return [
        replace(sample, split="train")
        for sample in samples
        if sample.group.casefold() not in held_out_groups and digests[sample.image] not in held_out_digests
    ]


def _filter_synthetic_samples(samples: list[Sample], held_out_samples: list[Sample]) -> list[Sample]:
    for sample in samples:
        if not (sample.source_group and sample.background_group):
            raise InputError(
                f"{sample.image} is synthetic but does not name its source parts, so it could leak a test part. "
                "Set source_group and background_group, or remove the row."
            )
    held_out_groups = {sample.group for sample in held_out_samples}
    train_samples = [
        replace(sample, split="train")
        for sample in samples
        if not held_out_groups & {sample.group, sample.source_group, sample.background_group}
    ]
    dropped_count = len(samples) - len(train_samples)
    if dropped_count:
        log.info(f"Excluding {dropped_count:,} synthetic images that derive from a held-out part.")
    return train_samples
