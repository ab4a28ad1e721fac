"""Plan how many images to synthesize per class, including synthetic negatives.

A synthetic negative is a good image with the same blending or inpainting artifacts as a synthetic defect, so that
a model cannot use those artifacts to detect defects.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from defectray.core.labels import GOOD
from defectray.data.sample import Sample, get_class_names

_BALANCE_NEGATIVE_RATIO = 0.25  # relative to the synthetic defects of the class that needs the most
_TRAINING_NEGATIVE_RATIO = 0.2  # relative to all synthetic defects


class SynthesisRequest(NamedTuple):
    """Identifies one synthetic image."""

    label: str
    index_in_class: int


def build_requests(counts: Mapping[str, int]) -> list[SynthesisRequest]:
    """Return `counts[label]` requests for each label, in the order of `counts`."""
    return [SynthesisRequest(label, index) for label, count in counts.items() for index in range(count)]


def pair_requests(counts: Mapping[str, int]) -> list[tuple[SynthesisRequest, ...]]:
    """Return the requests as groups of a defect, a defect and its synthetic negative, or a surplus negative.

    A negative is generated only if the defect before it in its group is, so that blending artifacts are never more
    frequent in `good` than in the defect classes. The negatives are spread evenly over the defects.
    """
    requests = build_requests(counts)
    negatives = [request for request in requests if request.label == GOOD]
    groups: list[tuple[SynthesisRequest, ...]] = [(request,) for request in requests if request.label != GOOD]
    pair_count = min(len(negatives), len(groups))
    for index, negative in enumerate(negatives[:pair_count]):
        groups[index * len(groups) // pair_count] += (negative,)
    return groups + [(negative,) for negative in negatives[pair_count:]]


def plan_balanced_counts(samples: Sequence[Sample], per_class: int | None, add_negatives: bool) -> dict[str, int]:
    """Return the number of images that each class needs to reach `per_class`, by default the largest class size.

    With `add_negatives`, `good` gets a minimum number of synthetic negatives, which may raise that default.
    """
    real_counts = Counter(sample.label for sample in samples)
    target_count = per_class or max(real_counts.values())
    negative_count = 0
    if add_negatives and GOOD in real_counts:
        deficits = [max(target_count - count, 0) for label, count in real_counts.items() if label != GOOD]
        negative_count = math.ceil(_BALANCE_NEGATIVE_RATIO * max(deficits, default=0))
        target_count = per_class or max(target_count, real_counts[GOOD] + negative_count)
    return {
        label: max(target_count - real_counts[label], negative_count if label == GOOD else 0)
        for label in get_class_names(samples)
    }


def plan_training_counts(defect_counts: Mapping[str, int], add_negatives: bool) -> dict[str, int]:
    """Return `defect_counts`, followed by a proportional number of synthetic negatives if `add_negatives`."""
    counts = dict(defect_counts)
    if add_negatives:
        counts[GOOD] = math.ceil(sum(defect_counts.values()) * _TRAINING_NEGATIVE_RATIO)
    return counts
