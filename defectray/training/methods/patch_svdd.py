"""Train `patch-svdd`: a self-supervised patch encoder, then its Gaussian prior, memory banks and score scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from defectray.models.base import normalize_images
from defectray.models.layers.gaussian_prior import BLOCK_DIMENSIONS, GaussianPrior, extract_blocks
from defectray.models.layers.memory_bank import MemoryBank
from defectray.models.papers.patch_svdd import (
    EMBEDDING_SIZE,
    PATCH_SIZES,
    PatchSvdd,
    append_prior_channel,
    resize_patches,
)
from defectray.training.coreset import FeatureShard
from defectray.training.examples import Example
from defectray.training.methods.memory_bank import fill_memory_bank, fit_score_normalizer
from defectray.training.prediction import to_model_inputs
from defectray.training.stages import FitStage, GradientMethod, OutOfFoldScores

_NEIGHBOR_OFFSETS = np.array([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx])
_MEAN_DISTANCE_FLOOR = 0.2  # fraction of the mean over all locations


class PatchBatch(NamedTuple):
    """For one patch size: N anchors, the same N locations in other images, and a neighbor of each anchor."""

    images: Tensor  # (3 * N, size, size, C)
    brightness: Tensor  # (3 * N,)
    directions: Tensor  # (N,), each neighbor's index in _NEIGHBOR_OFFSETS


class SvddTraining(GradientMethod[PatchSvdd, list[PatchBatch]]):
    def sample_batch(self, step: int, batch_size: int, rank: int) -> list[PatchBatch]:
        rng = np.random.default_rng([self.seed, step, rank])
        return [_sample_patches(self.examples, patch_size, batch_size, rng) for patch_size in PATCH_SIZES]

    def compute_loss(self, batch: list[PatchBatch]) -> Tensor:
        pixels = [resize_patches(append_prior_channel(normalize_images(b.images, b.brightness))) for b in batch]
        embeddings_by_size = self.model.encoder(torch.cat(pixels)).chunk(len(batch))
        losses = []
        for patches, classifier, embeddings in zip(
            batch, self.model.position_classifiers, embeddings_by_size, strict=True
        ):
            anchors, positives, neighbors = embeddings.chunk(3)
            svdd_loss = (anchors - positives).norm(dim=1).mean() / EMBEDDING_SIZE**0.5
            position_loss = functional.cross_entropy(classifier(anchors - neighbors), patches.directions)
            # The SVDD loss alone collapses all embeddings to one point.
            identity = torch.eye(EMBEDDING_SIZE, device=embeddings.device)
            covariance_loss = (embeddings.float().T.cov() - identity).square().sum() / EMBEDDING_SIZE
            losses.append(svdd_loss + position_loss + covariance_loss)
        return torch.stack(losses).sum()

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), 0.005, momentum=0.9, fused=True)


def _sample_patches(examples: Sequence[Example], patch_size: int, count: int, rng: np.random.Generator) -> PatchBatch:
    anchor_indices, positive_indices = rng.integers(len(examples), size=(2, count))
    directions = rng.integers(len(_NEIGHBOR_OFFSETS), size=count)
    max_corner = np.array(examples[0].pixels.shape[:2]) - patch_size
    offsets = (_NEIGHBOR_OFFSETS[directions] * rng.uniform(0.6, 1.0, (count, 2)) * patch_size).astype(int)
    offsets = offsets.clip(-max_corner, max_corner)
    anchor_corners = rng.integers(np.maximum(-offsets, 0), max_corner - np.maximum(offsets, 0) + 1)

    sources = [examples[index] for index in [*anchor_indices, *positive_indices, *anchor_indices]]
    corners = np.concatenate([anchor_corners, anchor_corners, anchor_corners + offsets])
    images = [s.pixels[y : y + patch_size, x : x + patch_size] for s, (y, x) in zip(sources, corners, strict=True)]
    brightness = torch.tensor([source.brightness for source in sources])
    return PatchBatch(torch.from_numpy(np.stack(images)), brightness, torch.from_numpy(directions))


class BlockMoments(NamedTuple):
    image_count: int
    sums: np.ndarray  # (blocks, 49)
    outer_products: np.ndarray  # (blocks, 49, 49)


class NormalitySummary(NamedTuple):
    moments: BlockMoments
    shards: list[FeatureShard]  # one per patch size


class NormalityFitting(FitStage[PatchSvdd, NormalitySummary]):
    description = "Building the memory bank"

    def summarize(self, examples: Sequence[Example]) -> NormalitySummary:
        pixels = torch.cat([normalize_images(*to_model_inputs(example)) for example in examples])
        embeddings_by_image = [self.model.compute_embeddings(append_prior_channel(image[None])) for image in pixels]
        shards = []
        for embeddings in zip(*embeddings_by_image, strict=True):
            parts = np.repeat([example.part for example in examples], len(embeddings[0]))
            shard = FeatureShard(torch.cat(embeddings).numpy(), parts)
            shards.append(shard.subsample(self.model.settings.bank_size // 4))
        blocks = extract_blocks(pixels).flatten(1, 2).transpose(0, 1).double()  # (blocks, N, 49)
        return NormalitySummary(BlockMoments(len(pixels), blocks.sum(1).numpy(), (blocks.mT @ blocks).numpy()), shards)

    def merge(self, first: NormalitySummary, second: NormalitySummary) -> NormalitySummary:
        moments = BlockMoments(
            first.moments.image_count + second.moments.image_count,
            first.moments.sums + second.moments.sums,
            first.moments.outer_products + second.moments.outer_products,
        )
        bank_size = self.model.settings.bank_size
        shards = [shard.merge(other, bank_size) for shard, other in zip(first.shards, second.shards, strict=True)]
        return NormalitySummary(moments, shards)

    def finalize(self, summary: NormalitySummary) -> OutOfFoldScores:
        _fit_gaussian_prior(self.model.prior, summary.moments)
        for bank, shard in zip(self.model.banks, summary.shards, strict=True):
            assert isinstance(bank, MemoryBank)
            fill_memory_bank(bank, shard, self.model.settings.bank_size)
        return {}


def _fit_gaussian_prior(prior: GaussianPrior, moments: BlockMoments) -> None:
    """With few images, each block's covariance is shrunk toward the mean covariance of all blocks."""
    means = moments.sums / moments.image_count
    covariances = moments.outer_products / moments.image_count - means[:, :, None] * means[:, None]
    mean_covariance = covariances.mean(0)
    traces = np.trace(covariances, axis1=1, axis2=2)[:, None, None]
    rescaled_mean = mean_covariance / np.trace(mean_covariance).clip(1e-9) * traces
    shrinkage = BLOCK_DIMENSIONS / (BLOCK_DIMENSIONS + moments.image_count)
    shrunk = (1 - shrinkage) * covariances + shrinkage * (rescaled_mean + mean_covariance) / 2
    prior.means = torch.tensor(means).float()
    prior.whitening = torch.tensor(np.linalg.inv(np.linalg.cholesky(shrunk + 1e-4 * np.eye(BLOCK_DIMENSIONS)))).float()


class SvddScoreNormalization(FitStage[PatchSvdd, list[Tensor]]):
    description = "Normalizing the scores"
    max_images = 48

    def summarize(self, examples: Sequence[Example]) -> list[Tensor]:
        return [
            self.model.compute_distances(normalize_images(*to_model_inputs(example)), excluded_part=example.part)
            for example in examples
        ]

    def merge(self, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        return first + second

    def finalize(self, summary: list[Tensor]) -> OutOfFoldScores:
        """The encoder and the prior were fitted on these images, so their scores are not out-of-fold."""
        mean_map = torch.cat(summary).mean(0)
        self.model.mean_good_distance = mean_map + _MEAN_DISTANCE_FLOOR * mean_map.mean() + 1e-6
        max_distances = [float((distance_map / self.model.mean_good_distance).max()) for distance_map in summary]
        fit_score_normalizer(self.model.normalizer, max_distances)
        return {}
