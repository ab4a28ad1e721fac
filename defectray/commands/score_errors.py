"""The conditions that make `score` exit 1 after it has finished."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from defectray.distributed.jobs.scoring_run import ScoringRun
    from defectray.distributed.scoring.pending import ListingCounts
    from defectray.result_store.run_metrics import RunMetrics


def format_listing_errors(listing: ListingCounts) -> list[str]:
    """Return one message, with a count and an example, for each type of error."""
    errors = []
    if listing.unlisted:
        example = min(listing.unlisted.values())
        errors.append(f"{len(listing.unlisted):,} directories could not be listed in full. {example}")
    if listing.empty_directories:
        errors.append(
            f"{len(listing.empty_directories):,} directories that had images now have none, such as "
            f"{min(listing.empty_directories)}. Their rows are kept. Check that they are mounted, "
            "or pass --confirm-deletions if the images were deleted."
        )
    return errors


def format_failure_errors(
    run: ScoringRun, metrics: RunMetrics, max_failures: int, max_failure_rate: float
) -> list[str]:
    """Apply the limits to this run, or else to the standing failures of each earlier run."""
    from defectray.result_store.layout import FAILED

    def exceeds_limits(failure_count: int, processed_count: int) -> bool:
        return failure_count > max_failures and failure_count > max_failure_rate * processed_count

    limits = f"more than {max_failures:,} and more than {100 * max_failure_rate:g}%"
    processed_count = sum(metrics.statuses.values())
    failure_count = processed_count - sum(metrics.decisions.values())
    if run.record.station is not None and set(metrics.statuses) == {FAILED}:  # as when a worker cannot load the model
        return [f"All {processed_count:,} images failed. `defectray results` gives the cause for each."]
    if exceeds_limits(failure_count, processed_count):
        return [
            f"{failure_count:,} of {processed_count:,} images got no score, which is {limits}. "
            "`defectray results` gives the cause for each."
        ]
    return [
        f"{earlier.failure_count:,} of the {earlier.processed_count:,} images of the run {earlier.run_id} still have "
        f"no score, which is {limits}. `defectray results` gives the cause for each. Replace, delete or --exclude "
        "those files, or accept them by running once with --max-failure-rate 1."
        for earlier in run.standing_failures
        if exceeds_limits(earlier.failure_count, earlier.processed_count)
    ]
