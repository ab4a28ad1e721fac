"""The convolutional block attention module (CBAM): channel attention, then spatial attention."""

import torch
from torch import Tensor, nn

_REDUCTION_RATIO = 8


class Cbam(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_size = max(channels // _REDUCTION_RATIO, 4)
        self.channel = nn.Sequential(nn.Linear(channels, hidden_size), nn.ReLU(), nn.Linear(hidden_size, channels))
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        # `max` saves its indices, so its backward pass is several times as fast as that of `amax`.
        channel_logits = self.channel(features.mean((2, 3))) + self.channel(features.flatten(2).max(2).values)
        features = features * channel_logits.sigmoid()[:, :, None, None]
        pooled_channels = torch.stack([features.mean(1), features.max(1).values], 1)  # (N, 2, H, W)
        return features * self.spatial(pooled_channels).sigmoid()
