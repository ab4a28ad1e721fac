"""`run`: score every station of an inspection file, apply its rules, report and notify."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from defectray.commands.formatting import print_error
from defectray.commands.json_output import record_result
from defectray.commands.run_summary import (
    RunDryRun,
    RunSummary,
    format_routing_errors,
    format_routing_warnings,
    format_station_messages,
    print_run_summary,
)
from defectray.commands.score_errors import format_listing_errors
from defectray.commands.score_options import (
    DryRunOption,
    ScoringKeywords,
    build_scoring_options,
    expand_scoring_keywords,
)
from defectray.commands.score_summary import ScoreSummary, build_dry_run, build_summary, write_summary
from defectray.core.errors import InputError
from defectray.core.progress import configure_logging, log

if TYPE_CHECKING:
    from defectray.commands.inspection import Inspection
    from defectray.distributed.jobs.scoring_run import ScoringRun
    from defectray.distributed.scoring.options import ScoringOptions
    from defectray.monitoring.outcome import StationOutcome
    from defectray.storage import Location


@expand_scoring_keywords
def run(inspection: Location, *, dry_run: bool = False, **keywords: Unpack[ScoringKeywords]) -> RunSummary | RunDryRun:
    """Score the new and changed images of every station in the YAML file `inspection`, in one pass over the archive."""
    from defectray.commands.inspection import find_webhook_variable, read_inspection
    from defectray.monitoring.monitor import send_startup_failure

    configure_logging()
    try:
        options = build_scoring_options(dry_run, **keywords)
        parsed_inspection = read_inspection(inspection)
    except InputError as error:
        if not dry_run and (variable_name := find_webhook_variable(inspection)):
            send_startup_failure(variable_name, error)
        raise
    return _plan_inspection(parsed_inspection, options) if dry_run else _run_inspection(parsed_inspection, options)


@expand_scoring_keywords
def run_command(
    inspection: Annotated[
        str, typer.Argument(metavar="INSPECTION.yaml", description="The archive, the stations and their rules.")
    ],
    dry_run: DryRunOption = False,
    **keywords: Unpack[ScoringKeywords],
) -> None:
    """Score every station, apply its rules, report and notify."""
    summary = run(inspection, dry_run=dry_run, **keywords)
    record_result(summary)
    print_run_summary(summary)
    for error in summary.errors:
        print_error(error)
    if summary.errors:
        raise typer.Exit(1)


def _run_inspection(inspection: Inspection, options: ScoringOptions) -> RunSummary:
    from defectray.monitoring.monitor import monitor_run

    start_time = time.monotonic()
    notify = inspection.document.notify
    with monitor_run(
        inspection.results_directory,
        webhook_url_env=notify.webhook_url_env if notify else None,
        metrics_file=inspection.metrics_file,
    ) as monitor:
        runs, broken_stations = _score_stations(inspection, options)
        elapsed_seconds = time.monotonic() - start_time
        stations = {name: build_summary(run, elapsed_seconds, options) for name, run in runs.items()}
        last_name, last_run = list(runs.items())[-1]
        listing = last_run.listing
        listing_errors = format_listing_errors(listing)
        broken_errors = {name: [error] for name, error in broken_stations.items()}
        warnings = format_routing_warnings(listing)
        errors = format_routing_errors(listing)

        # The report reads the stored summaries, so the last one also carries the messages of no station.
        for name, summary in stations.items():
            if name == last_name:
                common_messages = format_station_messages(broken_errors) + errors + warnings
                summary = replace(summary, warnings=common_messages + summary.warnings)
            write_summary(summary, runs[name].record)
        report, report_errors = _write_report(inspection)
        errors += listing_errors + report_errors

        station_errors = {
            name: [error for error in summary.errors if error not in listing_errors]
            for name, summary in stations.items()
        } | broken_errors
        warnings += format_station_messages({name: summary.warnings for name, summary in stations.items()})
        for warning in warnings:
            log.warning(warning)
        warnings += monitor.publish(_build_outcomes(stations, station_errors), errors=errors, report=report)
    return RunSummary(
        stations=stations,
        out=inspection.results_directory,
        run_id=last_run.record.inspection_id or last_run.record.id,
        report=report,
        seconds=time.monotonic() - start_time,
        broken_stations=broken_stations,
        unmatched=listing.unmatched.count,
        unmatched_examples=listing.unmatched.examples,
        ambiguous=listing.ambiguous.count,
        ambiguous_examples=listing.ambiguous.examples,
        warnings=warnings,
        errors=format_station_messages(station_errors) + errors,
    )


def _plan_inspection(inspection: Inspection, options: ScoringOptions) -> RunDryRun:
    runs, broken_stations = _score_stations(inspection, options)
    listing = next(iter(runs.values())).listing
    warnings = format_routing_warnings(listing)
    for warning in warnings:
        log.warning(warning)
    station_errors = format_station_messages({name: [error] for name, error in broken_stations.items()})
    return RunDryRun(
        stations={name: build_dry_run(run) for name, run in runs.items()},
        broken_stations=broken_stations,
        unmatched=listing.unmatched.count,
        unmatched_examples=listing.unmatched.examples,
        ambiguous=listing.ambiguous.count,
        ambiguous_examples=listing.ambiguous.examples,
        warnings=warnings,
        errors=station_errors + format_routing_errors(listing) + format_listing_errors(listing),
    )


def _score_stations(inspection: Inspection, options: ScoringOptions) -> tuple[dict[str, ScoringRun], dict[str, str]]:
    """Return the outcome of each station that started, and the error of each that did not."""
    from defectray.commands.inspection import check_report_directory, load_stations
    from defectray.distributed.jobs.scoring_run import run_scoring

    check_report_directory(inspection)
    stations, broken_stations = load_stations(inspection)
    runs = run_scoring(stations, inspection.selection, inspection.results_directory, inspection.path_pattern, options)
    return {str(run.record.station): run for run in runs}, broken_stations


def _write_report(inspection: Inspection) -> tuple[str | None, list[str]]:
    """Return the page's location, or else an error, which must not discard the summary of the scoring."""
    if inspection.report_directory is None:
        return None, []
    from defectray.reports.scoring import write_scoring_report

    try:
        return write_scoring_report(inspection.results_directory, inspection.report_directory).out, []
    except InputError as error:
        return None, [f"The report was not written. {error}"]


def _build_outcomes(stations: dict[str, ScoreSummary], station_errors: dict[str, list[str]]) -> list[StationOutcome]:
    from defectray.monitoring.outcome import StationOutcome

    outcomes = [
        StationOutcome(
            name=name,
            run_id=summary.run_id,
            model_id=summary.model_id,
            statuses=summary.statuses,
            decisions=summary.decisions,
            drift=summary.drift,
            errors=station_errors[name],
        )
        for name, summary in stations.items()
    ]
    return outcomes + [
        StationOutcome(name=name, errors=errors) for name, errors in station_errors.items() if name not in stations
    ]
