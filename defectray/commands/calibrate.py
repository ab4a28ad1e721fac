"""`calibrate`: copy a model with new thresholds, new drift baselines and a product check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from defectray.commands.evaluate import print_metrics
from defectray.commands.json_output import record_result
from defectray.commands.options import DataArgument, DataOptions, ModelArgument, add_data_options
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.evaluation.calibration import Calibration
    from defectray.evaluation.schema import EvaluationMetrics
    from defectray.storage import Location


@dataclass(frozen=True)
class ModelSummary:
    """The result of `calibrate` and of `train`."""

    out: str
    model_id: str
    calibration: Calibration
    test_metrics: EvaluationMetrics | None  # None without a test split


def calibrate(
    model: Location,
    data: Location,
    out: Location,
    *,
    false_reject_rate: float | None = None,
    review_rate: float | None = None,
    threshold: float | None = None,
    **data_options: Unpack[DataOptions],
) -> ModelSummary:
    """Save `model` in `out`, with thresholds from the parts in `data` that it was neither trained nor tested on."""
    from defectray import storage
    from defectray.data.parsed_dataset import ReadOptions
    from defectray.distributed.jobs.recalibration import run_recalibration

    configure_logging()
    output_directory = storage.resolve_output(out)
    package = run_recalibration(
        model, data, ReadOptions(**data_options), output_directory, false_reject_rate, review_rate, threshold
    )
    return ModelSummary(output_directory, package.artifact.id, package.calibration, package.test_metrics)


@add_data_options
def run_command(
    model: ModelArgument,
    data: DataArgument,
    out: Annotated[str, typer.Option(metavar="MODEL2", description="A new output directory for the calibrated model.")],
    false_reject_rate: Annotated[
        float | None,
        typer.Option(
            metavar="R", description="The fraction of good images that may be rejected. By default, the model's."
        ),
    ] = None,
    review_rate: Annotated[
        float | None,
        typer.Option(
            metavar="R",
            description="The fraction of good images that may be rejected or sent to review. By default, the model's.",
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="T", description="Reject above this score, instead of --false-reject-rate.")
    ] = None,
    **data_options: Unpack[DataOptions],
) -> None:
    """Calibrate new thresholds, and add or extend the product check. Scores and the model id do not change."""
    summary = calibrate(
        model,
        data,
        out,
        false_reject_rate=false_reject_rate,
        review_rate=review_rate,
        threshold=threshold,
        **data_options,
    )
    record_result(summary)
    print_model_summary(summary)


def print_model_summary(summary: ModelSummary) -> None:
    calibration = summary.calibration
    print(f"Model {summary.model_id}: {summary.out}")
    if calibration.good_images:
        print(
            f"Threshold {calibration.threshold:.3f}, from {calibration.good_images:,} good images "
            f"of {calibration.good_parts:,} parts."
        )
        if calibration.review_threshold < calibration.threshold:
            print(f"Scores between {calibration.review_threshold:.3f} and the threshold go to review.")
    else:
        print("The data has no good images, so this model names a defect in every image and passes none.")
    if summary.test_metrics:
        print_metrics(summary.test_metrics)
