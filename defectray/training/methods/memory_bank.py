"""Fit `patch-memory`: fill its bank with a coreset of good patches, then normalize its scores."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from defectray.imaging.tiling import Tiling
from defectray.models.layers.memory_bank import MemoryBank, ScoreNormalizer
from defectray.models.patch_memory import PatchMemory
from defectray.training.coreset import FeatureShard
from defectray.training.examples import Example
from defectray.training.prediction import predict_maps
from defectray.training.stages import FitStage, OutOfFoldScores

_MIN_RELATIVE_DEVIATION = 0.04  # of the median distance, for good images that are almost identical


class MemoryBankFitting(FitStage[PatchMemory, FeatureShard]):
    description = "Building the memory bank"
    supports_gpu = True

    def summarize(self, examples: Sequence[Example]) -> FeatureShard:
        bank_size = self.model.settings.bank_size
        shard = FeatureShard(np.zeros((0, self.model.bank.vectors.shape[1]), np.float32), np.zeros(0, int))
        device = self.model.bank.vectors.device
        for example in examples:
            brightness = torch.tensor([example.brightness], device=device)
            for tile in Tiling(example.pixels.shape, self.model.tile_size).split_image(example.pixels):
                features = self.model.compute_features(torch.tensor(tile[None], device=device), brightness)
                vectors = features.flatten(0, 2).cpu().numpy()
                shard = shard.merge(FeatureShard(vectors, np.full(len(vectors), example.part)), bank_size, device)
        return shard.subsample(bank_size // 4, device)

    def merge(self, first: FeatureShard, second: FeatureShard) -> FeatureShard:
        return first.merge(second, self.model.settings.bank_size)

    def finalize(self, summary: FeatureShard) -> OutOfFoldScores:
        fill_memory_bank(self.model.bank, summary, self.model.settings.bank_size)
        return {}


class MemoryScoreNormalization(FitStage[PatchMemory, dict[int, float]]):
    """Scores each good image against the bank without its own part."""

    description = "Cross-fitting"
    max_images = 600
    supports_gpu = True

    def summarize(self, examples: Sequence[Example]) -> dict[int, float]:
        return {example.row_index: self._compute_max_distance(example) for example in examples}

    def merge(self, first: dict[int, float], second: dict[int, float]) -> dict[int, float]:
        return first | second

    def finalize(self, summary: dict[int, float]) -> OutOfFoldScores:
        normalizer = self.model.normalizer
        fit_score_normalizer(normalizer, summary.values())
        return {row_index: float(normalizer(torch.tensor(distance))) for row_index, distance in summary.items()}

    def _compute_max_distance(self, example: Example) -> float:
        def compute_distances(images: Tensor, brightness: Tensor) -> list[Tensor]:
            return [self.model.compute_distances(images, brightness, excluded_part=example.part)]

        (distances,) = predict_maps(self.model, example, compute_distances)
        return float(distances.max())


def fill_memory_bank(bank: MemoryBank, shard: FeatureShard, size: int) -> None:
    coreset = shard.subsample(size)
    bank.set_entries(torch.tensor(coreset.vectors), torch.tensor(coreset.parts))


def fit_score_normalizer(normalizer: ScoreNormalizer, max_distances: Collection[float]) -> None:
    """`max_distances` has the largest patch distance of each good image."""
    lower, median, upper = np.quantile(list(max_distances), [0.16, 0.5, 0.84])
    deviation = max((upper - lower) / 2, _MIN_RELATIVE_DEVIATION * median, 1e-6)
    normalizer.offset.fill_(median + 3 * deviation)
    normalizer.scale.fill_(deviation)
