"""Train `destin`: unsupervised competitive learning of its pyramid, then softmax regression on the beliefs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from defectray.models.base import normalize_images
from defectray.models.papers.destin import CHILDREN_PER_NODE, TIME_STEP_COUNT, Destin, DestinLayer, LayerInput
from defectray.training.examples import Example
from defectray.training.methods.classification import RotatedClassification
from defectray.training.prediction import to_model_inputs
from defectray.training.samplers import Batch
from defectray.training.softmax_regression import LabeledFeatures, fit_softmax_regression
from defectray.training.stages import FitStage, OutOfFoldScores

_WEIGHT_DECAY = 0.003
_COUNT_MOMENTUM = 0.95  # transition counts decay, since the centroids that they refer to move
_ORIENTATION_COUNT = 8


class CompetitiveLearning(RotatedClassification[Destin]):
    def compute_loss(self, batch: Batch) -> Tensor:
        """A gradient step on this loss moves each centroid toward the mean of the inputs that it won."""
        layer_losses = []

        def update_layer(layer: DestinLayer, layer_input: LayerInput) -> None:
            layer_losses.append(_update_statistics(layer, layer_input))

        with torch.autocast(batch.images.device.type, enabled=False):
            self.model.compute_beliefs(normalize_images(batch.images, batch.brightness), update_layer)
        return torch.stack(layer_losses).sum() / TIME_STEP_COUNT

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), 0.5)


def _update_statistics(layer: DestinLayer, layer_input: LayerInput) -> Tensor:
    """Update the layer's win and transition counts, and return its centroid loss."""
    observations, previous_beliefs, parent_states = layer_input
    state_count = len(layer.centroids)
    # Winner takes all. The distances of a centroid that rarely wins are scaled down, so that none goes unused.
    distance_scale = (layer.wins / layer.wins.mean()).clamp(max=1)
    winners = (layer.compute_distances(observations) * distance_scale).argmin(1)
    win_counts = winners.bincount(minlength=state_count)
    layer.wins.lerp_(win_counts.float(), 0.3)
    if previous_beliefs is not None:
        node_parent_states = 0 if parent_states is None else parent_states.repeat_interleave(CHILDREN_PER_NODE)
        transitions = (node_parent_states * state_count + previous_beliefs.argmax(1)) * state_count + winners
        transition_counts = transitions.bincount(minlength=layer.counts.numel()).reshape(layer.counts.shape)
        layer.counts.lerp_(transition_counts + 0.1, 1 - _COUNT_MOMENTUM)
    sums = torch.zeros_like(layer.centroids).index_add(0, winners, observations)
    means = (sums / win_counts.clamp(min=1)[:, None]).where(win_counts[:, None] > 0, layer.centroids.detach())
    return (layer.centroids - means).square().sum() / 2


class BeliefClassifierFitting(FitStage[Destin, LabeledFeatures]):
    description = "Fitting the softmax regression"
    max_images = 20_000

    def summarize(self, examples: Sequence[Example]) -> LabeledFeatures:
        """Compute each image's features in its four rotations and their mirror images."""
        features = []
        for example in examples:
            pixels = normalize_images(*to_model_inputs(example))
            views = [view.rot90(turns, (2, 3)) for view in (pixels, pixels.flip(3)) for turns in range(4)]
            features.append(self.model.compute_features(torch.cat(views)).numpy())
        first_class = 0 if self.model.spec.has_good_class else 1
        classes = [example.class_index - first_class for example in examples]
        return LabeledFeatures(np.concatenate(features), np.repeat(classes, _ORIENTATION_COUNT))

    def merge(self, first: LabeledFeatures, second: LabeledFeatures) -> LabeledFeatures:
        return first.merge(second)

    def finalize(self, summary: LabeledFeatures) -> OutOfFoldScores:
        fit_softmax_regression(self.model.softmax, summary.features, summary.classes, _WEIGHT_DECAY)
        return {}
