"""Find the metrics in which a candidate model is worse than a reference model, on the same images."""

from typing import Literal

from defectray.evaluation.schema import EvaluationMetrics

type _MetricName = Literal[
    "image_auroc", "recall", "false_reject_rate", "macro_f1", "false_pass_rate", "good_review_rate"
]

# Two training runs on the same data differ by about this much.
_DEFAULT_MARGINS: dict[_MetricName, float] = {
    "image_auroc": 0.01,
    "recall": 0.05,
    "false_reject_rate": 0.02,
    "macro_f1": 0.05,
    "false_pass_rate": 0.05,
    "good_review_rate": 0.05,
}
_LOWER_IS_BETTER = {"false_reject_rate", "false_pass_rate", "good_review_rate"}
_ROUNDING_TOLERANCE = 1e-9


def find_regressions(candidate: EvaluationMetrics, reference: EvaluationMetrics, margin: float | None) -> list[str]:
    """Describe each metric that is worse by more than `margin`, or by more than its default if `margin` is None."""
    regressions = []
    for name, default_margin in _DEFAULT_MARGINS.items():
        candidate_value = candidate.get(name)
        reference_value = reference.get(name)
        if candidate_value is None or reference_value is None:
            continue
        # Otherwise every model with a review threshold would be worse than one without.
        if name == "good_review_rate" and reference.get("review_threshold") == reference["threshold"]:
            continue
        increase = candidate_value - reference_value
        degradation = increase if name in _LOWER_IS_BETTER else -increase
        allowed_degradation = default_margin if margin is None else margin
        if degradation > allowed_degradation + _ROUNDING_TOLERANCE:
            regressions.append(f"{name} is {candidate_value:.3f}, against {reference_value:.3f}")
    return regressions
