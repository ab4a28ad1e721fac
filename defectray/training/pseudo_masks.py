"""Pseudo-masks for defects that have only an image-level label, from the model's own anomaly map."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import cv2
import numpy as np
import torch

from defectray.models.base import DefectModel
from defectray.training.examples import IGNORE_INDEX, Example
from defectray.training.prediction import predict_maps

_MAX_DROP_FROM_PEAK = 2.0  # in log-odds
_IGNORED_MARGIN_CELLS = 2


@torch.no_grad()
def generate_pseudo_masks(
    model: DefectModel, unlocalized_examples: Sequence[Example], pixel_budget: int, rng: np.random.Generator
) -> list[Example]:
    """Return random examples with pseudo-masks, up to about `pixel_budget` pixels, in round-robin over classes."""
    examples_by_class: dict[int, list[Example]] = {}
    for index in rng.permutation(len(unlocalized_examples)).tolist():
        example = unlocalized_examples[index]
        examples_by_class.setdefault(example.class_index, []).append(example)
    pseudo_masked = []
    for one_per_class in zip_longest(*examples_by_class.values()):
        for example in filter(None, one_per_class):
            anomaly_map, class_logits = predict_maps(model, example)
            class_log_probability = torch.from_numpy(class_logits).log_softmax(0)[example.class_index - 1].numpy()
            pseudo_masked.append(_attach_mask(example, anomaly_map + class_log_probability))
            pixel_budget -= example.pixel_count
        if pixel_budget <= 0:
            break
    return pseudo_masked


def _attach_mask(example: Example, class_map: np.ndarray) -> Example:
    """Mask the connected component of the map's peak, and ignore its surroundings and other positive cells."""
    _, components = cv2.connectedComponents((class_map >= class_map.max() - _MAX_DROP_FROM_PEAK).view(np.uint8))
    defect_cells = components == components.flat[class_map.argmax()]
    kernel = np.ones((2 * _IGNORED_MARGIN_CELLS + 1,) * 2, np.uint8)
    ignored_cells = cv2.dilate((defect_cells | (class_map > 0)).view(np.uint8), kernel)

    # Only each cell's central 2x2 pixels: the loss counts every cell that a mask touches, so masks would keep growing.
    mask = np.zeros(example.pixels.shape[:2], bool)
    stride = len(mask) // len(class_map)
    for dy, dx in np.ndindex(2, 2):
        mask[stride // 2 - dy :: stride, stride // 2 - dx :: stride] = defect_cells
    ignored = ignored_cells.repeat(stride, 0).repeat(stride, 1) > 0
    other_masks = {IGNORE_INDEX: np.packbits(ignored, axis=1)} | example.packed_other_masks
    return replace(example, packed_mask=np.packbits(mask, axis=1), packed_other_masks=other_masks)
