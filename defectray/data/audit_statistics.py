"""The dataset statistics in `audit.json`. The keys of these TypedDicts are stored names."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from defectray.data.groups import build_near_duplicate_sets
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import SPLITS, Sample, get_class_names


class ValueRange(TypedDict):
    min: int
    median: int
    max: int


class ClassStatistics(TypedDict):
    images: int
    as_main_class: int
    parts: int
    marked: int  # images in which a mask or shape localizes the class
    defect_pixels: ValueRange | None
    splits: dict[str, int]  # image count by split


class SizeStatistics(TypedDict):
    width: ValueRange | None
    height: ValueRange | None
    kinds: dict[str, int]  # image count by pixel format


class AuditStatistics(TypedDict):
    images: int
    classes: dict[str, int]  # image count by class
    parts: int
    synthetic_images: int
    per_class: dict[str, ClassStatistics]
    sizes: SizeStatistics
    duplicates: list[list[str]]  # sets of byte-identical images
    lookalikes: list[list[str]]  # sets of near-duplicate images


def compute_audit_statistics(
    samples: list[Sample], metadata: dict[str, ImageMetadata], near_duplicates: list[tuple[str, str]]
) -> AuditStatistics:
    """Synthetic samples count only toward `synthetic_images`."""
    real_samples = [sample for sample in samples if not sample.synthetic]
    class_statistics = {
        label: _compute_class_statistics(label, real_samples, metadata) for label in get_class_names(real_samples)
    }
    images_by_digest: dict[str, list[str]] = defaultdict(list)
    for sample in real_samples:
        images_by_digest[metadata[sample.image].digest].append(sample.image)
    return {
        "images": len(real_samples),
        "classes": {label: statistics["images"] for label, statistics in class_statistics.items()},
        "parts": _count_parts(real_samples),
        "synthetic_images": len(samples) - len(real_samples),
        "per_class": class_statistics,
        "sizes": _compute_size_statistics([metadata[sample.image] for sample in real_samples]),
        "duplicates": [images for images in images_by_digest.values() if len(images) > 1],
        "lookalikes": _list_near_duplicate_images(images_by_digest, near_duplicates),
    }


def _compute_class_statistics(label: str, samples: list[Sample], metadata: dict[str, ImageMetadata]) -> ClassStatistics:
    class_samples = [sample for sample in samples if label in sample.labels]
    pixel_counts = [metadata[sample.image].pixels_by_class.get(label, 0) for sample in class_samples]
    defect_areas = [pixel_count for pixel_count in pixel_counts if pixel_count]
    return {
        "images": len(class_samples),
        "as_main_class": sum(sample.label == label for sample in class_samples),
        "parts": _count_parts(class_samples),
        "marked": len(defect_areas),
        "defect_pixels": _compute_range(defect_areas),
        "splits": {split: sum(sample.split == split for sample in class_samples) for split in SPLITS},
    }


def _compute_size_statistics(metadata: list[ImageMetadata]) -> SizeStatistics:
    format_counts = Counter(_describe_pixel_format(image_metadata) for image_metadata in metadata)
    return {
        "width": _compute_range([image_metadata.width for image_metadata in metadata]),
        "height": _compute_range([image_metadata.height for image_metadata in metadata]),
        "kinds": dict(format_counts.most_common()),
    }


def _describe_pixel_format(metadata: ImageMetadata) -> str:
    bit_depth = 16 if metadata.brightest_16_bit else 8
    color_mode = "colour" if metadata.is_color else "grey"  # stored spellings
    return f"{bit_depth}-bit {color_mode}"


def _list_near_duplicate_images(
    images_by_digest: dict[str, list[str]], near_duplicates: list[tuple[str, str]]
) -> list[list[str]]:
    digest_sets = build_near_duplicate_sets(images_by_digest, near_duplicates).subsets()
    return sorted(
        sorted(image for digest in digests for image in images_by_digest[digest])
        for digests in digest_sets
        if len(digests) > 1
    )


def _count_parts(samples: list[Sample]) -> int:
    return len({sample.group.casefold() for sample in samples})


def _compute_range(values: Sequence[int]) -> ValueRange | None:
    if not values:
        return None
    return {"min": min(values), "median": int(np.median(values)), "max": max(values)}
