"""The job of `run` and `score`: validate the inputs, score the archive for each station, and collect the metrics."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.progress import log
from defectray.distributed import executor
from defectray.distributed.jobs.scoring import compact_results, finish_unless_pending, score_archive
from defectray.distributed.scoring.options import ScoringOptions
from defectray.distributed.scoring.pending import ListingCounts, ScoringRequest
from defectray.distributed.scoring.stations import Station, plan_runs
from defectray.distributed.session import ray_session, would_start_embedded_ray
from defectray.inference.artifact import ModelPackage
from defectray.result_store import layout, relocation
from defectray.result_store.archive.listing import contains_images
from defectray.result_store.archive.mounts import update_mount_points
from defectray.result_store.archive.selection import Selection
from defectray.result_store.failures import FailureCount, count_standing_failures
from defectray.result_store.path_pattern import PathPattern
from defectray.result_store.run_metrics import RunMetrics, compute_run_metrics
from defectray.result_store.stored_rules import save_mask

type _RunOutcome = tuple[RunMetrics | None, list[FailureCount]]


@dataclass(frozen=True)
class ScoringRun:
    """The outcome of one station."""

    results_directory: str
    record: layout.RunRecord
    package: ModelPackage
    listing: ListingCounts  # common to all stations
    counts: Counter[str]  # this station's entry of `listing.counts`
    metrics: RunMetrics | None  # None for a dry run
    standing_failures: list[FailureCount]  # of earlier runs


def run_scoring(
    stations: Sequence[Station],
    selection: Selection,
    results_directory: str,
    path_pattern: PathPattern | None,
    options: ScoringOptions,
) -> list[ScoringRun]:
    """List `selection` once, and return the outcome of each station that has a model. At least one must have one."""
    _require_images(selection.archive)
    if storage.is_file(results_directory):
        raise InputError(f"The results location must be a directory, but {results_directory} is a file.")

    archive_directory = relocation.resolve_archive(selection.archive, relocation.list_archives(results_directory))
    runs, router = plan_runs(stations, archive_directory, layout.create_run_id(results_directory), path_pattern)
    packages = [station.package for station in stations if station.package]
    request = ScoringRequest(
        results_directory,
        runs,
        selection.resolve_links(archive_directory),
        options.retry_broken,
        options.dry_run,
        options.confirm_deletions,
        router,
        update_mount_points(results_directory, archive_directory, write=not options.dry_run),
    )
    with ExitStack() as stack:
        # Starting Ray takes longer than listing a small local archive. A requested GPU is checked in any case.
        is_local = not storage.is_s3(archive_directory) and options.device in ("auto", "cpu")
        defers_ray = is_local and would_start_embedded_ray()
        if not defers_ray:
            stack.enter_context(ray_session())
        _follow_moves(request, options.moved_from, options.new_archive)
        for station in stations:
            if station.rules and station.rules.ignore_mask and not options.dry_run:
                save_mask(results_directory, station.rules.ignore_mask)
        listing = finish_unless_pending(request) if defers_ray else None
        if listing is None:
            stack.enter_context(ray_session())
            listing = score_archive(request, [package.artifact for package in packages], options.device)
        outcomes: list[_RunOutcome] = [(None, []) for _ in runs]
        if not options.dry_run:
            outcomes = executor.run_task(_finalize_runs, results_directory, runs)
    return [
        ScoringRun(results_directory, run, package, listing, listing.counts[index], *outcomes[index])
        for index, (run, package) in enumerate(zip(runs, packages, strict=True))
    ]


def _follow_moves(request: ScoringRequest, moved_from: str | None, is_new_archive: bool) -> None:
    """Move the stored rows of the archive's files to their current paths. The queries and rewrites run on a worker."""
    results_directory = request.results_directory
    archive = request.runs[0].archive
    if move := relocation.read_unfinished_move(results_directory):
        _apply_move(request, move)
    known_archives = relocation.list_archives(results_directory)
    if moved_from is None and set(known_archives) <= {archive}:
        return
    moves = executor.run_task(
        relocation.find_moves, results_directory, archive, known_archives, moved_from, is_new_archive
    )
    for move in moves:
        _apply_move(request, move)


def _apply_move(request: ScoringRequest, move: relocation.Move) -> None:
    if request.dry_run:
        raise InputError(
            f"The rows of {move.source} must first be moved to {move.destination}, and --dry-run writes nothing. "
            "Run without --dry-run: the move fetches no image."
        )
    log.info(f"Moving the rows of {move.source} to {move.destination}.")
    executor.run_task(relocation.apply_move, request.results_directory, move)


def _require_images(archive_directory: str) -> None:
    """Refuse an archive without images, which is more likely a wrong path or an unmounted disk than a deletion."""
    if not storage.is_file(archive_directory) and contains_images(archive_directory):
        return
    storage.require_directory(archive_directory)
    raise InputError(f"{archive_directory} holds no images. Pass a directory of JPEG, PNG, BMP, TIFF or WebP files.")


def _finalize_runs(results_directory: str, runs: list[layout.RunRecord]) -> list[_RunOutcome]:
    """Runs on a worker, because its memory use grows with the archive."""
    # Before compaction, which keeps only the newest of a file's repeated failures.
    standing_failures = count_standing_failures(results_directory, runs)
    compact_results(results_directory)
    metrics = compute_run_metrics(results_directory, runs)
    return list(zip(metrics, standing_failures, strict=True))
