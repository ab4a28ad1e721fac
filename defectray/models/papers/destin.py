"""`destin`: Zhang and Jing's DeSTIN belief pyramid, piecewise-linear interpolation, and softmax regression."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from defectray.models.base import ModelSpec
from defectray.models.image_classifier import ImageClassifier
from defectray.models.layers.softmax_regression import SoftmaxRegression
from defectray.models.settings import ModelSettings

TIME_STEP_COUNT = 4  # the window shifts one pixel along its diagonal per time step
CHILDREN_PER_NODE = 4
_LAYER_COUNT = 3
_PATCH_SIZE = 4  # input pixels per side of a bottom node
_WINDOW_SIZE = _PATCH_SIZE << (_LAYER_COUNT - 1)


class DestinSettings(ModelSettings):
    centroid_count: int = Field(alias="centres", ge=1)  # in the lower layers
    top_state_count: int = Field(alias="states", ge=1)
    feature_count: int = Field(alias="features", ge=1)


class LayerInput(NamedTuple):
    observations: Tensor  # (nodes, input size)
    previous_beliefs: Tensor | None  # (nodes, states); None at the first time step
    parent_states: Tensor | None  # (nodes / 4,); None at the first time step and in the top layer


class DestinLayer(nn.Module):
    """All nodes of one layer, which share their centroids and transition counts."""

    counts: Tensor  # (parent states, states, next states)
    wins: Tensor  # (states,), a moving average of how often each centroid is the nearest

    def __init__(self, input_size: int, state_count: int, parent_state_count: int) -> None:
        super().__init__()
        self.centroids = nn.Parameter(0.01 * torch.randn(state_count, input_size))
        self.register_buffer("counts", torch.ones(parent_state_count, state_count, state_count))
        self.register_buffer("wins", torch.ones(state_count))

    def compute_distances(self, observations: Tensor) -> Tensor:
        centroids = self.centroids.detach()
        partial_distances = torch.addmm(centroids.square().sum(1), observations, centroids.T, alpha=-2)
        return (partial_distances + observations.square().sum(1, keepdim=True)).clamp(min=1e-10).sqrt()

    def forward(self, layer_input: LayerInput) -> Tensor:
        """Return b'(s'), proportional to P(o | s') times the sum over s of P(s' | s, parent state) b(s)."""
        observations, previous_beliefs, parent_states = layer_input
        beliefs = self.compute_distances(observations).reciprocal()
        if previous_beliefs is not None:
            transitions = self.counts / self.counts.sum(2, keepdim=True)
            transitions = transitions[0] if parent_states is None else transitions[parent_states]
            sibling_count = 1 if parent_states is None else CHILDREN_PER_NODE
            sibling_beliefs = previous_beliefs.reshape(-1, sibling_count, len(self.centroids))
            beliefs = beliefs * (sibling_beliefs @ transitions).flatten(0, 1)
        return beliefs / beliefs.sum(1, keepdim=True)


type LayerHook = Callable[[DestinLayer, LayerInput], None]


class Destin(ImageClassifier):
    """One pyramid is applied to every window of a grid, and its top beliefs are averaged."""

    settings_class = DestinSettings
    stored_weight_names: ClassVar = {
        **{f"layers.{index}.centroids": f"layers.{index}.centres" for index in range(_LAYER_COUNT)},
        "layers": "layers",
        "softmax": "softmax",
    }
    onnx_unsupported_reason = "its beliefs are updated in a loop over time steps"

    def __init__(self, spec: ModelSpec, settings: DestinSettings) -> None:
        super().__init__(spec, settings)
        state_counts = [settings.centroid_count] * (_LAYER_COUNT - 1) + [settings.top_state_count]
        input_sizes = [_PATCH_SIZE**2] + [CHILDREN_PER_NODE * count for count in state_counts[:-1]]
        parent_state_counts = [*state_counts[1:], 1]
        self._typed_layers = list(map(DestinLayer, input_sizes, state_counts, parent_state_counts, strict=True))
        self.layers = nn.ModuleList(self._typed_layers)
        self.softmax = SoftmaxRegression(settings.feature_count, self.class_count)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        return self.softmax(self.compute_features(pixels))

    def compute_features(self, pixels: Tensor) -> Tensor:
        log_beliefs = self.compute_beliefs(pixels).log().mean(1, keepdim=True)  # (N, 1, states)
        feature_count = self.softmax.weight.shape[1]
        return functional.interpolate(log_beliefs, feature_count, mode="linear", align_corners=True)[:, 0]

    def compute_beliefs(self, pixels: Tensor, after_layer: LayerHook | None = None) -> Tensor:
        """Return the top layer's beliefs (N, windows * time steps, states). `after_layer` sees each layer's input."""
        previous: list[Tensor] = []
        top_beliefs = []
        for observations in self._extract_patches(pixels):
            current = []
            for index, layer in enumerate(self._typed_layers):
                is_top = index == _LAYER_COUNT - 1
                parent_states = previous[index + 1].argmax(1) if previous and not is_top else None
                layer_input = LayerInput(observations, previous[index] if previous else None, parent_states)
                beliefs = layer(layer_input)
                if after_layer:
                    after_layer(layer, layer_input)
                current.append(beliefs)
                if not is_top:  # beliefs are nearly uniform, so center them to keep their differences in float32
                    state_count = beliefs.shape[1]
                    observations = (beliefs * state_count - 1).reshape(-1, CHILDREN_PER_NODE * state_count)
            previous = current
            top_beliefs.append(beliefs.reshape(len(pixels), -1, beliefs.shape[1]))
        return torch.cat(top_beliefs, 1)

    def _extract_patches(self, pixels: Tensor) -> Tensor:
        """Return zero-mean patches (time steps, bottom nodes, 16), ordered so that siblings are consecutive."""
        grid_size = (self.input_size - TIME_STEP_COUNT + 1) // _WINDOW_SIZE
        extent = grid_size * _WINDOW_SIZE
        gray = pixels.mean(1)
        frames = torch.stack([gray[:, step : step + extent, step : step + extent] for step in range(TIME_STEP_COUNT)])
        axis_shape = (grid_size, *[2] * (_LAYER_COUNT - 1), _PATCH_SIZE)
        frames = frames.reshape(TIME_STEP_COUNT, len(pixels), *axis_shape, *axis_shape)
        interleaved_axes = [2 + level + offset for level in range(len(axis_shape)) for offset in (0, len(axis_shape))]
        patches = frames.permute(0, 1, *interleaved_axes).reshape(TIME_STEP_COUNT, -1, _PATCH_SIZE**2)
        return patches - patches.mean(2, keepdim=True)
