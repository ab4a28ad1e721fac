"""Train `unet-softmax`: the U-Net on crops, then softmax regression on the descriptors of its regions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from defectray.imaging.morphology import Box, compute_bounding_box, split_components
from defectray.models.layers.descriptors import DESCRIPTOR_LENGTH, compute_descriptor
from defectray.models.papers.unet_softmax import (
    MAX_REGIONS,
    OUTPUT_STRIDE,
    REGION_MARGIN,
    UnetSoftmax,
    average_channels,
    extract_window,
    propose_regions,
)
from defectray.training.examples import GOOD_CLASS, IGNORE_INDEX, Example
from defectray.training.prediction import to_model_inputs
from defectray.training.samplers import Batch, CropSampler
from defectray.training.softmax_regression import LabeledFeatures, fit_softmax_regression
from defectray.training.stages import FitStage, GradientMethod, OutOfFoldScores

_WEIGHT_DECAY = 0.02
_MAX_NEGATIVE_PROPOSALS = 2  # per good image


class UnetTraining(GradientMethod[UnetSoftmax, Batch]):
    def __init__(self, model: UnetSoftmax, examples: Sequence[Example], seed: int, balance_classes: bool) -> None:
        super().__init__(model, examples, seed, balance_classes)
        self._sampler = CropSampler([example for example in examples if example.is_localized], seed, balance_classes)

    def sample_batch(self, step: int, batch_size: int, rank: int) -> Batch:
        return self._sampler(step, batch_size, rank)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Pixel-wise cross-entropy in which every defect has equal weight, whatever its area."""
        logits = self.model.segment_images(batch.images, batch.brightness)
        pixel_losses = functional.cross_entropy(logits, batch.masks.long(), ignore_index=IGNORE_INDEX, reduction="none")
        is_defect = (batch.masks > 0) & (batch.masks != IGNORE_INDEX)
        background_losses = pixel_losses * (batch.masks == 0)
        defect_loss = (pixel_losses * is_defect).sum((1, 2)) / is_defect.sum((1, 2)).clamp(min=1)
        # An image's score is the map's maximum, so the maximum has a loss of its own.
        peak_loss = functional.avg_pool2d(background_losses, 4 * OUTPUT_STRIDE).amax((1, 2))
        return defect_loss.mean() + 2 * background_losses.mean() + peak_loss.mean()

    def create_optimizer(self) -> torch.optim.Optimizer:
        if self.model.settings.use_sgd:
            return torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        return torch.optim.AdamW(self.model.parameters(), 5e-3, fused=True)

    def compute_learning_rate_factor(self, step: int, total_steps: int) -> float:
        return (1 - step / total_steps) ** 0.9


class RegionClassifierFitting(FitStage[UnetSoftmax, LabeledFeatures]):
    description = "Computing region descriptors"
    max_images = 3000

    def summarize(self, examples: Sequence[Example]) -> LabeledFeatures:
        features = []
        classes = []
        for example in examples:
            if not example.is_localized:
                continue
            for region in self._extract_regions(example):
                features += [compute_descriptor(region), compute_descriptor(region[::-1, ::-1])]
                classes += [example.class_index] * 2
        return LabeledFeatures(np.reshape(features, (-1, DESCRIPTOR_LENGTH)), np.array(classes, int))

    def merge(self, first: LabeledFeatures, second: LabeledFeatures) -> LabeledFeatures:
        return first.merge(second)

    def finalize(self, summary: LabeledFeatures) -> OutOfFoldScores:
        component_count = self.model.settings.pca_component_count
        fit_softmax_regression(self.model.softmax, summary.features, summary.classes, _WEIGHT_DECAY, component_count)
        return {}

    def _extract_regions(self, example: Example) -> list[np.ndarray]:
        """Return the labeled defects and the proposals on them; for a good image, proposals and a random window."""
        image, brightness = to_model_inputs(example)
        gray = average_channels(image[0])
        mask = None if example.class_index == GOOD_CLASS else example.mask
        tile = self._choose_tile(gray.shape, mask)
        anomaly_map, _ = self.model.compute_proposal_maps(image[:, *tile], brightness)
        proposals = [box for _, box in propose_regions(anomaly_map[0].numpy())]
        if mask is None:
            window = extract_window(gray, *np.random.default_rng(example.row_index).random(2))
            return [*(gray[tile][box] for box in proposals[:_MAX_NEGATIVE_PROPOSALS]), window]
        labeled = [gray[box] for box, _ in split_components(mask.view(bool), REGION_MARGIN)[:MAX_REGIONS]]
        return labeled + [gray[tile][box] for box in proposals if mask[tile][box].any()]

    def _choose_tile(self, shape: tuple[int, ...], mask: np.ndarray | None) -> Box:
        """Return the one tile that the U-Net is run on: around the defect, or else at the top left."""
        size = self.model.tile_size
        rows, columns = np.s_[0:1, 0:1] if mask is None else compute_bounding_box(mask, 0)
        top = max(min(rows.start - size // 2, shape[0] - size), 0)
        left = max(min(columns.start - size // 2, shape[1] - size), 0)
        return slice(top, top + size), slice(left, left + size)
