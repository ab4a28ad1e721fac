"""Fit the normality map of `defect-map` to its trained encoder's features of good images."""

from collections.abc import Sequence

import numpy as np
import torch

from defectray.imaging.tiling import Tiling
from defectray.models.base import DefectModel
from defectray.models.layers.normality import NormalityMap
from defectray.training.coreset import FeatureShard
from defectray.training.cross_validation import CrossValidatedModel
from defectray.training.examples import Example
from defectray.training.methods.memory_bank import fill_memory_bank
from defectray.training.stages import FitStage, OutOfFoldScores

_CELLS_PER_IMAGE = 256
_BANK_SIZE = 384
_SHRINKAGE = 0.1  # of the mean variance, added to each feature's
_MIN_RELATIVE_SCALE = 0.2  # of the median distance, for good images that are almost identical


class NormalityMapFitting(FitStage[CrossValidatedModel, FeatureShard]):
    description = "Building the normality map"
    max_images = 200
    good_images_only = True

    @classmethod
    def applies_to(cls, model: DefectModel) -> bool:
        return isinstance(model, CrossValidatedModel)

    def summarize(self, examples: Sequence[Example]) -> FeatureShard:
        samples = []
        for example in examples:
            cells = compute_cell_features(self.model, example).numpy()
            samples.append(np.random.default_rng(example.row_index).permutation(cells)[:_CELLS_PER_IMAGE].copy())
        parts = np.repeat([example.part for example in examples], [len(sample) for sample in samples])
        return FeatureShard(np.concatenate(samples), parts)

    def merge(self, first: FeatureShard, second: FeatureShard) -> FeatureShard:
        return first.merge(second, self.max_images * _CELLS_PER_IMAGE)

    def finalize(self, summary: FeatureShard) -> OutOfFoldScores:
        normality = self.model.model.normality
        features = torch.tensor(summary.vectors)
        covariance = torch.cov(features.T.double())
        covariance.diagonal().add_(_SHRINKAGE * covariance.diagonal().mean() + 1e-6)
        normality.whitening = torch.linalg.cholesky(covariance).inverse().T.float().contiguous()
        normality.whitened_mean = features.mean(0) @ normality.whitening
        whitened = FeatureShard(normality.whiten_features(features).numpy(), summary.parts)
        fill_memory_bank(normality.bank, whitened, _BANK_SIZE)
        return {}


def compute_cell_features(model: CrossValidatedModel, example: Example) -> torch.Tensor:
    """Return the stored network's features (cells, C) of all tiles."""
    brightness = torch.tensor([example.brightness])
    network = model.model.networks[0]
    tiles = Tiling(example.pixels.shape, network.tile_size).split_image(example.pixels)
    levels_by_tile = (network.encode_images(torch.tensor(tile[None]), brightness) for tile in tiles)
    return torch.cat([network.merge_levels(levels).flatten(0, 2) for levels in levels_by_tile])


def fit_normality_scale(normality: NormalityMap, max_distances: Sequence[float]) -> None:
    """`max_distances` has the largest distance of each good image to the bank without its own part.

    Zero is their maximum, because a lower level cost recall on products whose good parts vary.
    """
    median, upper = np.quantile(max_distances, [0.5, 0.95])
    normality.normalizer.offset.fill_(max(max_distances))
    normality.normalizer.scale.fill_(max(upper - median, _MIN_RELATIVE_SCALE * median, 1e-6))
