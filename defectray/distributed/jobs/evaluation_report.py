"""The `evaluate` job: score the images that a model has not seen, and write the metrics, scores and HTML report."""

import json

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.progress import log
from defectray.data.dataset import read_dataset
from defectray.data.parsed_dataset import ReadOptions
from defectray.data.sample import Sample, get_class_names
from defectray.data.validation import raise_errors
from defectray.distributed.jobs.dataset_scan import scan_valid_dataset
from defectray.distributed.jobs.evaluation import (
    compute_evaluation_metrics,
    find_seen_samples,
    predict_result,
    score_samples,
)
from defectray.distributed.scoring.file_processing import ScoringResult
from defectray.distributed.session import ray_session
from defectray.evaluation.calibration import Calibration
from defectray.evaluation.regressions import find_regressions
from defectray.evaluation.schema import METRICS_FORMAT_VERSION, EvaluationMetrics, MetricsReport, SeenImageCount
from defectray.inference.artifact import load_package
from defectray.inference.predictor import UNSCORED
from defectray.inference.rules import Rules
from defectray.reports.evaluation import write_evaluation_report
from defectray.reports.rendering import resolve_page_location
from defectray.storage import tables

_METRICS_FILE = "metrics.json"
_SCORES_FILE = "scores.csv"
_SCORES_COLUMNS = ("image", "label", "group", "score", "predicted", "decision")
_SEEN_SPLITS = ("train", "val")


def run_evaluation(
    model: storage.Location,
    data: storage.Location,
    read_options: ReadOptions,
    output_directory: str,
    *,
    reference_model: storage.Location | None,
    margin: float | None,
    include_seen: bool,
    device: str,
    rules: Rules | None = None,
) -> MetricsReport:
    """Evaluate `model`, and `reference_model` if given, on the test split of `data`, or on all of it without one."""
    package = load_package(model)
    if rules:
        rules.check_classes(package.artifact.defect_classes)
    reference = None if reference_model is None else load_package(reference_model)
    dataset = read_dataset(data, read_options)
    if set(get_class_names(dataset.samples)) <= set(package.artifact.classes):
        dataset.requires_good = False  # defects alone are valid test data if the model knows their classes
    raise_errors(dataset.issues)
    real_samples = [sample for sample in dataset.samples if not sample.synthetic]
    if not real_samples:
        raise InputError(f"{data} holds only synthetic images. Evaluation requires real images.")
    dataset.samples = [sample for sample in real_samples if sample.split == "test"] or real_samples
    page_location = resolve_page_location(output_directory)

    with ray_session():
        samples, metadata = scan_valid_dataset(dataset, needs_classes=False)
        seen_samples = find_seen_samples(samples, metadata, package, _SEEN_SPLITS)
        if reference:
            seen_samples |= find_seen_samples(samples, metadata, reference, _SEEN_SPLITS)
        samples = _select_samples(samples, seen_samples, include_seen, data)
        results = score_samples(package.artifact, samples, device)
        reference_results = score_samples(reference.artifact, samples, device) if reference else []
    if any(sample.feedback for sample in samples):
        log.warning("Feedback images were selected by their scores, so their metrics do not represent production.")

    seen_count: SeenImageCount
    if include_seen:
        seen_count = {"seen_images_included": len(seen_samples)}
    else:
        seen_count = {"seen_images_left_out": len(seen_samples)}
    report: MetricsReport = {
        "format_version": METRICS_FORMAT_VERSION,
        "model_id": package.artifact.id,
        **seen_count,
        **_compute_metrics(samples, results, package.calibration, rules),
    }
    if reference:
        reference_metrics = _compute_metrics(samples, reference_results, reference.calibration, rules)
        report["against"] = {"model_id": reference.artifact.id, **reference_metrics}
        report["regressions"] = find_regressions(report, reference_metrics, margin)

    _write_scores(storage.join(output_directory, _SCORES_FILE), samples, results, package.calibration, rules)
    detections = [result.detection for result in results]
    image_shapes = [(result.height or 1, result.width or 1) for result in results]
    write_evaluation_report(
        page_location, package, report, samples, detections, real_samples, model, data, rules, image_shapes
    )
    storage.write(storage.join(output_directory, _METRICS_FILE), json.dumps(report, indent=1).encode())
    return report


def _compute_metrics(
    samples: list[Sample], results: list[ScoringResult], calibration: Calibration, rules: Rules | None
) -> EvaluationMetrics:
    return compute_evaluation_metrics(samples, results, calibration.threshold, calibration.review_threshold, rules)


def _select_samples(
    samples: list[Sample], seen_samples: set[Sample], include_seen: bool, data: storage.Location
) -> list[Sample]:
    selected_samples = [sample for sample in samples if include_seen or sample not in seen_samples]
    if not selected_samples:
        raise InputError(
            f"Every image in {data} has the content or group of a model's training or validation image. "
            "Pass other parts, or pass --include-seen and accept optimistically biased metrics."
        )
    if seen_samples:
        action = "Including" if include_seen else "Leaving out"
        log.warning(
            f"{action} {len(seen_samples):,} images whose content or group a model was trained or calibrated on."
        )
    return selected_samples


def _write_scores(
    location: str, samples: list[Sample], results: list[ScoringResult], calibration: Calibration, rules: Rules | None
) -> None:
    """The column `rule` exists only with `rules`."""
    columns = (*_SCORES_COLUMNS, "rule") if rules else _SCORES_COLUMNS
    rows = []
    for sample, result in zip(samples, results, strict=True):
        prediction, rule = predict_result(result, calibration.threshold, calibration.review_threshold, rules)
        outcome = (prediction.score, prediction.label, prediction.decision) if prediction else (None, UNSCORED, None)
        rows.append((sample.image, sample.label, sample.group, *outcome, rule)[: len(columns)])
    tables.write_csv(location, columns, rows)
