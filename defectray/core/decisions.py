"""The three decisions for a scored image."""

from typing import Final, Literal

type Decision = Literal["pass", "review", "reject"]

PASS: Final = "pass"
REVIEW: Final = "review"
REJECT: Final = "reject"


def decide(score: float, threshold: float, review_threshold: float) -> Decision:
    """Both thresholds are exclusive. A NaN score never passes."""
    if score > threshold:
        return REJECT
    return PASS if score <= review_threshold else REVIEW
