"""`report`: write the scoring report, an HTML page on the current results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.json_output import record_result
from defectray.commands.options import (
    PathPatternOption,
    ResultsArgument,
    ResultsModelOption,
    TimeFormatOption,
)
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.reports.scoring import ReportSummary
    from defectray.storage import Location


def report(
    store: Location,
    out: Location,
    *,
    model: Location | None = None,
    against: Location | None = None,
    images: int = 20,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
) -> ReportSummary:
    """Write `index.html` in `out`. `model` and `against` are each a model id or directory."""
    from defectray.reports.scoring import write_scoring_report

    configure_logging()
    return write_scoring_report(
        store,
        out,
        model=model,
        against=against,
        images=images,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
    )


def run_command(
    store: ResultsArgument,
    out: Annotated[str, typer.Option(metavar="DIR", description="The output directory for index.html.")],
    model: ResultsModelOption = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", description="Show the decisions changed since this model. By default, the previous one."
        ),
    ] = None,
    images: Annotated[
        int,
        typer.Option(metavar="N", description="The number of thumbnails per class, and on each side of the threshold."),
    ] = 20,
    path_pattern: PathPatternOption = None,
    time_format: TimeFormatOption = None,
    time_zone: Annotated[
        str | None,
        typer.Option(
            metavar="ZONE",
            description="The time zone of the times in paths, and of the report's days. By default, UTC.",
        ),
    ] = None,
) -> None:
    """Write the scoring report, in which labels can also be corrected."""
    summary = report(
        store,
        out,
        model=model,
        against=against,
        images=images,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
    )
    record_result(summary)
    print_report_summary(summary)


def print_report_summary(summary: ReportSummary) -> None:
    print(f"Wrote {summary.out}, with {summary.pictures:,} pictures of {summary.images:,} images.")
