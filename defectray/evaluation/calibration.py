"""Calibrate the decision thresholds on the scores of real images that the model was not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

DEFAULT_REVIEW_RATE = 0.05
RATE_TOLERANCE = 1e-9  # absorbs rounding errors when two rates are compared

# The tail fit uses the highest scores, without the very highest, which may be outliers.
_TAIL_FRACTION = 0.2
_MIN_TAIL_RANK = 10
_MAX_TAIL_POINTS = 40
_MIN_REFIT_IMAGES = 50  # with fewer, a heavy tail is mistaken for outliers too often
# The fit may exclude this many outliers from a threshold: a fraction of the images or whole parts, whichever is more.
_MAX_OUTLIER_FRACTION = 0.01
_MAX_OUTLIER_PARTS = 2

_DEFECT_SCORE_QUANTILE = 0.25  # of the defects above the good scores; limits the extrapolation
_EXPECTED_FALSE_OUTLIERS = 0.1  # per calibration, if the tail is exponential


@dataclass(frozen=True)
class Calibration:
    threshold: float  # an image is rejected when its score is above this
    false_reject_rate: float  # as requested
    supported_rate: float  # the false-reject rate that `good_parts` parts can support
    good_images: int
    good_parts: int
    review_threshold: float = math.inf  # an image passes when its score is at most this; clamped to `threshold`
    review_rate: float | None = None  # as requested: the fraction of good images that do not pass, rejects included

    def __post_init__(self) -> None:
        object.__setattr__(self, "review_threshold", min(self.review_threshold, self.threshold))


@dataclass(frozen=True)
class _ExponentialTail:
    intercept: float
    slope: float

    def predict_score(self, rate: float) -> float:
        return self.intercept + self.slope * math.log(rate)


class _GoodScoreDistribution:
    """Estimates the score that a given fraction of the images of new good parts exceeds.

    An order statistic is unbiased, but a few outliers determine it, and it cannot exceed the highest score.
    A robust exponential fit to the tail has neither limit, but is biased if the tail has another shape.
    So the fit gives the estimate, and order statistics bound it.
    """

    def __init__(self, scores: np.ndarray, part_ids: Sequence[str]) -> None:
        order = np.argsort(-scores, kind="stable")
        self.scores = scores[order].astype(float)  # descending, so that an index is a rank
        part_indices = np.unique(part_ids, return_inverse=True)[1][order]
        part_top_ranks = np.sort(np.unique(part_indices, return_index=True)[1])
        self.part_count = len(part_top_ranks)
        self._rates = _estimate_false_reject_rates(part_indices, self.part_count)
        self._outlier_parts_end = int(part_top_ranks[min(_MAX_OUTLIER_PARTS, self.part_count - 1)])

        # Outliers shift the rates of all other ranks, so the tail is fitted again without them.
        self._tail = _fit_tail(self.scores, self._rates)
        self.max_inlier_score = self._tail.predict_score(_EXPECTED_FALSE_OUTLIERS / len(scores))
        outlier_count = int(np.count_nonzero(self.scores[: len(scores) // 10] > self.max_inlier_score))
        if outlier_count and len(scores) >= _MIN_REFIT_IMAGES:
            inlier_rates = _estimate_false_reject_rates(part_indices[outlier_count:], self.part_count)
            self._tail = _fit_tail(self.scores[outlier_count:], inlier_rates)

    def estimate_threshold(self, rate: float) -> float:
        image_count = len(self.scores)
        # With few parts no rank supports `rate`, but many images still justify rejecting half of that rate.
        rank = max(self._find_rank(rate), int(image_count * rate / 2) - 1)
        upper_bound = self.scores[rank] if rank > 0 else math.inf
        outlier_count = math.ceil(image_count * min(rate, _MAX_OUTLIER_FRACTION))
        max_rank = max(int(image_count * rate) + outlier_count, self._outlier_parts_end)
        lower_bound = self.scores[min(max_rank, image_count - 1)]
        return float(min(max(self._tail.predict_score(rate), lower_bound), upper_bound))

    def compute_supported_rate(self, rate: float) -> float:
        min_rate = 1 / (self.part_count + 1)  # the probability that a new part scores above all of these
        return max(float(self._rates[max(self._find_rank(rate), 0)]), min_rate)

    def _find_rank(self, rate: float) -> int:
        """Return the last rank whose leave-one-part-out rate is within `rate`, or -1."""
        return int(np.searchsorted(self._rates, rate + RATE_TOLERANCE, side="right")) - 1


def calibrate_threshold(
    good_scores: np.ndarray,
    part_ids: Sequence[str],
    defect_scores: np.ndarray,
    false_reject_rate: float,
    review_rate: float = DEFAULT_REVIEW_RATE,
) -> Calibration:
    """Estimate the scores that `false_reject_rate` and `review_rate` of the images of new good parts exceed.

    `part_ids` has one element per good score, because the views of a part are correlated.
    """
    distribution = _GoodScoreDistribution(good_scores, part_ids)
    threshold, review_threshold = (
        _limit_by_defects(distribution.estimate_threshold(rate), good_scores, defect_scores)
        for rate in (false_reject_rate, max(review_rate, false_reject_rate))
    )
    return Calibration(
        threshold=threshold,
        false_reject_rate=false_reject_rate,
        supported_rate=distribution.compute_supported_rate(false_reject_rate),
        good_images=len(good_scores),
        good_parts=distribution.part_count,
        review_threshold=review_threshold,
        review_rate=review_rate,
    )


def estimate_threshold(good_scores: np.ndarray, part_ids: Sequence[str], rate: float) -> float:
    """Estimate the score that the fraction `rate` of the images of new good parts exceeds."""
    return _GoodScoreDistribution(good_scores, part_ids).estimate_threshold(rate)


def find_suspected_mislabels(good_scores: np.ndarray, part_ids: Sequence[str], threshold: float) -> list[int]:
    """Return the indices of the scores above `threshold` that the other good scores cannot explain, highest first."""
    distribution = _GoodScoreDistribution(good_scores, part_ids)
    max_plausible_score = max(distribution.max_inlier_score, threshold)
    order = np.argsort(-good_scores, kind="stable")
    return order[good_scores[order] > max_plausible_score].tolist()


def _fit_tail(descending_scores: np.ndarray, rates: np.ndarray) -> _ExponentialTail:
    """Fit a Theil-Sen line to the highest scores against the logarithms of their `rates`."""
    image_count = len(descending_scores)
    first_rank = _MAX_OUTLIER_FRACTION * image_count
    last_rank = min(max(int(_TAIL_FRACTION * image_count), _MIN_TAIL_RANK), image_count // 2)
    ranks = np.unique(np.linspace(first_rank, last_rank, _MAX_TAIL_POINTS).astype(int))
    scores = descending_scores[ranks]
    log_rates = np.log(rates[ranks])
    log_rate_differences = log_rates[:, None] - log_rates  # (ranks, ranks)
    is_pair = log_rate_differences > 0
    slopes = (scores[:, None] - scores)[is_pair] / log_rate_differences[is_pair]
    # If the tail is a single part, all of its ranks have the same rate.
    slope = float(np.median(slopes) if slopes.size else -descending_scores.std())
    return _ExponentialTail(intercept=float(np.median(scores - slope * log_rates)), slope=slope)


def _estimate_false_reject_rates(part_indices: np.ndarray, part_count: int) -> np.ndarray:
    """Return, for each k, the leave-one-part-out rate of a threshold that rejects the k highest scores.

    `part_indices` is in order of descending score.
    """
    image_count = len(part_indices)
    same_part_counts = np.zeros(part_count, int)
    ranks_among_other_parts = np.empty(image_count, int)
    for rank, part_index in enumerate(part_indices):
        ranks_among_other_parts[rank] = rank - same_part_counts[part_index]
        same_part_counts[part_index] += 1
    rejected_counts = np.bincount(ranks_among_other_parts, minlength=image_count).cumsum()
    return rejected_counts / image_count * part_count / (part_count + 1)


def _limit_by_defects(threshold: float, good_scores: np.ndarray, defect_scores: np.ndarray) -> float:
    """Limit `threshold` to halfway between the highest good score that it accepts and the defects above that score.

    From few good scores, the extrapolation is noisy, and could otherwise accept defects that are well separated.
    """
    accepted_scores = good_scores[good_scores <= threshold]
    if not defect_scores.size or not accepted_scores.size:
        return threshold
    max_accepted_score = float(accepted_scores.max())
    higher_defect_scores = defect_scores[defect_scores > max_accepted_score]
    if not higher_defect_scores.size:
        return max_accepted_score
    defect_score = float(np.quantile(higher_defect_scores, _DEFECT_SCORE_QUANTILE))
    return min(threshold, (max_accepted_score + defect_score) / 2)
