"""A kernel ridge classifier on principal components."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_KERNEL_SHARPNESS = 2.0


class KernelClassifier(nn.Module):
    projection: Tensor  # (F, components), with the standardization of the features folded in
    feature_mean: Tensor  # (F,)
    references: Tensor  # (training rows, components), of unit length
    coefficients: Tensor  # (training rows, classes)

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("projection", torch.zeros(feature_count, 1))
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("references", torch.zeros(1, 1))
        self.register_buffer("coefficients", torch.zeros(1, class_count))

    def project_features(self, features: Tensor) -> Tensor:
        """Map (M, F) to unit vectors (M, components)."""
        return functional.normalize((features.float() - self.feature_mean.float()) @ self.projection.float(), dim=1)

    def compute_kernel(self, features: Tensor) -> Tensor:
        """Map (M, F) to the similarities (M, training rows), from 0 to 1."""
        return (_KERNEL_SHARPNESS * (self.project_features(features) @ self.references.float().T - 1)).exp()

    def forward(self, features: Tensor) -> Tensor:
        """Map (M, F) to estimates (M, classes) of the one-hot class vectors."""
        return self.compute_kernel(features) @ self.coefficients.float()
