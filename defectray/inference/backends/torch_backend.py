"""Inference with torch: on a GPU, or on a CPU for architectures that have no ONNX form.

CPU scoring imports this module, so torch is imported only inside its functions.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from defectray.imaging.tiling import Pixels
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import ModelOutput
from defectray.models.registry import create_model

if TYPE_CHECKING:
    from torch import Tensor

    from defectray.models.base import DefectModel

_MAX_GPU_BATCH_PIXELS = 16_000_000


def restore_model(artifact: ModelArtifact) -> DefectModel:
    """Build the torch model of `artifact`, in evaluation mode."""
    model = create_model(artifact.architecture, artifact.classes, artifact.preprocessing, artifact.settings)
    return model.load_weights(artifact.weights).eval()


class TorchBackend:
    def __init__(self, artifact: ModelArtifact, half: bool, device: str | None = None, threads: int = 0) -> None:
        import torch

        if threads:
            torch.set_num_threads(threads)
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(device)
        self.name = f"torch-{self.device.type}-float{16 if half else 32}"
        # On a CPU, a batch is no faster than its images one by one.
        self.max_batch_pixels = _MAX_GPU_BATCH_PIXELS if self.device.type == "cuda" else 0
        dtype = torch.float16 if half else torch.float32
        self._model = restore_model(artifact).to(self.device, dtype).channels_last()

    def __call__(self, images: Sequence[Pixels], brightness: Sequence[float]) -> list[ModelOutput]:
        """After an out-of-memory error, halve `max_batch_pixels`, which thus adapts to the model and the device."""
        import torch

        while True:
            try:
                return self._run_batches(images, brightness)
            except torch.OutOfMemoryError:
                batches = [batch for batch in self._group_into_batches(images) if len(batch) > 1]
                if not batches:
                    raise
                self.max_batch_pixels = (
                    max(len(batch) * math.prod(images[batch[0]].shape[:2]) for batch in batches) // 2
                )

    def _run_batches(self, images: Sequence[Pixels], brightness: Sequence[float]) -> list[ModelOutput]:
        import torch

        batches = list(self._group_into_batches(images))
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            batch_outputs = [
                self._launch_batch([images[index] for index in batch], [brightness[index] for index in batch])
                for batch in batches
            ]
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # only once, so that each batch is staged while the previous one runs
        outputs: dict[int, ModelOutput] = {}
        for batch, (anomaly_maps, class_logits) in zip(batches, batch_outputs, strict=True):
            for index, anomaly_map, logits in zip(batch, anomaly_maps.numpy(), class_logits.numpy(), strict=True):
                outputs[index] = ModelOutput(anomaly_map, logits)
        return [outputs[index] for index in range(len(images))]

    def _group_into_batches(self, images: Sequence[Pixels]) -> Iterator[tuple[int, ...]]:
        """Yield the indices of images of equal shape and type. Padding would make a score depend on its batch."""
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[*image.shape, isinstance(image, np.ndarray)].append(index)
        for (height, width, *_), indices in indices_by_shape.items():
            batch_size = max(1, self.max_batch_pixels // (height * width))
            yield from batched(indices, batch_size, strict=False)

    def _launch_batch(self, images: Sequence[Pixels], brightness: Sequence[float]) -> list[Tensor]:
        """Return float32 CPU tensors. On a GPU, they are valid only after synchronization."""
        from defectray.inference.backends.transfer import stack_on_device

        image_batch = stack_on_device(self.device, images)  # (N, H, W, C)
        brightness_batch = stack_on_device(self.device, [np.array(mean, np.float32) for mean in brightness])  # (N,)
        return [output.float().to("cpu", non_blocking=True) for output in self._model(image_batch, brightness_batch)]
