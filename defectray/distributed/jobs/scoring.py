"""List and score every key range of an archive, and retry the ranges that a worker failure interrupted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from defectray.core.progress import Progress, log
from defectray.distributed import executor
from defectray.distributed.resources import get_capacity
from defectray.distributed.scoring.file_processing import FileBatch
from defectray.distributed.scoring.pending import (
    BatchMetadata,
    ListingCounts,
    ScoringRequest,
    find_pending,
    list_unless_pending,
)
from defectray.distributed.scoring.result_writer import write_results
from defectray.distributed.scoring.stages import add_scoring_stages
from defectray.inference.artifact import ModelArtifact
from defectray.result_store import compaction, layout
from defectray.result_store.archive.key_ranges import KeyRange, plan_key_ranges
from defectray.storage.entry import FileEntry

_RESULT_BYTES_PER_KEY_RANGE = 6 << 20  # about 150,000 rows
_MAX_DRIVER_LISTING_BYTES = 2 << 20  # about 50,000 rows; a run that has pending files repeats that listing
_CPUS_PER_KEY_RANGE = 32  # sizes the first run, which has no stored rows
_MIN_LISTING_TASKS = 2
_MAX_LISTING_TASKS = 32
_MAX_STALLED_ATTEMPTS = 4


def score_archive(request: ScoringRequest, artifacts: Sequence[ModelArtifact], device: str) -> ListingCounts:
    """Write a row for every pending file (or, in a dry run, only count them), and return the listing totals.

    `artifacts` has the model of each of `request.runs`.
    """
    from ray.exceptions import RayError

    data_files = _prepare_data_files(request)
    remaining_ranges = _plan_indexed_key_ranges(request, data_files)
    totals = ListingCounts()
    progress = Progress("Listing" if request.dry_run else "Scoring", "images")
    stalled_attempt_count = 0
    while True:
        range_count_before = len(remaining_ranges)
        file_count_before = progress.completed_count
        try:
            dataset = _create_listing_dataset(request, remaining_ranges, data_files)
            completed_batches = _process_batches(dataset, request, artifacts, device)
            for range_index, listing_counts in _iterate_completed_listings(completed_batches, progress):
                if range_index in remaining_ranges:  # a re-executed listing can complete a range twice
                    del remaining_ranges[range_index]
                    totals.add_listing(listing_counts)
        except RayError as error:
            if not executor.is_worker_failure(error):
                raise
        if not remaining_ranges:
            return totals

        is_stalled = len(remaining_ranges) == range_count_before and progress.completed_count == file_count_before
        stalled_attempt_count = stalled_attempt_count + 1 if is_stalled else 0
        if stalled_attempt_count == _MAX_STALLED_ATTEMPTS:
            raise RuntimeError(
                f"Workers crashed in {_MAX_STALLED_ATTEMPTS} consecutive attempts to list the archive. "
                "Check the nodes and their memory."
            )
        log.info(f"A worker was lost. Listing {len(remaining_ranges):,} key ranges of the archive again.")
        data_files = _prepare_data_files(request)


def finish_unless_pending(request: ScoringRequest) -> ListingCounts | None:
    """Complete a run in this process if its results are small and it has nothing to score. Otherwise return None."""
    result_bytes = sum(data_file.size for data_file in layout.list_data_files(request.results_directory))
    if not 0 < result_bytes <= _MAX_DRIVER_LISTING_BYTES:
        return None
    key_range, *other_ranges = plan_key_ranges(request.selection, 1)
    if other_ranges:  # the first would record its deletions before a later one finds a pending file
        return None
    if not request.dry_run:
        for run in request.runs:
            layout.record_run(request.results_directory, run)
    return list_unless_pending(request, _prepare_data_files(request), key_range)


def compact_results(results_directory: str) -> None:
    """Merge small data files. Call it on a worker: after a first run, their count is proportional to the archive."""
    merge_groups = compaction.plan_merges(layout.list_data_files(results_directory))
    if len(merge_groups) == 1:
        compaction.merge_data_files(results_directory, merge_groups[0])
    else:
        executor.run_tasks(partial(compaction.merge_data_files, results_directory), merge_groups)
    compaction.remove_abandoned_files(results_directory)


def _prepare_data_files(request: ScoringRequest) -> list[FileEntry]:
    """Compact and list the data files. An interrupted run leaves many small ones, and every listing opens each."""
    if not request.dry_run and compaction.plan_merges(layout.list_data_files(request.results_directory)):
        executor.run_task(compact_results, request.results_directory)
    return layout.list_data_files(request.results_directory)


def _plan_indexed_key_ranges(request: ScoringRequest, data_files: list[FileEntry]) -> dict[int, KeyRange]:
    result_bytes = sum(data_file.size for data_file in data_files)
    range_count = 1 + max(result_bytes // _RESULT_BYTES_PER_KEY_RANGE, get_capacity("CPU").total // _CPUS_PER_KEY_RANGE)
    # Descending order: if the keys contain dates, new images are scored while the older ranges are being listed.
    return dict(enumerate(reversed(plan_key_ranges(request.selection, range_count))))


def _create_listing_dataset(
    request: ScoringRequest, key_ranges: dict[int, KeyRange], data_files: list[FileEntry]
) -> executor.Dataset[FileBatch[BatchMetadata]]:
    cpu_count = max(get_capacity("CPU").total, 1)
    task_count = min(max(cpu_count, _MIN_LISTING_TASKS), _MAX_LISTING_TASKS, len(key_ranges))
    return executor.map_on_tasks(
        executor.create_dataset(key_ranges.items()),
        partial(find_pending, request, data_files, cpu_count),
        cpus_per_task=0,  # the scoring actors reserve every CPU
        max_concurrency=task_count,
    )


def _process_batches(
    dataset: executor.Dataset[FileBatch[BatchMetadata]],
    request: ScoringRequest,
    artifacts: Sequence[ModelArtifact],
    device: str,
) -> Iterator[tuple[int, BatchMetadata]]:
    """Yield the file count and metadata of each batch, once it is scored and written, or counted in a dry run."""
    if request.dry_run:
        for _, metadata in executor.iterate_results(dataset):
            assert metadata.listing_counts is not None  # a dry run emits only the last batch of each listing
            yield metadata.listing_counts.pending, metadata
        return
    write_batch = partial(write_results, request.results_directory, request.runs)
    # Stations that share a model share one copy of it in each actor.
    distinct_artifacts = {id(artifact): artifact for artifact in artifacts}
    artifact_indices = [list(distinct_artifacts).index(id(artifact)) for artifact in artifacts]
    scored_dataset = add_scoring_stages(
        dataset,
        list(distinct_artifacts.values()),
        device,
        write_batch,
        get_artifact_index=lambda metadata: artifact_indices[metadata.run_index],
    )
    # Recorded after the resource checks, so that a run that cannot start does not change the current results.
    for run in request.runs:
        layout.record_run(request.results_directory, run)
    yield from executor.iterate_results(scored_dataset)


def _iterate_completed_listings(
    completed_batches: Iterator[tuple[int, BatchMetadata]], progress: Progress
) -> Iterator[tuple[int, ListingCounts]]:
    """Yield a listing's key range index and counts once all its batches, which arrive in any order, are complete."""
    file_count_by_listing: Counter[str] = Counter()
    counts_by_listing: dict[str, ListingCounts] = {}
    for file_count, metadata in completed_batches:
        progress.advance(file_count)
        file_count_by_listing[metadata.listing_id] += file_count
        if metadata.listing_counts is not None:
            counts_by_listing[metadata.listing_id] = metadata.listing_counts
        listing_counts = counts_by_listing.get(metadata.listing_id)
        if listing_counts is not None and file_count_by_listing[metadata.listing_id] == listing_counts.pending:
            yield metadata.key_range_index, listing_counts
