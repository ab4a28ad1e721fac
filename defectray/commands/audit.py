"""`audit`: report a dataset's format, statistics, validation issues and split."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from defectray.commands.formatting import format_counts
from defectray.commands.json_output import record_result
from defectray.commands.options import DataArgument, DataOptions, SeedOption, add_data_options
from defectray.core.errors import InputError, check_minimum
from defectray.core.labels import GOOD
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.data.audit_statistics import ValueRange
    from defectray.distributed.jobs.audit import AuditReport
    from defectray.storage import Location

_MAX_PRINTED_ISSUES_PER_KIND = 10
_CLASS_TABLE_HEADER = ("class", "images", "parts", "marked", "defect pixels", "train", "val", "test")


def audit(
    data: Location, out: Location | None = None, *, seed: int = 0, **data_options: Unpack[DataOptions]
) -> AuditReport:
    """Validate `data` and return the report. With `out`, also write it there, with a table of the usable images."""
    from defectray import storage
    from defectray.data.parsed_dataset import ReadOptions
    from defectray.distributed.jobs.audit import run_audit

    configure_logging()
    check_minimum("--seed", seed, 0)
    output_directory = None if out is None else storage.resolve_output(out)
    return run_audit(data, ReadOptions(**data_options), output_directory, seed)


@add_data_options
def run_command(
    data: DataArgument,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", description="The output directory for audit.json and an editable labels.csv."),
    ] = None,
    seed: SeedOption = 0,
    **data_options: Unpack[DataOptions],
) -> None:
    """Validate a dataset, and report its statistics and its split."""
    report = audit(data, out, seed=seed, **data_options)
    record_result(report)
    print_audit_report(report)
    errors = [issue for issue in report["problems"] if issue["is_error"]]
    if errors:
        raise InputError(f"The audit found errors: {len(errors):,}. The first: {errors[0]['message']}")


def print_audit_report(report: AuditReport) -> None:
    print(f"Read {report['images']:,} images of {report['parts']:,} parts, as {report['format']}.")
    _print_class_table(report)
    for split in ("val", "test"):
        if not any(statistics["splits"][split] for statistics in report["per_class"].values()):
            print(f"The split has no {split} rows.")
    _print_accounting(report)

    sizes = report["sizes"]
    pixel_formats = format_counts(sizes["kinds"]).capitalize()
    print(f"Width {_format_range(sizes['width'])}, height {_format_range(sizes['height'])}. {pixel_formats}.")
    duplicates = _format_image_sets(report["duplicates"])
    near_duplicates = _format_image_sets(report["lookalikes"])
    print(f"Duplicates: {duplicates}. Near-duplicates: {near_duplicates}.")
    print(f"Synthetic images: {report['synthetic_images']:,}.")

    _print_issues(report)
    if report["table"]:
        print(f"Wrote audit.json, which lists them all, and {report['table']}")


def _print_class_table(report: AuditReport) -> None:
    rows: list[tuple[str, ...]] = [_CLASS_TABLE_HEADER]
    for label, statistics in report["per_class"].items():
        rows.append(
            (
                label,
                f"{statistics['images']:,}",
                f"{statistics['parts']:,}",
                f"{statistics['marked']:,}",
                _format_range(statistics["defect_pixels"]),
                *(f"{image_count:,}" for image_count in statistics["splits"].values()),
            )
        )
    label_width, *cell_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *cells in rows:
        aligned_cells = [cell.rjust(width) for cell, width in zip(cells, cell_widths, strict=True)]
        print(label.ljust(label_width), *aligned_cells, sep="  ")


def _print_accounting(report: AuditReport) -> None:
    from defectray.data.accounting import format_assumption

    good_count = report["classes"].get(GOOD, 0)
    good_labels = ", ".join(report["good_labels"]) or "images without a marked defect"
    print(f"Taken as good: {good_labels} ({good_count:,} images)." if good_count else "Taken as good: no class.")
    for assumption in report["assumptions"]:
        print(f"Assumed: {format_assumption(assumption)}")
    unused_files = report["unused_files"]
    print(f"Files: {report['used_files']:,} used, {len(unused_files):,} unused.")
    example_by_reason = {record["reason"]: record["path"] for record in reversed(unused_files)}
    for reason, file_count in Counter(record["reason"] for record in unused_files).most_common():
        print(f"Unused because {reason} (files: {file_count:,}; example: {example_by_reason[reason]})")


def _print_issues(report: AuditReport) -> None:
    counts_by_kind: Counter[str] = Counter()
    for issue in report["problems"]:
        counts_by_kind[issue["kind"]] += 1
        if counts_by_kind[issue["kind"]] <= _MAX_PRINTED_ISSUES_PER_KIND:
            severity = "Error" if issue["is_error"] else "Warning"
            print(f"{severity}: {issue['message']}")
    print(f"Problems: {format_counts(counts_by_kind).replace('_', ' ') or 'none'}.")


def _format_range(value_range: ValueRange | None) -> str:
    if value_range is None:
        return "-"
    if value_range["min"] == value_range["max"]:
        return f"{value_range['min']:,}"
    return f"{value_range['min']:,} to {value_range['max']:,}, median {value_range['median']:,}"


def _format_image_sets(image_sets: list[list[str]]) -> str:
    return f"{sum(map(len, image_sets)):,} images in {len(image_sets):,} sets"
