"""`balance`: equalize the class sizes of the training split, and write the result as a new dataset."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from defectray.commands.json_output import record_result
from defectray.commands.options import DataArgument, DataOptions, SeedOption, add_data_options
from defectray.core.errors import check_choice, check_minimum
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.data.sample import Sample
    from defectray.storage import Location
    from defectray.synthesis.outcomes import BlendCounts

BALANCE_METHODS = ("poisson", "oversample", "undersample")


@dataclass(frozen=True)
class BalanceSummary:
    table: str
    real: dict[str, int]  # real training images per class
    synthetic: dict[str, int]  # synthetic training images per class
    held_out: int  # validation and test images
    contact_sheet: str | None
    # By class, for the method `poisson`. Each failed blend is replaced by a copy of a real image.
    blends: dict[str, BlendCounts] = field(default_factory=dict)


def balance(
    data: Location,
    out: Location,
    *,
    method: str = "poisson",
    per_class: int | None = None,
    seed: int = 0,
    **data_options: Unpack[DataOptions],
) -> BalanceSummary:
    """Split `data` by part and equalize its training classes. The validation and test splits are not changed."""
    from defectray import storage
    from defectray.data.dataset import read_dataset
    from defectray.data.parsed_dataset import ReadOptions
    from defectray.data.validation import require_usable
    from defectray.distributed.jobs.balance import run_balance

    configure_logging()
    check_choice("--method", method, BALANCE_METHODS)
    check_minimum("--per-class", per_class, 1)
    check_minimum("--seed", seed, 0)
    output_directory = storage.resolve_output(out)
    dataset = read_dataset(data, ReadOptions(**data_options))
    dataset.samples = [sample for sample in dataset.samples if not sample.synthetic]
    require_usable(dataset)
    run_balance(dataset, output_directory, method, per_class, seed)
    return _read_summary(output_directory)


@add_data_options
def run_command(
    data: DataArgument,
    out: Annotated[
        str, typer.Option(metavar="DIR", description="A new output directory for labels.csv, images and masks.")
    ],
    method: Annotated[
        str, typer.Option(metavar="|".join(BALANCE_METHODS), description="The class balancing method.")
    ] = "poisson",
    per_class: Annotated[
        int | None, typer.Option(metavar="N", description="The number of training images per class.")
    ] = None,
    seed: SeedOption = 0,
    **data_options: Unpack[DataOptions],
) -> None:
    """Balance the training classes with synthetic defects."""
    summary = balance(data, out, method=method, per_class=per_class, seed=seed, **data_options)
    record_result(summary)
    print_balance_summary(summary)


def print_balance_summary(summary: BalanceSummary) -> None:
    from defectray.synthesis.outcomes import format_blend_counts

    class_counts = ", ".join(
        f"{label} {real_count:,} + {summary.synthetic[label]:,}" for label, real_count in summary.real.items()
    )
    print(f"Training images, real + synthetic: {class_counts}. Held out: {summary.held_out:,}.")
    for label, counts in summary.blends.items():
        print(format_blend_counts(label, counts))
    if any(counts["failed"] for counts in summary.blends.values()):
        print("A copy of a real image replaces each image that was not blended.")
    print(f"Table: {summary.table}")
    if summary.contact_sheet:
        print(f"Contact sheet: {summary.contact_sheet}")


def _read_summary(output_directory: str) -> BalanceSummary:
    from defectray import storage
    from defectray.data.dataset import TABLE_NAME
    from defectray.data.readers.table import read_table
    from defectray.data.sample import get_class_names
    from defectray.distributed.jobs.balance import SHEET_NAME
    from defectray.synthesis.balance_record import read_blend_counts

    table_location = storage.join(output_directory, TABLE_NAME)
    sheet_location = storage.join(output_directory, SHEET_NAME)
    samples = read_table(table_location)
    training_samples = [sample for sample in samples if sample.split == "train"]
    class_names = get_class_names(training_samples)
    return BalanceSummary(
        table=table_location,
        real=_count_by_class([sample for sample in training_samples if not sample.synthetic], class_names),
        synthetic=_count_by_class([sample for sample in training_samples if sample.synthetic], class_names),
        held_out=len(samples) - len(training_samples),
        contact_sheet=sheet_location if storage.is_file(sheet_location) else None,
        blends=read_blend_counts(output_directory),
    )


def _count_by_class(samples: list[Sample], class_names: list[str]) -> dict[str, int]:
    return {label: sum(label in sample.labels for sample in samples) for label in class_names}
