"""`demo`: run every stage on generated images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.balance import BalanceSummary, balance, print_balance_summary
from defectray.commands.calibrate import ModelSummary, print_model_summary
from defectray.commands.evaluate import evaluate
from defectray.commands.json_output import record_result
from defectray.commands.report import print_report_summary, report
from defectray.commands.results import print_results_summary, results
from defectray.commands.run import run
from defectray.commands.run_summary import RunSummary, print_run_summary
from defectray.commands.score_summary import ScoreSummary
from defectray.commands.train import train
from defectray.core.errors import InputError
from defectray.core.progress import configure_logging, log
from defectray.evaluation.schema import MetricsReport

if TYPE_CHECKING:
    from defectray.reports.scoring import ReportSummary
    from defectray.result_store.current import ResultsSummary
    from defectray.storage import Location

GOOD_PART_COUNT = 120
PARTS_PER_DEFECT = 8
ARCHIVE_IMAGE_COUNT = 300
TRAINING_STEPS = 200
_DEFAULT_DIRECTORY = "defectray-demo"
_MARKER_FILE = "README.txt"
# Compared byte for byte, to recognize the output of an earlier demo.
_MARKER_CONTENT = b"Written by `defectray demo` from generated images. It is safe to delete this folder.\n"


@dataclass(frozen=True)
class DemoSummary:
    balance: BalanceSummary
    train: ModelSummary
    metrics: MetricsReport
    score: ScoreSummary  # of the first station
    results: ResultsSummary
    report: ReportSummary
    run: RunSummary


def demo(out: Location = _DEFAULT_DIRECTORY) -> DemoSummary:
    """Generate a dataset and an archive in `out`, then balance, train, evaluate, score two stations and report."""
    from defectray import storage
    from defectray.commands.demo_inspection import write_inspection
    from defectray.data import demo_data
    from defectray.distributed.session import ray_session

    configure_logging()
    directory = storage.resolve_output(out)
    _prepare_output_directory(directory)

    log.info(f"== Generating sample parts in {directory}")
    table = demo_data.write_labeled_dataset(
        storage.join(directory, "data"), good_parts=GOOD_PART_COUNT, parts_per_defect=PARTS_PER_DEFECT
    )
    inspection = write_inspection(directory, ARCHIVE_IMAGE_COUNT)

    with ray_session():
        log.info("== defectray balance")
        balance_summary = balance(table, storage.join(directory, "balanced"))
        log.info("== defectray train")
        model_summary = train(
            balance_summary.table, storage.join(directory, "model"), recipe="fast", steps=TRAINING_STEPS
        )
        log.info("== defectray evaluate")
        metrics = evaluate(model_summary.out, balance_summary.table, storage.join(directory, "evaluation"))
        log.info(f"== defectray run {inspection}")
        run_summary = run(inspection)
    assert isinstance(run_summary, RunSummary)
    score_summary = next(iter(run_summary.stations.values()))
    results_summary = results(score_summary.out, storage.join(directory, "results.csv"))
    report_summary = report(score_summary.out, storage.join(directory, "report"))
    return DemoSummary(
        balance_summary, model_summary, metrics, score_summary, results_summary, report_summary, run_summary
    )


def run_command(
    out: Annotated[str, typer.Option(metavar="DIR", description="The output directory.")] = _DEFAULT_DIRECTORY,
) -> None:
    """Run every stage on generated images."""
    summary = demo(out)
    record_result(summary)
    print_balance_summary(summary.balance)
    print_model_summary(summary.train)
    print_run_summary(summary.run)
    print_results_summary(summary.results)
    print_report_summary(summary.report)


def _prepare_output_directory(directory: str) -> None:
    """Require `directory` to be empty or an earlier demo's output, and mark it as a demo's output."""
    from defectray import storage
    from defectray.models.pretrained import DEFAULT_BACKBONE, read_pretrained_weights

    marker_location = storage.join(directory, _MARKER_FILE)
    is_earlier_demo = storage.is_file(marker_location) and storage.read(marker_location) == _MARKER_CONTENT
    if not is_earlier_demo and next(storage.list_files(directory), None):
        raise InputError(f"{directory} already holds other files. Pass a new or empty directory as --out.")
    read_pretrained_weights(DEFAULT_BACKBONE, None)  # fail before writing anything if the weights are unavailable
    storage.write(marker_location, _MARKER_CONTENT)
