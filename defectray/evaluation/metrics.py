"""Image-level classification metrics, with confidence intervals from a bootstrap over parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from defectray.core.labels import GOOD
from defectray.evaluation.schema import ClassificationMetrics, ClassMetrics, ConfidenceInterval, OverallIntervals

_RESAMPLE_COUNT = 400
_TAIL_PROBABILITY = 0.025  # on each side of a 95% interval


@dataclass(frozen=True)
class _MetricValues:
    """All metrics under one weighting of the images. An undefined metric is NaN."""

    image_auroc: float
    average_precision: float
    recall: float
    false_reject_rate: float
    accuracy: float
    macro_f1: float
    false_pass_rate: float
    good_review_rate: float
    # Each of shape (classes,).
    class_precision: np.ndarray
    class_recall: np.ndarray
    class_f1: np.ndarray
    class_reject_rate: np.ndarray
    class_review_rate: np.ndarray
    class_pass_rate: np.ndarray
    class_auroc: np.ndarray


class _WeightedPredictions:
    """Computes metrics from per-image weights, so that a bootstrap resample is only a new weight vector."""

    def __init__(
        self,
        true_labels: Sequence[str],
        predicted_labels: Sequence[str],
        scores: Sequence[float],
        is_reviewed: Sequence[bool],
    ) -> None:
        self.classes = sorted({*true_labels, *predicted_labels}, key=lambda label: (label != GOOD, label))
        self.is_defect_class = np.array(self.classes) != GOOD
        class_indices = {label: index for index, label in enumerate(self.classes)}
        self.true_indices = np.array([class_indices[label] for label in true_labels])
        self._predicted_indices = np.array([class_indices[label] for label in predicted_labels])
        self._review_flags = np.array(is_reviewed, int)
        _, self._score_ranks = np.unique(scores, return_inverse=True)

    def compute_confusion_matrix(self, weights: np.ndarray) -> np.ndarray:
        """Return the summed weights, with shape (true classes, predicted classes)."""
        return self._sum_by_true_class(self._predicted_indices, len(self.classes), weights)

    def compute_values(self, weights: np.ndarray) -> _MetricValues:
        is_defect = self.is_defect_class
        confusion_matrix = self.compute_confusion_matrix(weights)
        support = confusion_matrix.sum(axis=1)
        predicted = confusion_matrix.sum(axis=0)
        correct = confusion_matrix.diagonal()
        rejected = confusion_matrix[:, is_defect].sum(axis=1)
        reviewed = self._sum_by_true_class(self._review_flags, 2, weights)[:, 1]
        passed = support - rejected - reviewed

        histograms = self._sum_by_true_class(self._score_ranks, int(self._score_ranks.max()) + 1, weights)
        good_histogram = histograms[~is_defect].sum(axis=0)  # (ranks,)
        defect_histogram = histograms[is_defect].sum(axis=0)  # (ranks,)

        with np.errstate(invalid="ignore", divide="ignore"):
            # The fraction of good images below each rank. A tie counts as half.
            good_fraction_below = (good_histogram.cumsum() - good_histogram / 2) / good_histogram.sum()
            defects_at_or_above = defect_histogram[::-1].cumsum()
            images_at_or_above = (defect_histogram + good_histogram)[::-1].cumsum()
            precision_by_rank = np.nan_to_num(defects_at_or_above / images_at_or_above)[::-1]
            average_precision = defect_histogram @ precision_by_rank / defect_histogram.sum()
            f1 = np.nan_to_num(2 * correct / (support + predicted))
            return _MetricValues(
                image_auroc=defect_histogram @ good_fraction_below / defect_histogram.sum(),
                average_precision=average_precision if good_histogram.any() else np.nan,
                recall=rejected[is_defect].sum() / support[is_defect].sum(),
                false_reject_rate=rejected[~is_defect].sum() / support[~is_defect].sum(),
                accuracy=correct.sum() / support.sum(),
                macro_f1=f1[support > 0].mean(),
                false_pass_rate=passed[is_defect].sum() / support[is_defect].sum(),
                good_review_rate=reviewed[~is_defect].sum() / support[~is_defect].sum(),
                class_precision=correct / predicted,
                class_recall=correct / support,
                class_f1=np.where(support + predicted, f1, np.nan),
                class_reject_rate=rejected / support,
                class_review_rate=reviewed / support,
                class_pass_rate=passed / support,
                class_auroc=np.where(is_defect, histograms @ good_fraction_below / support, np.nan),
            )

    def _sum_by_true_class(self, columns: np.ndarray, column_count: int, weights: np.ndarray) -> np.ndarray:
        """Return a weighted 2-D histogram with shape (classes, column_count)."""
        flat_indices = self.true_indices * column_count + columns
        return np.bincount(flat_indices, weights, len(self.classes) * column_count).reshape(-1, column_count)


def compute_metrics(
    true_labels: Sequence[str],
    predicted_labels: Sequence[str],
    scores: Sequence[float],
    part_ids: Sequence[str],
    is_reviewed: Sequence[bool] | None = None,
) -> ClassificationMetrics:
    """Compute the metrics and their intervals. Each argument has one element per image.

    `is_reviewed` marks the images with the decision `review`, whose predicted label is `good`. By default, none has it.
    """
    if is_reviewed is None:
        is_reviewed = [False] * len(true_labels)
    predictions = _WeightedPredictions(true_labels, predicted_labels, scores, is_reviewed)
    unit_weights = np.ones(len(true_labels))
    estimate = predictions.compute_values(unit_weights)
    _, part_indices = np.unique(part_ids, return_inverse=True)
    resamples = _bootstrap_parts(predictions, part_indices)
    is_defective = predictions.is_defect_class[predictions.true_indices]
    return {
        "images": len(true_labels),
        "image_auroc": _convert_nan_to_none(estimate.image_auroc),
        "average_precision": _convert_nan_to_none(estimate.average_precision),
        "recall": _convert_nan_to_none(estimate.recall),
        "false_reject_rate": _convert_nan_to_none(estimate.false_reject_rate),
        "accuracy": _convert_nan_to_none(estimate.accuracy),
        "macro_f1": _convert_nan_to_none(estimate.macro_f1),
        "false_pass_rate": _convert_nan_to_none(estimate.false_pass_rate),
        "good_review_rate": _convert_nan_to_none(estimate.good_review_rate),
        "intervals": _compute_overall_intervals(resamples, part_indices, is_defective),
        "per_class": {
            label: _build_class_metrics(index, estimate, resamples, part_indices[predictions.true_indices == index])
            for index, label in enumerate(predictions.classes)
        },
        "confusion_matrix": {
            "labels": predictions.classes,
            "counts": predictions.compute_confusion_matrix(unit_weights).astype(int).tolist(),
        },
    }


def _bootstrap_parts(predictions: _WeightedPredictions, part_indices: np.ndarray) -> list[_MetricValues]:
    """Resample parts rather than images, because the views of one part are correlated."""
    rng = np.random.default_rng(0)
    part_count = part_indices.max() + 1
    resamples = []
    for _ in range(_RESAMPLE_COUNT):
        part_weights = np.bincount(rng.integers(part_count, size=part_count), minlength=part_count)
        resamples.append(predictions.compute_values(part_weights[part_indices]))
    return resamples


def _compute_overall_intervals(
    resamples: list[_MetricValues], part_indices: np.ndarray, is_defective: np.ndarray
) -> OverallIntervals:
    part_count = len(set(part_indices))
    defective_part_count = len(set(part_indices[is_defective]))
    good_part_count = len(set(part_indices[~is_defective]))
    return {
        "image_auroc": _compute_interval([values.image_auroc for values in resamples]),
        "average_precision": _compute_interval([values.average_precision for values in resamples]),
        "recall": _compute_interval([values.recall for values in resamples], defective_part_count),
        "false_reject_rate": _compute_interval([values.false_reject_rate for values in resamples], good_part_count),
        "accuracy": _compute_interval([values.accuracy for values in resamples], part_count),
        "macro_f1": _compute_interval([values.macro_f1 for values in resamples]),
        "false_pass_rate": _compute_interval([values.false_pass_rate for values in resamples], defective_part_count),
        "good_review_rate": _compute_interval([values.good_review_rate for values in resamples], good_part_count),
    }


def _build_class_metrics(
    index: int, estimate: _MetricValues, resamples: list[_MetricValues], part_indices: np.ndarray
) -> ClassMetrics:
    """`part_indices` has one element for each image whose true class is `index`."""
    part_count = len(set(part_indices))
    return {
        "images": len(part_indices),
        "precision": float(np.nan_to_num(estimate.class_precision[index])),
        "recall": float(np.nan_to_num(estimate.class_recall[index])),
        "f1": float(np.nan_to_num(estimate.class_f1[index])),
        "rejected": _convert_nan_to_none(estimate.class_reject_rate[index]),
        "reviewed": _convert_nan_to_none(estimate.class_review_rate[index]),
        "passed": _convert_nan_to_none(estimate.class_pass_rate[index]),
        "auroc": _convert_nan_to_none(estimate.class_auroc[index]),
        "intervals": {
            "precision": _compute_interval([values.class_precision[index] for values in resamples]),
            "recall": _compute_interval([values.class_recall[index] for values in resamples], part_count),
            "f1": _compute_interval([values.class_f1[index] for values in resamples]),
            "rejected": _compute_interval([values.class_reject_rate[index] for values in resamples], part_count),
            "reviewed": _compute_interval([values.class_review_rate[index] for values in resamples], part_count),
            "passed": _compute_interval([values.class_pass_rate[index] for values in resamples], part_count),
            "auroc": _compute_interval([values.class_auroc[index] for values in resamples]),
        },
    }


def _compute_interval(resampled_values: list[float], trial_count: int = 0) -> ConfidenceInterval | None:
    """Return the 95% percentile interval, or None if every value is NaN.

    A proportion of 0 or 1 is the same in every resample, so it gets the exact binomial bound for `trial_count` trials.
    """
    values = np.array(resampled_values)
    values = values[~np.isnan(values)]
    if not values.size:
        return None
    low, high = np.quantile(values, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]).tolist()
    if trial_count and low == 1:
        low = _TAIL_PROBABILITY ** (1 / trial_count)
    if trial_count and high == 0:
        high = 1 - _TAIL_PROBABILITY ** (1 / trial_count)
    return [low, high]


def _convert_nan_to_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
