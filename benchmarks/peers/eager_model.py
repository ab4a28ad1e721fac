"""Run a defectray model in eager torch, as a user of Ray Data or Daft would."""

import numpy as np
import torch

from defectray.inference.artifact import load_package
from defectray.inference.backends.torch_backend import restore_model


class EagerModel:
    def __init__(self, model_directory: str) -> None:
        self._model = restore_model(load_package(model_directory).artifact).channels_last()

    @torch.inference_mode()
    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Map uint8 images (N, H, W, C) to scores (N)."""
        pixels = torch.tensor(images)
        anomaly_maps, _ = self._model(pixels, pixels.float().mean((1, 2, 3)))
        return anomaly_maps.amax((1, 2)).numpy()
