"""The interface of a backend, and tiled inference on top of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from defectray.imaging.tiling import Pixels, run_tiled
from defectray.inference.artifact import ModelArtifact


class ModelOutput(NamedTuple):
    anomaly_map: np.ndarray  # (rows, columns): log-odds of a defect; the maximum is the image's score
    classes: np.ndarray  # (defect classes, rows, columns): logits


class Backend(Protocol):
    name: str  # stored with each score

    def __call__(self, images: Sequence[Pixels], brightness: Sequence[float]) -> list[ModelOutput]:
        """Run the model on uint8 (H, W, C) images. For a tile, `brightness` is the mean of the whole image."""
        ...


def compute_maps(
    artifact: ModelArtifact, backend: Backend, images: Sequence[Pixels], brightness: Sequence[float]
) -> list[ModelOutput]:
    """Run `backend` on preprocessed images. Large images are split into overlapping tiles to bound memory use."""
    return [ModelOutput(*maps) for maps in run_tiled(images, brightness, artifact.preprocessing.tile_size, backend)]
