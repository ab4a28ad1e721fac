"""Crops of real defects and the synthetic defects generated from them, for the evaluation report."""

from collections.abc import Iterator
from typing import TypedDict

import cv2
import numpy as np

from defectray.core.errors import UnreadableError
from defectray.core.labels import GOOD
from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample
from defectray.data.sampling import limit_per_class
from defectray.inference.manifest import Provenance
from defectray.reports.image_encoding import render_crop
from defectray.synthesis.generator import DefectGenerator, SyntheticImage
from defectray.synthesis.sources import describe_loaded_sample, get_source_labels

_PAIRS_PER_CLASS = 4
_MAX_SOURCES_PER_CLASS = 8


class ClassExamples(TypedDict):
    label: str
    pairs: list[tuple[str, str]]  # data URLs of the real crop and the synthetic crop


def build_synthesis_examples(samples: list[Sample], provenance: Provenance) -> Iterator[ClassExamples]:
    """Yield the first synthetic images of each class, as an unbiased sample, if the model used synthesis."""
    if provenance.get("options", {}).get("balance") != "poisson":
        return
    source_images = []
    loaded_images = []
    for sample in _select_sources(samples, set(provenance["splits"]["train"]["groups"])):
        try:
            pixels, mask = load_pixels_and_mask(sample)
        except UnreadableError:  # only the evaluated samples have been validated
            continue
        source_images.append(describe_loaded_sample(sample, pixels, mask))
        loaded_images.append((pixels, mask))
    if not any(image.label == GOOD for image in source_images):
        return

    generator = DefectGenerator(source_images, loaded_images.__getitem__, seed=0)
    for label in get_source_labels(source_images):
        images = generator.generate_images({label: _PAIRS_PER_CLASS})
        yield {"label": label, "pairs": [_render_pair(image) for image in images]}


def _select_sources(samples: list[Sample], train_groups: set[str]) -> list[Sample]:
    """Select good images and annotated single-class images, preferring those in `train_groups`."""
    candidates = [
        sample for sample in samples if sample.is_good or (sample.is_localized and not sample.other_annotations)
    ]
    # Sorting by the reversed path deterministically mixes directories and name prefixes.
    candidates.sort(key=lambda sample: (sample.group not in train_groups, sample.image[::-1]))
    return limit_per_class(candidates, _MAX_SOURCES_PER_CLASS)


def _render_pair(image: SyntheticImage) -> tuple[str, str]:
    defect = image.source_defect
    real_crop = _render_mask_crop(defect.surface.pixels, defect.build_image_mask())
    return real_crop, _render_mask_crop(image.pixels, image.mask)


def _render_mask_crop(pixels: np.ndarray, mask: np.ndarray) -> str:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return render_crop(pixels, x, y, x + width, y + height)
