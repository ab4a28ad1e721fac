"""`results`: write the current row of each image or part to a table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.json_output import record_result
from defectray.commands.options import (
    PathPatternOption,
    PerPartOption,
    ResultsArgument,
    ResultsModelOption,
    TimeFormatOption,
    TimeZoneOption,
)
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.result_store.current import ResultsSummary
    from defectray.storage import Location


def results(
    store: Location,
    out: Location,
    *,
    model: Location | None = None,
    per_part: bool = False,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
) -> ResultsSummary:
    """Write one current row per image, or per part, to a .csv or .parquet file. `model` is an id or a directory."""
    from defectray.result_store.current import write_current_results

    configure_logging()
    return write_current_results(
        store,
        out,
        model=model,
        per_part=per_part,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
    )


def run_command(
    store: ResultsArgument,
    out: Annotated[str, typer.Option(metavar="FILE", description="The .csv or .parquet output file.")],
    model: ResultsModelOption = None,
    per_part: PerPartOption = False,
    path_pattern: PathPatternOption = None,
    time_format: TimeFormatOption = None,
    time_zone: TimeZoneOption = None,
) -> None:
    """Write one current row per image, or per part."""
    summary = results(
        store,
        out,
        model=model,
        per_part=per_part,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
    )
    record_result(summary)
    print_results_summary(summary)


def print_results_summary(summary: ResultsSummary) -> None:
    rows = f"{summary.images:,} rows" if summary.parts is None else f"{summary.parts:,} parts"
    print(
        f"Wrote {rows} to {summary.out}: {summary.defective:,} defective, {summary.review:,} for review, "
        f"{summary.unscored:,} without a score."
    )
    if summary.pending:
        print(
            f"{summary.pending:,} of {summary.images:,} images are pending: their current model has not scored them, "
            "so they have no decision. Run `defectray score` to finish."
        )
