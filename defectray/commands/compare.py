"""`compare`: list the images or parts whose decision differs between two models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.formatting import format_counts
from defectray.commands.json_output import record_result
from defectray.commands.options import (
    PathPatternOption,
    PerPartOption,
    ResultsArgument,
    TimeFormatOption,
    TimeZoneOption,
)
from defectray.commands.score_options import RulesOption, StationOption
from defectray.core.decisions import REVIEW, Decision
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.result_store.comparison import CompareSummary
    from defectray.storage import Location


def compare(
    store: Location,
    old_model: Location,
    new_model: Location,
    out: Location | None = None,
    *,
    per_part: bool = False,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
    rules: Location | None = None,
    station: str | None = None,
) -> CompareSummary:
    """Count the changed decisions, and list them in a .csv or .parquet file. Each model is an id or a directory.

    `rules` is a YAML file whose rules replace the stored ones of `new_model`.
    """
    from defectray.commands.inspection import read_rules
    from defectray.result_store.comparison import compare_models

    configure_logging()
    return compare_models(
        store,
        old_model,
        new_model,
        out,
        per_part=per_part,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
        rules=read_rules(rules, station),
        station=station,
    )


def run_command(
    store: ResultsArgument,
    old_model: Annotated[str, typer.Argument(metavar="OLD_MODEL", description="A model id or directory.")],
    new_model: Annotated[str, typer.Argument(metavar="NEW_MODEL", description="A model id or directory.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", description="A .csv or .parquet output file that lists every change.")
    ] = None,
    per_part: PerPartOption = False,
    path_pattern: PathPatternOption = None,
    time_format: TimeFormatOption = None,
    time_zone: TimeZoneOption = None,
    rules: RulesOption = None,
    station: StationOption = None,
) -> None:
    """List the images or parts whose decision differs between two models."""
    summary = compare(
        store,
        old_model,
        new_model,
        out,
        per_part=per_part,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
        rules=rules,
        station=station,
    )
    record_result(summary)
    print_compare_summary(summary)


def print_compare_summary(summary: CompareSummary) -> None:
    unit = "Parts" if summary.per_part else "Images"
    counts = summary.changes | {"unchanged": summary.unchanged, "not_compared": summary.not_compared}
    print(f"{unit}, from {summary.old_model_id} to {summary.new_model_id}: {format_counts(counts).replace('_', ' ')}")
    for row in summary.first_rows:
        name = row["part"] if summary.per_part else row["path"]
        printable_name = name if name.isprintable() else ascii(name)
        old_prediction = _format_prediction(row["old_decision"], row["old_label"], row["old_score"])
        new_prediction = _format_prediction(row["new_decision"], row["new_label"], row["new_score"])
        print(f"  {row['change']}: {printable_name}, {old_prediction} to {new_prediction}")

    change_count = sum(summary.changes.values())
    omitted_count = change_count - len(summary.first_rows)
    if summary.out:
        print(f"Wrote {change_count:,} rows to {summary.out}")
    elif omitted_count > 0:
        print(f"  and {omitted_count:,} more. --out FILE lists them all.")


def _format_prediction(decision: Decision | None, label: str | None, score: float | None) -> str:
    if decision is None:
        return "no score"
    return f"{REVIEW if decision == REVIEW else label} ({score:.2f})"
