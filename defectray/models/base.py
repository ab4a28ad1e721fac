"""The interface that training, inference and export require of every architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from defectray.models.settings import ModelSettings

# free: keep the aspect ratio and tile large images. square: stretch to a square. aligned: stretch to the median shape.
type ResizeMode = Literal["free", "square", "aligned"]


@dataclass(frozen=True)
class ModelSpec:
    """The properties of the training data that determine a model's shape."""

    defect_class_count: int
    has_good_class: bool
    channels: int
    shape: tuple[int, int] | None  # height and width of every input, unless the resize mode is `free`


class DefectModel(nn.Module):
    """A forward pass, constructed as `model_class(spec, settings)`. How it is trained is in `training.methods`."""

    settings_class: ClassVar[type[ModelSettings]]
    # Maps each attribute path that holds weights to its key prefix in `weights.safetensors`.
    stored_weight_names: ClassVar[Mapping[str, str]]
    resize_mode: ClassVar[ResizeMode] = "free"
    tile_size: ClassVar[int] = 1536
    onnx_unsupported_reason: ClassVar[str] = ""  # if set, the model is scored with torch

    def __init__(self, spec: ModelSpec, settings: ModelSettings) -> None:
        super().__init__()
        self.spec = spec
        self.settings = settings

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        """Map uint8 images (N, H, W, C) to an anomaly map (N, h, w) and defect class logits (N, classes, h, w).

        `brightness` (N,) is the mean of each whole image, of which `images` may be crops or tiles.
        """
        raise NotImplementedError

    def get_members(self) -> list[DefectModel]:
        """Return the networks that are trained independently of each other."""
        return [self]

    def channels_last(self) -> Self:
        return self.to(memory_format=torch.channels_last)

    def get_stored_key(self, state_key: str) -> str:
        """Translate a `state_dict` key to its key in `weights.safetensors`."""
        for path, stored_name in self.stored_weight_names.items():
            if state_key == path or state_key.startswith(f"{path}."):
                return stored_name + state_key.removeprefix(path)
        raise KeyError(f"{type(self).__name__}.stored_weight_names does not cover {state_key}.")

    def serialize_weights(self) -> bytes:
        tensors = {self.get_stored_key(key): tensor.cpu().contiguous() for key, tensor in self.state_dict().items()}
        return safetensors.torch.save(tensors)

    def load_weights(self, weights: bytes) -> Self:
        stored = safetensors.torch.load(weights)
        state = {key: stored[self.get_stored_key(key)] for key in self.state_dict()}
        for key, buffer in self.named_buffers():
            if key in state and buffer.shape != state[key].shape:  # a memory bank's size depends on the data
                buffer.resize_(state[key].shape)
        self.load_state_dict(state)
        return self


def normalize_images(images: Tensor, brightness: Tensor) -> Tensor:
    """Convert (N, H, W, C) to (N, C, H, W), relative to each image's brightness so that exposure cancels out."""
    scale = 2.5 / (brightness + 4)
    return images.float().permute(0, 3, 1, 2) * scale[:, None, None, None] - 2.5
