"""The evaluation report, which `evaluate` writes."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from defectray import storage
from defectray.core.decisions import PASS, Decision
from defectray.core.regions import Region
from defectray.data.loading import load_sample
from defectray.data.sample import Sample
from defectray.evaluation.schema import MetricsReport
from defectray.inference.artifact import ModelPackage
from defectray.inference.postprocessing import Detection
from defectray.inference.predictor import Prediction, apply_threshold
from defectray.inference.rules import ImageRegions, Rules, predict_with_rules
from defectray.reports.rendering import LinePlot, build_line_plot, write_page
from defectray.reports.synthesis_examples import build_synthesis_examples
from defectray.reports.threshold_sweep import compute_rejection_score, compute_threshold_sweep
from defectray.reports.thumbnails import ThumbnailModel, ThumbnailRequest, render_thumbnails

# The gallery sections, as displayed.
_FALSE_POSITIVES = "false alarms"
_FALSE_NEGATIVES = "misses"
_MISCLASSIFIED = "misnamed"
# The subsets of `_FALSE_NEGATIVES`.
_PASSED = "misses that pass"
_REVIEWED = "misses in review"

_MAX_DECISION_ERRORS = 2000  # false positives and false negatives together
_MAX_MISCLASSIFIED = 100
_MAX_REFERENCES = 48
_MIN_PLOTTED_FALSE_REJECT_RATE = 0.001
_CURVE_POINT_COUNT = 200


@dataclass(frozen=True)
class _ErrorCase:
    """A sample with an incorrect prediction. `score` and `predicted_label` are None if it could not be scored."""

    sample: Sample
    section: str
    score: float | None
    predicted_label: str | None
    regions: list[Region]
    decision: Decision | None

    # The `gallery` macro reads the following three.
    @property
    def path(self) -> str:
        return self.sample.image

    @property
    def label(self) -> str:
        return self.sample.label

    @property
    def sections(self) -> list[str]:
        if self.section != _FALSE_NEGATIVES:
            return [self.section]
        return [self.section, _PASSED if self.decision == PASS else _REVIEWED]


def write_evaluation_report(
    location: str,
    package: ModelPackage,
    metrics: MetricsReport,
    samples: Sequence[Sample],
    detections: Sequence[Detection | None],
    all_samples: list[Sample],
    model: storage.Location = "MODEL",
    data: storage.Location = "DATA",
    rules: Rules | None = None,
    image_shapes: Sequence[tuple[int, int]] = (),
) -> None:
    """Write the report for `samples`.

    `all_samples` has the real samples of every split, and is the source of the synthesis examples. `model` and
    `data` appear in the `calibrate` command below the threshold slider. `rules` are those that `metrics` has been
    computed with. They require the height and width of each sample in `image_shapes`.
    """
    threshold = package.calibration.threshold
    review_threshold = package.calibration.review_threshold
    predictions: list[Prediction | None] = [None] * len(samples)
    scores = np.full(len(samples), np.inf)  # an image is rejected at the thresholds below its element
    for index, detection in enumerate(detections):
        if detection and rules:
            shape = image_shapes[index]
            predictions[index], _ = predict_with_rules(detection, *shape, threshold, review_threshold, rules)
            image = ImageRegions(detection.regions, detection.omitted_score, *shape)
            scores[index] = compute_rejection_score(rules, image, review_threshold)
        elif detection:
            predictions[index] = apply_threshold(detection, threshold, review_threshold)
            scores[index] = detection.score
    errors = _find_errors(samples, predictions, threshold)
    misclassified = [error for error in errors if error.section == _MISCLASSIFIED]
    decision_errors = [error for error in errors if error.section != _MISCLASSIFIED]
    displayed_errors = sorted(decision_errors[:_MAX_DECISION_ERRORS], key=lambda error: error.section)
    displayed_errors += misclassified[:_MAX_MISCLASSIFIED]

    is_good = np.array([sample.is_good for sample in samples])
    has_low_score = [detection is not None and detection.score <= review_threshold for detection in detections]
    reference_indices = np.flatnonzero(is_good & has_low_score)
    reference_indices = np.random.default_rng(0).permutation(reference_indices)[:_MAX_REFERENCES]
    reference_paths = [samples[index].image for index in reference_indices.tolist()]
    thumbnail_model = ThumbnailModel(package.artifact, threshold)
    requests = [_build_request(error, thumbnail_model, reference_paths) for error in displayed_errors]
    thumbnails = render_thumbnails(requests)
    write_page(
        location,
        "evaluation.html",
        package=package,
        metrics=metrics,
        recall_plot=_build_recall_plot(scores[is_good], scores[~is_good], metrics),
        threshold_sweep=compute_threshold_sweep(scores[is_good], scores[~is_good], threshold),
        has_rules=rules is not None,
        calibrate_command=shlex.join(["defectray", "calibrate", str(model), str(data), "--out", "NEW_MODEL"]),
        loss_plot=_build_loss_plot(package),
        sections=[_FALSE_POSITIVES, _FALSE_NEGATIVES, _PASSED, _REVIEWED, _MISCLASSIFIED],
        cards=list(zip(displayed_errors, thumbnails, strict=True)),
        omitted_count=max(len(decision_errors) - _MAX_DECISION_ERRORS, 0),
        synthesis_examples=list(build_synthesis_examples(all_samples, package.provenance)),
    )


def _find_errors(
    samples: Sequence[Sample], predictions: Sequence[Prediction | None], threshold: float
) -> list[_ErrorCase]:
    """Return the incorrect predictions, sorted by descending distance from the threshold."""
    errors = []
    for sample, prediction in zip(samples, predictions, strict=True):
        section = _FALSE_POSITIVES if sample.is_good else _MISCLASSIFIED
        if prediction is None:
            errors.append(_ErrorCase(sample, section, score=None, predicted_label=None, regions=[], decision=None))
            continue
        if prediction.label in sample.labels:
            continue
        if not sample.is_good and not prediction.is_defect:
            section = _FALSE_NEGATIVES
        regions = prediction.regions or prediction.suspected_regions
        label = prediction.suspected_label or prediction.label
        errors.append(_ErrorCase(sample, section, prediction.score, label, regions, prediction.decision))
    return sorted(errors, key=lambda error: 0 if error.score is None else abs(error.score - threshold), reverse=True)


def _build_request(error: _ErrorCase, model: ThumbnailModel, reference_paths: list[str]) -> ThumbnailRequest:
    load_mask = partial(_load_defect_mask, error.sample)
    return ThumbnailRequest(error.path, error.score, error.regions, model, reference_paths, load_mask)


def _load_defect_mask(sample: Sample) -> np.ndarray | None:
    """Return the union of the sample's class masks, or None if it has none."""
    class_masks = load_sample(sample).class_masks if sample.is_localized else {}
    return np.logical_or.reduce(list(class_masks.values())) if class_masks else None


def _build_loss_plot(package: ModelPackage) -> LinePlot | None:
    history = package.provenance.get("losses")
    if not history:
        return None
    steps, losses = zip(*history, strict=True)
    return build_line_plot(steps, losses)


def _build_recall_plot(good_scores: np.ndarray, defect_scores: np.ndarray, metrics: MetricsReport) -> LinePlot | None:
    """Plot recall against the false reject rate. The x axis is logarithmic, because production rates are low."""
    recall = metrics["recall"]
    false_reject_rate = metrics["false_reject_rate"]
    if metrics["image_auroc"] is None or recall is None or false_reject_rate is None:
        return None

    # thresholds[n] rejects n good images.
    thresholds = np.append(np.sort(good_scores)[::-1], -np.inf)
    min_log_rate = np.log10(_MIN_PLOTTED_FALSE_REJECT_RATE)
    log_rates = np.linspace(min_log_rate, 0, _CURVE_POINT_COUNT)
    recalls = [np.mean(defect_scores > thresholds[int(10**log_rate * len(good_scores))]) for log_rate in log_rates]

    operating_rate = max(false_reject_rate, _MIN_PLOTTED_FALSE_REJECT_RATE)
    operating_point = (1 - np.log10(operating_rate) / min_log_rate, recall)
    return build_line_plot(log_rates.tolist(), recalls, y_range=(0, 1), marker=operating_point)
