"""A linear classifier whose weights are fitted by scikit-learn, and so are buffers and not parameters."""

import torch
from torch import Tensor, nn


class SoftmaxRegression(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(class_count, feature_count))
        self.register_buffer("bias", torch.zeros(class_count))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)
