"""Supervised training of whole-image classifiers with cross-entropy."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from defectray.models.base import normalize_images
from defectray.models.classifier import Classifier
from defectray.models.image_classifier import ImageClassifier
from defectray.training.examples import Example
from defectray.training.samplers import Batch, WholeImageSampler
from defectray.training.stages import GradientMethod


class SupervisedClassification[Model: ImageClassifier](GradientMethod[Model, Batch]):
    """Trains from random initial weights."""

    rotate_images: ClassVar[bool] = False  # by 90 degrees, in addition to flips

    def __init__(self, model: Model, examples: Sequence[Example], seed: int, balance_classes: bool) -> None:
        super().__init__(model, examples, seed, balance_classes)
        self._sampler = WholeImageSampler(examples, seed, balance_classes, self.rotate_images)

    def sample_batch(self, step: int, batch_size: int, rank: int) -> Batch:
        return self._sampler(step, batch_size, rank)

    def compute_loss(self, batch: Batch) -> Tensor:
        logits = self.model.compute_logits(normalize_images(batch.images, batch.brightness))
        targets = batch.classes if self.model.spec.has_good_class else batch.classes - 1
        return functional.cross_entropy(logits, targets)

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.model.parameters(), 1e-3, fused=True)


class RotatedClassification[Model: ImageClassifier](SupervisedClassification[Model]):
    rotate_images = True


class FineTuning(SupervisedClassification[Classifier]):
    def create_optimizer(self) -> torch.optim.Optimizer:
        encoder_learning_rate = 5e-5 if self.model.encoder.is_transformer else 5e-4
        groups = [
            {"params": list(self.model.encoder.parameters()), "lr": encoder_learning_rate},
            {"params": list(self.model.head.parameters()), "lr": 5e-4},
        ]
        return torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
