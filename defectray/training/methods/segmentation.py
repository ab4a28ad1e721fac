"""Supervised training of `defect-map` on crops, with hard-negative mining and pseudo-masks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from defectray.models.defect_map import DefectMap
from defectray.training.examples import Example
from defectray.training.hard_negatives import mine_hard_negatives
from defectray.training.losses import compute_image_label_loss, compute_mask_loss
from defectray.training.pseudo_masks import generate_pseudo_masks
from defectray.training.samplers import Batch, CropSampler
from defectray.training.stages import GradientMethod

_HEAD_LEARNING_RATE = 2e-3
_CNN_LEARNING_RATE = 1.2e-3
_TRANSFORMER_LEARNING_RATE = 5e-5  # a CNN's rate destroys a pretrained transformer's features
_MINED_PIXELS_PER_STEP = 80_000  # about a tenth of a step's time
_FIRST_PSEUDO_MASK_STEP = 375


class SupervisedSegmentation(GradientMethod[DefectMap, Batch]):
    def __init__(self, model: DefectMap, examples: Sequence[Example], seed: int, balance_classes: bool) -> None:
        super().__init__(model, examples, seed, balance_classes)
        generic_class = model.spec.defect_class_count if model.settings.has_unknown_class else 0
        self._sampler = CropSampler(examples, seed, balance_classes, generic_class, vary_lighting=True)
        self._is_head_only = model.settings.train_head_first
        model.encoder.requires_grad_(not model.settings.freeze_backbone)
        _freeze_stem(model)

    def sample_batch(self, step: int, batch_size: int, rank: int) -> Batch:
        return self._sampler(step, batch_size, rank)

    def compute_loss(self, batch: Batch) -> Tensor:
        with torch.set_grad_enabled(not self._is_head_only):
            features = self.model.encode_images(batch.images, batch.brightness)
        good_logits, class_logits = self.model.decode_features(features)
        anomaly_map = class_logits.logsumexp(1) - good_logits
        if batch.masks.any():
            return compute_mask_loss(anomaly_map, class_logits, batch.masks)
        return compute_image_label_loss(anomaly_map, class_logits, batch.classes)

    def create_optimizer(self) -> torch.optim.Optimizer:
        model = self.model
        head = [*model.laterals.parameters(), *model.mixer.parameters(), *model.classifier.parameters()]
        groups = [{"params": head, "lr": _HEAD_LEARNING_RATE}]
        if not model.settings.freeze_backbone:
            learning_rate = _TRANSFORMER_LEARNING_RATE if model.encoder.is_transformer else _CNN_LEARNING_RATE
            groups.append({"params": list(model.encoder.parameters()), "lr": learning_rate})
        return torch.optim.AdamW(groups, weight_decay=0.05, fused=True)

    def set_training_mode(self) -> None:
        self.model.train()
        self.model.encoder.train(not (self.model.settings.freeze_backbone or self._is_head_only))

    def mine_examples(self, next_steps: range, rng: np.random.Generator) -> None:
        # Random crops include a rare good appearance, such as an unusual corner, too seldom to learn it.
        sampler = self._sampler
        pixel_budget = len(next_steps) * _MINED_PIXELS_PER_STEP
        sampler.set_hard_negatives(mine_hard_negatives(self.model, sampler.good_examples, pixel_budget, rng))
        if next_steps.start >= _FIRST_PSEUDO_MASK_STEP:
            pseudo_masked = generate_pseudo_masks(self.model, sampler.unlocalized_examples, pixel_budget, rng)
            sampler.set_pseudo_masked_examples(pseudo_masked)
            self._is_head_only = False


def _freeze_stem(model: DefectMap) -> None:
    """The first two convolutions suit any surface, and their gradients would take a fifth of each step."""
    if model.encoder.is_plain_vit:
        model.encoder.backbone.patch_embed.requires_grad_(False)
        return
    convolution_count = 0
    for module in model.encoder.modules():
        convolution_count += isinstance(module, nn.Conv2d)
        if convolution_count > 2:
            return
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
