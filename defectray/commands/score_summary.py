"""The summary of `score`, and of each station of `run`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from defectray.commands.formatting import format_counts
from defectray.commands.score_errors import format_failure_errors, format_listing_errors
from defectray.core.decisions import REJECT, REVIEW

if TYPE_CHECKING:
    from defectray.distributed.jobs.scoring_run import ScoringRun
    from defectray.distributed.scoring.options import ScoringOptions
    from defectray.evaluation.drift import Drift
    from defectray.result_store.schema import RunRecord

_MAX_REPORTED_LISTING_ERRORS = 100


@dataclass(frozen=True)
class ScoreSummary:
    """The counts cover the images that this run processed. The field names are public, and are the stored keys."""

    out: str
    model_id: str
    statuses: dict[str, int]
    defective: int
    already_scored: int
    other_files: int
    seconds: float
    images_per_second: float
    labels: dict[str, int]
    deleted: int
    restored: int
    score_quantiles: dict[str, float]
    drift: dict[str, Drift]
    unlisted: dict[str, str]  # the listing error of each directory that had one
    warnings: list[str]
    errors: list[str]  # the command exits 1 if there are any
    run_id: str
    threshold: float
    summary_file: str
    decisions: dict[str, int]
    review_threshold: float
    empty_directories: list[str]  # those without any image, whose rows were kept


@dataclass(frozen=True)
class DryRun:
    """What `score` would do."""

    model_id: str
    new: int
    changed: int
    retried: int
    bytes: int  # the total size of the files to fetch
    already_scored: int
    deleted: int
    restored: int
    other_files: int
    errors: list[str]


def build_dry_run(run: ScoringRun) -> DryRun:
    counts = run.counts
    return DryRun(
        model_id=run.record.model_id,
        new=counts["new"],
        changed=counts["changed"],
        retried=counts["retried"],
        bytes=counts["bytes"],
        already_scored=counts["images"] - counts["new"] - counts["changed"] - counts["retried"],
        deleted=counts["deleted"],
        restored=counts["restored"],
        other_files=run.listing.other_file_count,
        errors=format_listing_errors(run.listing),
    )


def build_summary(run: ScoringRun, elapsed_seconds: float, options: ScoringOptions) -> ScoreSummary:
    from defectray.evaluation.drift import compute_run_drift, format_drift_warnings
    from defectray.result_store import layout

    metrics = run.metrics
    assert metrics is not None  # a dry run has none
    processed_count = sum(metrics.statuses.values())
    errors = format_listing_errors(run.listing)
    errors += format_failure_errors(run, metrics, options.max_failures, options.max_failure_rate)
    drift = compute_run_drift(run.package.baselines, metrics.passed_medians, metrics.scored_medians)
    warnings = format_drift_warnings(drift)
    if not run.package.baselines:
        warnings.append("This model has no baselines to check drift against. `defectray calibrate` adds them.")
    if not run.counts["images"]:
        filters = "--prefix, --glob and --exclude" if run.record.station is None else "its glob"
        warnings.append(f"No image matches {filters}.")

    return ScoreSummary(
        out=run.results_directory,
        model_id=run.record.model_id,
        statuses=metrics.statuses,
        defective=metrics.decisions[REJECT],
        already_scored=max(run.counts["images"] - processed_count, 0),
        other_files=run.listing.other_file_count,
        seconds=elapsed_seconds,
        images_per_second=processed_count / elapsed_seconds,
        labels=metrics.labels,
        deleted=metrics.deleted,
        restored=metrics.restored,
        score_quantiles=metrics.score_quantiles,
        drift=drift,
        unlisted=dict(sorted(run.listing.unlisted.items())[:_MAX_REPORTED_LISTING_ERRORS]),
        warnings=warnings,
        errors=errors,
        run_id=run.record.id,
        threshold=run.record.threshold,
        summary_file=layout.get_summary_location(run.results_directory, run.record),
        decisions=metrics.decisions,
        review_threshold=run.package.calibration.review_threshold,
        empty_directories=sorted(run.listing.empty_directories)[:_MAX_REPORTED_LISTING_ERRORS],
    )


def write_summary(summary: ScoreSummary, run: RunRecord) -> None:
    from defectray import storage
    from defectray.result_store.layout import FORMAT_VERSION

    header = {"format_version": FORMAT_VERSION, "started_at": run.started_at.isoformat(), "archive": run.archive}
    storage.write(summary.summary_file, json.dumps(header | asdict(summary), indent=1).encode())


def print_score_summary(summary: ScoreSummary) -> None:
    print(
        f"Scored {summary.statuses.get('ok', 0):,} images in {summary.seconds:.0f} s; {summary.defective:,} defective, "
        f"{summary.decisions[REVIEW]:,} for review. "
        f"Passed over {summary.already_scored:,} done before and {summary.other_files:,} other files."
    )
    failure_counts = {status: count for status, count in summary.statuses.items() if status != "ok"}
    if failure_counts:
        print(f"No score: {format_counts(failure_counts)}")
    if summary.deleted or summary.restored:
        _print_deletions(summary)
    print(f"Summary: {summary.summary_file}")


def print_dry_run(summary: DryRun) -> None:
    print(
        f"Would score {summary.new + summary.changed + summary.retried:,} images ({summary.bytes / 1e6:,.1f} MB): "
        f"{summary.new:,} new, {summary.changed:,} changed, {summary.retried:,} tried again."
    )
    print(f"Would pass over {summary.already_scored:,} done before and {summary.other_files:,} other files.")
    _print_deletions(summary)


def _print_deletions(summary: ScoreSummary | DryRun) -> None:
    print(f"Deleted from the archive: {summary.deleted:,}. Back in it unchanged: {summary.restored:,}.")
