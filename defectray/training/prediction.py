"""Run a model that is still being fitted on a training example."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from defectray.imaging.tiling import Pixels, run_tiled
from defectray.models.base import DefectModel
from defectray.training.examples import Example


def to_model_inputs(example: Example) -> tuple[Tensor, Tensor]:
    """Return a batch of one: images (1, H, W, C) and brightness (1,)."""
    return torch.tensor(example.pixels[None]), torch.tensor([example.brightness])


def predict_maps(
    model: DefectModel, example: Example, forward: Callable[[Tensor, Tensor], Sequence[Tensor]] | None = None
) -> list[np.ndarray]:
    """Return the output maps of `forward`, by default the model's own, computed tile by tile to bound memory."""
    device = next(model.parameters()).device

    def run_tiles(tiles: Sequence[Pixels], brightness: Sequence[float]) -> list[list[np.ndarray]]:
        tile_maps = []
        for tile, level in zip(tiles, brightness, strict=True):
            outputs = (forward or model)(torch.tensor(tile[None], device=device), torch.tensor([level], device=device))
            tile_maps.append([output[0].cpu().numpy() for output in outputs])
        return tile_maps

    return run_tiled([example.pixels], [example.brightness], model.tile_size, run_tiles)[0]
