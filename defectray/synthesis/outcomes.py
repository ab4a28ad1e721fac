"""Why a blend fails, and the per-class counts that `balance` and `train` report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, TypedDict

from defectray.core.labels import GOOD
from defectray.core.progress import log


class Failure(StrEnum):
    """The values are stored in `balance.json`."""

    NO_SOURCE = "no_source"
    NO_BACKGROUND = "no_background"
    NO_FIT = "no_fit"
    BRIGHTNESS_MISMATCH = "brightness_mismatch"
    LOW_CONTRAST = "low_contrast"
    BLEEDING = "bleeding"
    NO_PAIRED_BLEND = "no_paired_blend"


_DESCRIPTIONS = {
    Failure.NO_SOURCE: "had no localized defect to copy (add masks or boxes)",
    Failure.NO_BACKGROUND: "had no defect-free background of the same bit depth (add good images)",
    Failure.NO_FIT: "did not fit the target part or its outline",
    Failure.BRIGHTNESS_MISMATCH: "found only much darker or brighter material",
    Failure.LOW_CONTRAST: "were too faint after blending",
    Failure.BLEEDING: "smeared an edge",
    Failure.NO_PAIRED_BLEND: "were skipped for lack of a blended defect to pair with",
}


class Outcome(NamedTuple):
    """The result of one request."""

    label: str
    failure: Failure | None


class BlendCounts(TypedDict):
    requested: int
    succeeded: int
    failed: dict[str, int]  # by `Failure` value


def count_outcomes(outcomes: Iterable[Outcome]) -> dict[str, BlendCounts]:
    """Return the counts by label. The result is independent of the order of `outcomes`."""
    counters: dict[str, Counter[Failure | None]] = defaultdict(Counter)
    for label, failure in outcomes:
        counters[label][failure] += 1
    return {
        label: {
            "requested": counter.total(),
            "succeeded": counter[None],
            "failed": {failure.value: counter[failure] for failure in Failure if counter[failure]},
        }
        for label, counter in sorted(counters.items())
    }


def format_blend_counts(label: str, counts: BlendCounts) -> str:
    subject = "Synthetic negatives" if label == GOOD else f"Blends of {label}"
    clauses = [f"{subject}: {counts['succeeded']:,} of {counts['requested']:,} succeeded"]
    clauses += [f"{count:,} {_DESCRIPTIONS[Failure(reason)]}" for reason, count in counts["failed"].items()]
    return "; ".join(clauses) + "."


def log_blend_counts(counts_by_label: Mapping[str, BlendCounts]) -> None:
    """Log one line per class, as a warning if fewer than half of a defect class's blends succeeded."""
    for label, counts in counts_by_label.items():
        if label != GOOD and counts["succeeded"] < counts["requested"] / 2:
            log.warning(format_blend_counts(label, counts))
        else:
            log.info(format_blend_counts(label, counts))
