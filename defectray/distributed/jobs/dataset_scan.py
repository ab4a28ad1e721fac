"""Read every labeled image once on Ray, then validate, group and split the dataset."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from defectray import storage
from defectray.core.progress import Progress, log
from defectray.data import validation
from defectray.data.groups import infer_groups
from defectray.data.mask_classes import assign_labels_from_masks
from defectray.data.metadata import ImageMetadata, get_digests, read_metadata
from defectray.data.near_duplicates import correlate_textures, find_near_duplicates
from defectray.data.parsed_dataset import ParsedDataset
from defectray.data.sample import SPLITS, Sample, ValidationIssue, get_class_names
from defectray.data.sources import merge_sources
from defectray.data.splits import split_by_part
from defectray.distributed import executor

_S3_THREADS_PER_TASK = 4
_MAX_SAMPLES_PER_BATCH = 256
_MAX_PAIRS_PER_BATCH = 10_000


@dataclass(frozen=True)
class DatasetScan:
    samples: list[Sample]  # the readable ones, each with its labels and a group
    metadata: dict[str, ImageMetadata]  # by image location
    near_duplicates: list[tuple[str, str]]  # pairs of content digests
    issues: list[ValidationIssue]


def scan_dataset(dataset: ParsedDataset) -> DatasetScan:
    """Read all images and masks. An invalid file becomes an issue, not an exception."""
    samples, metadata, read_issues = _read_all_metadata(dataset.samples)
    assign_labels_from_masks(samples, metadata)
    real_samples = [sample for sample in samples if not sample.synthetic]
    synthetic_samples = [sample for sample in samples if sample.synthetic]
    near_duplicates = _find_near_duplicate_digests(real_samples, metadata)
    real_samples = infer_groups(real_samples, get_digests(metadata), near_duplicates)
    issues = [*dataset.issues, *read_issues, *validation.find_issues(real_samples, metadata, near_duplicates)]
    if dataset.has_inferred_classes:
        issues += validation.find_mask_classes(real_samples, metadata)
    # Labels are checked after the scan resolves those from masks, but an unreadable good image is its own error.
    if not any(sample.is_good for sample in dataset.samples):
        issues += validation.find_missing_good_class(replace(dataset, samples=samples))
    return DatasetScan(real_samples + synthetic_samples, metadata, near_duplicates, issues)


def scan_valid_dataset(
    dataset: ParsedDataset, needs_classes: bool = True, needs_good: bool = False
) -> tuple[list[Sample], dict[str, ImageMetadata]]:
    """Scan `dataset`, raise `InputError` if it has errors, and log its warnings."""
    scan = scan_dataset(dataset)
    validation.require_usable(ParsedDataset(dataset.format, scan.samples, scan.issues), needs_classes, needs_good)
    for warning in validation.summarize_issues(scan.issues):
        log.warning(warning)
    return scan.samples, scan.metadata


def split_sources(datasets: list[ParsedDataset], seed: int) -> tuple[list[Sample], dict[str, ImageMetadata]]:
    """Scan, split and merge `datasets`. Each is split separately, so that a later one moves no earlier sample."""
    samples: list[Sample] = []
    metadata: dict[str, ImageMetadata] = {}
    for dataset in datasets:
        source_samples, source_metadata = scan_valid_dataset(dataset, needs_classes=False)
        source_samples = split_by_part(source_samples, get_digests(source_metadata), seed)
        merged_samples = source_samples
        if samples:
            all_metadata = metadata | source_metadata
            near_duplicates = _find_near_duplicate_digests(samples + source_samples, all_metadata)
            merged_samples = merge_sources(samples, source_samples, get_digests(all_metadata), near_duplicates)

        # Metadata depends on the annotations, so it is read again for the samples that this source relabeled.
        previous_samples = set(samples)
        relabeled_samples = [
            sample for sample in merged_samples if sample.image in metadata and sample not in previous_samples
        ]
        _, relabeled_metadata, _ = _read_all_metadata(relabeled_samples)
        samples = merged_samples
        metadata = source_metadata | metadata | relabeled_metadata
    validation.require_labeled_first_pages([sample for sample in samples if sample.split == "train"], metadata)
    _log_split_sizes(samples)
    return samples, metadata


def split_and_log_sizes(samples: list[Sample], metadata: dict[str, ImageMetadata], seed: int) -> list[Sample]:
    """Split `samples` by part, and log the size of each split."""
    samples = split_by_part(samples, get_digests(metadata), seed)
    validation.require_labeled_first_pages([sample for sample in samples if sample.split == "train"], metadata)
    _log_split_sizes(samples)
    return samples


def map_samples[Value](activity: str, samples: list[Sample], function: Callable[[Sample], Value]) -> dict[str, Value]:
    """Apply `function` to each sample in Ray tasks, and return the results by image location.

    `activity` is the title of the progress messages.
    """

    def process_batch(batch: Sequence[Sample]) -> Iterator[dict[str, Value]]:
        thread_count = _S3_THREADS_PER_TASK if storage.is_s3(batch[0].image) else 1
        with ThreadPoolExecutor(thread_count) as pool:
            yield dict(zip([sample.image for sample in batch], pool.map(function, batch), strict=True))

    if not samples:
        return {}
    progress = Progress(activity, "images", len(samples))
    batches = executor.create_dataset(executor.split_into_batches(samples, _MAX_SAMPLES_PER_BATCH))
    results: dict[str, Value] = {}
    for batch_results in executor.iterate_results(executor.map_on_tasks(batches, process_batch)):
        results |= batch_results
        progress.advance(len(batch_results))
    return results


def _read_all_metadata(samples: list[Sample]) -> tuple[list[Sample], dict[str, ImageMetadata], list[ValidationIssue]]:
    """Return the readable samples, their metadata by image location, and an issue for each unreadable sample."""
    results = map_samples("Reading", samples, read_metadata)
    backgrounds = {
        image: result.mask_background for image, result in results.items() if isinstance(result, ImageMetadata)
    }
    samples = _flag_white_mask_backgrounds(samples, backgrounds)
    ambiguous_samples = [sample for sample in samples if sample.white_mask_background and not backgrounds[sample.image]]
    results |= map_samples("Reading masks again as black on white", ambiguous_samples, read_metadata)

    metadata = {image: result for image, result in results.items() if isinstance(result, ImageMetadata)}
    issues = [result for _, result in sorted(results.items()) if isinstance(result, ValidationIssue)]
    return [sample for sample in samples if sample.image in metadata], metadata, issues


def _flag_white_mask_backgrounds(samples: list[Sample], backgrounds: dict[str, str]) -> list[Sample]:
    """Set `white_mask_background`, given each image's mask background: "white", "black", or "" if ambiguous.

    A blank mask, or one with a large defect, is ambiguous. It takes the background of the majority.
    """
    counts = Counter(backgrounds.values())
    white_backgrounds = {"white", ""} if counts["white"] > counts["black"] else {"white"}
    return [
        replace(sample, white_mask_background=True)
        if sample.mask and backgrounds.get(sample.image) in white_backgrounds
        else sample
        for sample in samples
    ]


def _find_near_duplicate_digests(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> list[tuple[str, str]]:
    real_metadata = [metadata[sample.image] for sample in samples if not sample.synthetic]
    signatures = {image_metadata.digest: image_metadata.signature for image_metadata in real_metadata}
    digests = sorted(signatures)
    index_pairs = find_near_duplicates([signatures[digest] for digest in digests], _correlate_textures_on_ray)
    return [(digests[first], digests[second]) for first, second in index_pairs]


def _correlate_textures_on_ray(textures: np.ndarray, index_pairs: np.ndarray) -> np.ndarray:
    """Compute `correlate_textures`, in Ray tasks if there is more than one batch of pairs."""
    if len(index_pairs) <= _MAX_PAIRS_PER_BATCH:
        return correlate_textures(textures, index_pairs)
    textures_ref = executor.put_object(textures)

    def correlate_batch(indexed_batch: tuple[int, np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        batch_index, batch_pairs = indexed_batch
        yield batch_index, correlate_textures(executor.get_object(textures_ref), batch_pairs)

    batch_count = len(index_pairs) // _MAX_PAIRS_PER_BATCH + 1
    batches = executor.create_dataset(enumerate(np.array_split(index_pairs, batch_count)))
    progress = Progress("Looking for images of one part", "pairs", len(index_pairs))
    correlations_by_batch = {}
    for batch_index, correlations in executor.iterate_results(executor.map_on_tasks(batches, correlate_batch)):
        correlations_by_batch[batch_index] = correlations
        progress.advance(len(correlations))
    return np.concatenate([correlations_by_batch[batch_index] for batch_index in range(batch_count)])


def _log_split_sizes(samples: list[Sample]) -> None:
    for split in SPLITS:
        split_samples = [sample for sample in samples if sample.split == split and not sample.synthetic]
        if not split_samples:
            log.info(f"{split}: no images")
            continue
        part_count = len({sample.group for sample in split_samples})
        class_counts = ", ".join(
            f"{label} {sum(label in sample.labels for sample in split_samples)}"
            for label in get_class_names(split_samples)
        )
        log.info(f"{split}: {part_count:,} parts, {len(split_samples):,} images ({class_counts})")
