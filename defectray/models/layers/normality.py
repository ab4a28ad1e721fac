"""How far each cell of a feature map is from the good training images."""

import torch
from torch import Tensor, nn

from defectray.models.layers.memory_bank import MemoryBank, ScoreNormalizer


class NormalityMap(nn.Module):
    """The nearest-neighbor distance between whitened features. After `normalizer`, good images stay below 0."""

    whitening: Tensor  # (C, C)
    whitened_mean: Tensor  # (C,)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.zeros(channels, channels))
        self.register_buffer("whitened_mean", torch.zeros(channels))
        self.bank = MemoryBank(channels)
        self.normalizer = ScoreNormalizer()

    def whiten_features(self, features: Tensor) -> Tensor:
        return features.float() @ self.whitening.float() - self.whitened_mean.float()

    def compute_distances(self, features: Tensor, excluded_part: int | None = None) -> Tensor:
        """Map (..., C) to (...)."""
        return self.bank(self.whiten_features(features), excluded_part).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        return self.normalizer(self.compute_distances(features))
