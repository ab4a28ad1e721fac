"""Hard-negative mining: the locations in good training images that a model scores highest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from defectray.models.base import DefectModel
from defectray.training.examples import Example

_WINDOW_SIZE = 640  # one window of this size is searched in a larger image
_PEAKS_PER_WINDOW = 3
_SUPPRESSION_RADIUS = 4  # map cells


class HardNegative(NamedTuple):
    example: Example
    center: np.ndarray  # (x, y)
    weight: float  # the predicted probability of a defect


@torch.no_grad()
def mine_hard_negatives(
    model: DefectModel, good_examples: Sequence[Example], pixel_budget: int, rng: np.random.Generator
) -> list[HardNegative]:
    """Return the highest local maxima in random good images, stopping after about `pixel_budget` pixels."""
    device = next(model.parameters()).device
    hard_negatives = []
    for index in rng.permutation(len(good_examples)).tolist():
        example = good_examples[index]
        # Clipping makes borders and corners as likely to be searched as the center.
        max_origin = np.maximum(example.size_xy - _WINDOW_SIZE, 0)
        origin = np.clip(rng.integers(example.size_xy) - _WINDOW_SIZE // 2, 0, max_origin)
        x, y = origin
        window = torch.tensor(example.pixels[None, y : y + _WINDOW_SIZE, x : x + _WINDOW_SIZE], device=device)
        anomaly_map = model(window, torch.tensor([example.brightness], device=device))[0].cpu()  # (1, h, w)
        local_maxima = functional.max_pool2d(anomaly_map, 2 * _SUPPRESSION_RADIUS + 1, 1, _SUPPRESSION_RADIUS)
        peak_probabilities = anomaly_map.sigmoid() * (anomaly_map == local_maxima)
        weights, cells = peak_probabilities.flatten().topk(_PEAKS_PER_WINDOW)
        for weight, cell in zip(weights.tolist(), cells.tolist(), strict=True):
            row, column = divmod(cell, anomaly_map.shape[2])
            offset = (np.array([column, row]) + 0.5) * window.shape[1] / anomaly_map.shape[1]
            hard_negatives.append(HardNegative(example, origin + offset, weight))
        pixel_budget -= window.shape[1] * window.shape[2]
        if pixel_budget <= 0:
            break
    return hard_negatives
