"""Deterministic shuffling and undersampling, shared by `balance` and `train`."""

from collections import Counter
from collections.abc import Callable

from defectray.core.hashing import compute_fingerprint
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import Sample


def shuffle_samples(samples: list[Sample], metadata: dict[str, ImageMetadata], seed: int) -> list[Sample]:
    """Order `samples` by a hash of `seed` and the image content, so that the order is independent of file paths."""
    return sorted(samples, key=lambda sample: compute_fingerprint(seed, metadata[sample.image].digest))


def limit_total_cost(samples: list[Sample], max_cost: int, compute_cost: Callable[[Sample], int]) -> list[Sample]:
    """Truncate the largest classes until the costs add up to at most `max_cost`, or each class has one sample."""
    kept_samples = samples
    max_per_class = len(samples)
    while sum(map(compute_cost, kept_samples)) > max_cost and max_per_class > 1:
        max_per_class = int(max_per_class * 0.9)
        kept_samples = limit_per_class(samples, max_per_class)
    return kept_samples


def limit_per_class(samples: list[Sample], per_class: int | None = None) -> list[Sample]:
    """Keep the first `per_class` samples of each class. The default is the size of the smallest class."""
    max_count = per_class or min(Counter(sample.label for sample in samples).values())
    class_counts: Counter[str] = Counter()
    selected_samples = []
    for sample in samples:
        class_counts[sample.label] += 1
        if class_counts[sample.label] <= max_count:
            selected_samples.append(sample)
    return selected_samples
