"""The steps of the evaluation report's threshold slider."""

import math
from bisect import bisect_left
from itertools import pairwise
from typing import TypedDict

import numpy as np

from defectray.core.decisions import REJECT
from defectray.inference.rules import ImageRegions, Rules, apply_rules

_COARSE_STEP_COUNT = 300  # over all scores
_FINE_STEP_COUNT = 150  # on each side of the model's threshold
_MAX_DECIMALS = 17


class ThresholdStep(TypedDict):
    threshold: float
    misses: int  # defective images that are not rejected
    falseRejects: int


class ThresholdSweep(TypedDict):
    """The argument of `setUpThresholdSlider` in threshold_slider.js."""

    steps: list[ThresholdStep]  # by ascending threshold
    modelIndex: int  # the step with the model's threshold
    goodCount: int
    defectCount: int


def compute_threshold_sweep(good_scores: np.ndarray, defect_scores: np.ndarray, threshold: float) -> ThresholdSweep:
    """The counts are exact for each step's threshold. An image without a score has the score infinity."""
    unique_scores = np.unique(np.concatenate([good_scores, defect_scores]))
    scores = [float(score) for score in unique_scores[np.isfinite(unique_scores)]] or [threshold]
    gaps = list(pairwise([scores[0] - 1, *scores, scores[-1] + 1]))
    model_gap_index = int(np.searchsorted(scores, threshold, side="right"))
    indices = set(np.linspace(0, len(gaps) - 1, _COARSE_STEP_COUNT).round().astype(int).tolist())
    indices.update(
        range(max(model_gap_index - _FINE_STEP_COUNT, 0), min(model_gap_index + _FINE_STEP_COUNT, len(gaps)))
    )
    indices.discard(model_gap_index)
    thresholds = sorted([threshold, *(_round_midpoint(*gaps[index]) for index in indices)])
    steps = [
        ThresholdStep(
            threshold=value,
            misses=int(np.count_nonzero(defect_scores <= value)),
            falseRejects=int(np.count_nonzero(good_scores > value)),
        )
        for value in thresholds
    ]
    return {
        "steps": steps,
        "modelIndex": thresholds.index(threshold),
        "goodCount": len(good_scores),
        "defectCount": len(defect_scores),
    }


def compute_rejection_score(rules: Rules, image: ImageRegions, review_threshold: float) -> float:
    """Return the value that replaces the image's score under `rules`: exactly the thresholds below it reject the image.

    It is the score of a region, or infinite if the rules decide the image at every threshold.
    """

    def is_rejected_below(score: float) -> bool:
        threshold = math.nextafter(score, -math.inf)
        return apply_rules(rules, image, threshold, min(review_threshold, threshold)).decision == REJECT

    scores = [math.inf, *(region["score"] for region in image.regions)]  # descending
    index = bisect_left(scores, True, key=is_rejected_below)
    return scores[index] if index < len(scores) else -math.inf


def _round_midpoint(low: float, high: float) -> float:
    """Return the value with the fewest decimals in the middle half of the interval."""
    midpoint = (low + high) / 2
    candidates = (round(midpoint, decimals) for decimals in range(_MAX_DECIMALS))
    return next((value for value in candidates if abs(value - midpoint) < (high - low) / 4), low)
