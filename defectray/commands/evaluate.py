"""`evaluate`: compute a model's metrics on real labeled images that it has not seen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from defectray.commands.formatting import print_error
from defectray.commands.json_output import record_result
from defectray.commands.options import DataArgument, DataOptions, DeviceOption, ModelArgument, add_data_options
from defectray.commands.score_options import RulesOption, StationOption
from defectray.core.errors import InputError, check_choice
from defectray.core.progress import configure_logging
from defectray.evaluation.schema import EvaluationMetrics, MetricsReport

if TYPE_CHECKING:
    from defectray.storage import Location


def evaluate(
    model: Location,
    data: Location,
    out: Location,
    *,
    against: Location | None = None,
    margin: float | None = None,
    include_seen: bool = False,
    device: str = "auto",
    rules: Location | None = None,
    station: str | None = None,
    **data_options: Unpack[DataOptions],
) -> MetricsReport:
    """Write metrics and a report for the test split of `data`, or for all of `data` if it has no test split.

    With `against`, a reference model, the result's `regressions` lists the metrics in which `model` is worse.
    `rules` is a YAML file of acceptance rules. They decide the images of both models.
    """
    from defectray import storage
    from defectray.commands.inspection import read_rules
    from defectray.data.parsed_dataset import ReadOptions
    from defectray.distributed.jobs.evaluation_report import run_evaluation
    from defectray.distributed.resources import DEVICES

    configure_logging()
    check_choice("--device", device, DEVICES)
    output_directory = storage.resolve_output(out)
    if margin is not None and not against:
        raise InputError("--margin requires --against. Pass the reference model, or omit --margin.")
    if margin is not None and not 0 <= margin <= 1:
        raise InputError(f"--margin cannot be {margin}. Pass a fraction from 0 to 1, such as 0.02.")
    return run_evaluation(
        model,
        data,
        ReadOptions(**data_options),
        output_directory,
        reference_model=against,
        margin=margin,
        include_seen=include_seen,
        device=device,
        rules=read_rules(rules, station),
    )


@add_data_options
def run_command(
    model: ModelArgument,
    data: DataArgument,
    out: Annotated[
        str,
        typer.Option(metavar="DIR", description="The output directory for metrics.json, scores.csv and index.html."),
    ],
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", description="A reference model. Exit 1 if the evaluated model is worse."),
    ] = None,
    margin: Annotated[
        float | None, typer.Option(metavar="R", description="How much worse than the reference any metric may be.")
    ] = None,
    include_seen: Annotated[
        bool,
        typer.Option("--include-seen", description="Include the parts that the model was trained or calibrated on."),
    ] = False,
    device: DeviceOption = "auto",
    rules: RulesOption = None,
    station: StationOption = None,
    **data_options: Unpack[DataOptions],
) -> None:
    """Compute a model's metrics on real labeled images."""
    report = evaluate(
        model,
        data,
        out,
        against=against,
        margin=margin,
        include_seen=include_seen,
        device=device,
        rules=rules,
        station=station,
        **data_options,
    )
    record_result(report)
    print_metrics(report)
    if reference_metrics := report.get("against"):
        print(f"Against {reference_metrics['model_id']}:", end=" ")
        print_metrics(reference_metrics)
    print(f"Wrote metrics.json, scores.csv and index.html to {out}")
    if regressions := report.get("regressions"):
        print_error(f"The model is worse than {against}: {'; '.join(regressions)}.")
        raise typer.Exit(1)


def print_metrics(metrics: EvaluationMetrics) -> None:
    values = {
        "AUROC": metrics["image_auroc"],
        "average precision": metrics["average_precision"],
        "recall": metrics["recall"],
        "false rejects": metrics["false_reject_rate"],
        "accuracy": metrics["accuracy"],
        "macro-F1": metrics["macro_f1"],
    }
    formatted_values = ", ".join(f"{name} {value:.3f}" for name, value in values.items() if value is not None)
    print(f"On {metrics['images']:,} images of {metrics['parts']:,} parts: {formatted_values}")

    if "false_pass_rate" not in metrics:  # stored by an earlier release
        return
    decision_rates = [
        ("defective images pass", metrics.get("false_pass_rate"), metrics["intervals"].get("false_pass_rate")),
        ("good images go to review", metrics.get("good_review_rate"), metrics["intervals"].get("good_review_rate")),
    ]
    statements = [
        f"{rate:.1%} of {description} ({interval[0]:.1%} to {interval[1]:.1%})"
        for description, rate, interval in decision_rates
        if rate is not None and interval
    ]
    if statements:
        print(f"Decisions, with 95% intervals: {'; '.join(statements)}")
