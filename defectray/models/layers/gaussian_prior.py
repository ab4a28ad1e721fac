"""One Gaussian per 7x7 block of an aligned part, and the Mahalanobis distance of a new image's blocks."""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

_BLOCK_SIZE = 7
BLOCK_DIMENSIONS = _BLOCK_SIZE**2
_MAX_SHIFT_PIXELS = 1
_NORMAL_DISTANCE = 1.2  # in standard deviations; good blocks rarely exceed it


class GaussianPrior(nn.Module):
    means: Tensor  # (blocks, 49)
    whitening: Tensor  # (blocks, 49, 49)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(1, BLOCK_DIMENSIONS))
        self.register_buffer("whitening", torch.zeros(1, BLOCK_DIMENSIONS, BLOCK_DIMENSIONS))

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (N, 1, H, W): the RMS Mahalanobis distance above the normal level, which is zero on a good part.

        Each block takes its minimum over small shifts, since parts are never aligned exactly.
        """
        height, width = pixels.shape[2:]
        padded = functional.pad(pixels, [_MAX_SHIFT_PIXELS] * 4, mode="replicate")
        shifts = product(range(2 * _MAX_SHIFT_PIXELS + 1), repeat=2)
        blocks = extract_blocks(torch.cat([padded[:, :, y : y + height, x : x + width] for y, x in shifts]))
        whitened = torch.einsum("bij,nbj->nbi", self.whitening, blocks.flatten(1, 2) - self.means)
        squared_distances = whitened.square().mean(2).reshape(-1, len(pixels), 1, *blocks.shape[1:3])
        excess = (squared_distances.amin(0).sqrt() - _NORMAL_DISTANCE).relu()
        return functional.interpolate(excess, scale_factor=_BLOCK_SIZE)[:, :, :height, :width]


def extract_blocks(pixels: Tensor) -> Tensor:
    """Map (N, C, H, W) to grayscale blocks (N, rows, columns, 49)."""
    height, width = pixels.shape[2:]
    gray = functional.pad(pixels.mean(1), (0, -width % _BLOCK_SIZE, 0, -height % _BLOCK_SIZE), mode="replicate")
    return gray.unfold(1, _BLOCK_SIZE, _BLOCK_SIZE).unfold(2, _BLOCK_SIZE, _BLOCK_SIZE).flatten(3)
