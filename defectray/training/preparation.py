"""Convert training samples to preprocessed examples."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from defectray.core.labels import GOOD
from defectray.data.groups import map_groups_to_parts
from defectray.data.loading import load_sample
from defectray.data.sample import Sample
from defectray.imaging.masks import resize_mask
from defectray.imaging.preprocess import Preprocessing, convert_channels
from defectray.inference.predictor import resize_reduced_jpeg
from defectray.training.examples import GOOD_CLASS, IGNORE_INDEX, NO_PART, Example, make_example


class TrainingRow(NamedTuple):
    sample: Sample
    row_index: int
    part: int  # as in `Example`
    source_part: int


@dataclass(frozen=True)
class ExampleLoader:
    classes: list[str]
    preprocessing: Preprocessing

    def get_class_index(self, label: str) -> int:
        offset = 0 if GOOD in self.classes else 1
        return self.classes.index(label) + offset

    def __call__(self, row: TrainingRow) -> Example:
        loaded = load_sample(row.sample)
        masks: dict[int, np.ndarray] = {}
        if any(loaded.boxes.values()):  # pixels in a box but outside its thresholded mask are ignored
            masks[IGNORE_INDEX] = np.logical_or.reduce(list(loaded.class_masks.values()))
        for label in loaded.class_masks:
            masks[self.get_class_index(label)] = loaded.get_defect_mask(label)
        if row.sample.is_good and row.sample.false_positive_box:
            left, top, right, bottom = row.sample.false_positive_box
            false_positive_mask = np.zeros(loaded.pixels.shape[:2], bool)
            false_positive_mask[top:bottom, left:right] = True
            if false_positive_mask.any():
                masks[GOOD_CLASS] = false_positive_mask

        reduced = resize_reduced_jpeg(self.preprocessing, loaded.data)  # as in scoring
        pixels = (
            convert_channels(reduced[0], self.preprocessing.channels) if reduced else self.preprocessing(loaded.pixels)
        )
        if region := self.preprocessing.region_of_interest:
            cropped_masks = {index: region.crop_annotation(mask) for index, mask in masks.items()}
            masks = {index: mask for index, mask in cropped_masks.items() if mask.any()}
        masks = {index: resize_mask(mask, pixels.shape) for index, mask in masks.items()}
        class_index = self.get_class_index(row.sample.label)
        example = make_example(pixels, class_index, masks.pop(class_index, None), row.sample.synthetic, masks)
        return replace(
            example,
            row_index=row.row_index,
            part=row.part,
            source_part=row.source_part,
            original_pixel_count=loaded.pixels[..., 0].size,
        )


def index_rows(samples: list[Sample], digests: dict[str, str]) -> list[TrainingRow]:
    """Number the samples and the parts. Parts are ordered so that an index modulo the fold count stratifies them."""
    real_samples = [sample for sample in samples if not sample.synthetic]
    part_by_group = map_groups_to_parts(real_samples, digests)
    labels_by_part: dict[str, set[str]] = {}
    for sample in real_samples:
        labels_by_part.setdefault(part_by_group[sample.group], set()).add(sample.label)

    def get_stratum(part: str) -> tuple[bool, list[str]]:
        return GOOD not in labels_by_part[part], sorted(labels_by_part[part] - {GOOD})

    index_by_part = {part: index for index, part in enumerate(sorted(labels_by_part, key=get_stratum))}

    def get_part_index(group: str) -> int:
        return index_by_part.get(part_by_group.get(group, ""), NO_PART)

    return [
        TrainingRow(
            sample, index, get_part_index(sample.background_group or sample.group), get_part_index(sample.source_group)
        )
        for index, sample in enumerate(samples)
    ]
