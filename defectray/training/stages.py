"""The two kinds of stage that a recipe lists: gradient descent, and fits without gradients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from defectray.models.base import DefectModel
from defectray.training.examples import Example

_WARMUP_FRACTION = 0.08

# The scores of good training images by row index, each from a model that was not fitted on that image's part.
type OutOfFoldScores = dict[int, float]


class GradientMethod[Model: DefectModel, BatchType](ABC):
    """Trains one network, and owns the sampler, loss, optimizer, learning rate schedule and example mining."""

    def __init__(self, model: Model, examples: Sequence[Example], seed: int, balance_classes: bool) -> None:
        self.model = model
        self.examples = examples
        self.seed = seed
        self.balance_classes = balance_classes

    @abstractmethod
    def sample_batch(self, step: int, batch_size: int, rank: int) -> BatchType:
        """Return CPU tensors, in tuples and lists. This may run in a forked process."""

    @abstractmethod
    def compute_loss(self, batch: BatchType) -> Tensor: ...

    @abstractmethod
    def create_optimizer(self) -> torch.optim.Optimizer: ...

    def compute_learning_rate_factor(self, step: int, total_steps: int) -> float:
        """Linear warm-up and cosine decay."""
        warmup = (step + 1) / (_WARMUP_FRACTION * total_steps)
        return min(warmup, (1 + math.cos(math.pi * step / total_steps)) / 2)

    def set_training_mode(self) -> None:
        self.model.train()

    def mine_examples(self, next_steps: range, rng: np.random.Generator) -> None:  # noqa: B027
        """Adapt the sampler to the model's current errors. Called after each checkpoint, in evaluation mode."""


class FitStage[Model: DefectModel, Summary](ABC):
    """A map-reduce over training images: workers summarize batches, which the driver merges in order."""

    description: ClassVar[str]  # for the progress log
    max_images: ClassVar[int | None] = None  # if a random subset is enough
    max_synthetic_examples: ClassVar[int] = 0  # of those that the gradient stage trained on
    good_images_only: ClassVar[bool] = False
    supports_gpu: ClassVar[bool] = False  # `summarize` accepts a model on any device

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    def applies_to(cls, model: DefectModel) -> bool:
        return True

    @abstractmethod
    def summarize(self, examples: Sequence[Example]) -> Summary: ...

    @abstractmethod
    def merge(self, first: Summary, second: Summary) -> Summary: ...

    @abstractmethod
    def finalize(self, summary: Summary) -> OutOfFoldScores:
        """Update the model from the summary of all images, and return any out-of-fold scores."""


type Stage = type[GradientMethod] | type[FitStage]
