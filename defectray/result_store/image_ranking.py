"""Rank the images of one model by their value as labels, or by their similarity to one image."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from defectray.inference.embedding import EMBEDDING_BLOCKS, EMBEDDING_SIZE

_QUANTIZATION_VARIANCE = 2.0  # in squared steps of an embedding; smaller variation is not amplified
_SHRINKAGE = 0.05  # added to each eigenvalue of the correlation matrix
_BUCKET_COMPONENTS_PER_BLOCK = 4
_BUCKET_BOUNDARY = (
    0.06  # about the terciles of a component; a boundary at 0 would scatter the copies of a typical image
)
_MIN_SCORE_SPREAD = 1e-6

_NOVEL_FRACTION = 0.05  # of the archive
_NOVELTY_WEIGHT = 0.5
_REJECTED_WEIGHT = 0.5  # a certain defect is still a scarce example of its class
_MIN_UNCERTAINTY = 0.5  # for the reason `uncertain`
# Squared distances. That of two random images is about 1.
_NEAR_COPY_DISTANCE = 0.01
_DIVERSITY_SCALE = 0.25

_SUSPICIOUS_SPREADS = 4  # a score this many spreads above the median is certain to be unusual
_SUSPICION_WEIGHT = 0.5  # applies a second time if the classes agree


class ImageBatch(NamedTuple):
    embeddings: np.ndarray  # float32 (N, EMBEDDING_SIZE); NaN for a row without one
    scores: np.ndarray  # (N,), as are the others
    thresholds: np.ndarray
    review_thresholds: np.ndarray
    is_passed_by_rule: np.ndarray
    random_values: np.ndarray  # in [0, 1), a function of the path


class ImageRanker:
    """Measures scores and embeddings relative to a uniform sample of the archive."""

    def __init__(self, sample: ImageBatch) -> None:
        low, median, high = np.percentile(sample.scores, [25, 50, 75])
        self._median_score = float(median)
        self._score_spread = max(float(high - low) / (2 * NormalDist().inv_cdf(0.75)), _MIN_SCORE_SPREAD)
        embeddings = sample.embeddings[~np.isnan(sample.embeddings[:, 0])]
        if not len(embeddings):
            embeddings = np.zeros((1, EMBEDDING_SIZE), np.float32)
        self._mean = embeddings.mean(axis=0)
        self._projection = np.zeros((EMBEDDING_SIZE, EMBEDDING_SIZE), np.float32)
        for block in EMBEDDING_BLOCKS:
            self._projection[block, block] = _fit_whitening((embeddings - self._mean)[:, block])
        self._sorted_norms = np.sort(_compute_squared_norms(self._project(embeddings)))

    def compute_similarities(
        self, images: ImageBatch, embedding: np.ndarray, score: float, has_same_class: np.ndarray
    ) -> np.ndarray:
        """Return the mean cosine of the blocks, plus up to 1 if both scores are high. NaN without an embedding."""
        vectors = self._project(images.embeddings)
        (query,) = self._project(embedding[None])
        cosines = []
        for block in EMBEDDING_BLOCKS:
            norms = np.sqrt(_compute_squared_norms(vectors[:, block])) * np.linalg.norm(query[block])
            cosines.append(vectors[:, block] @ query[block] / (norms + 1e-9))
        suspicion = (np.minimum(images.scores, score) - self._median_score) / (_SUSPICIOUS_SPREADS * self._score_spread)
        return np.mean(cosines, axis=0) + _SUSPICION_WEIGHT * suspicion.clip(0, 1) * (1 + has_same_class)

    def compute_candidate_keys(self, images: ImageBatch) -> np.ndarray:
        """Return keys that rank the best image of every bucket of similar images before the second best of any.

        The highest keys thus cover the archive, even if most of its uncertain images are copies of one.
        """
        vectors = self._project(images.embeddings)
        components = np.hstack([vectors[:, block][:, -_BUCKET_COMPONENTS_PER_BLOCK:] for block in EMBEDDING_BLOCKS])
        levels = (components > -_BUCKET_BOUNDARY).astype(float) + (components > _BUCKET_BOUNDARY)  # 0, 1 or 2
        random_buckets = images.random_values * 3 ** levels.shape[1] // 1
        buckets = np.where(np.isnan(vectors[:, 0]), random_buckets, levels @ 3.0 ** np.arange(levels.shape[1]))
        priorities = self._compute_weights(images, vectors) / 2 + 1e-6 * images.random_values  # below 1
        order = np.argsort(buckets - priorities)
        sorted_buckets = buckets[order]
        ranks = np.empty(len(order))
        ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_buckets, sorted_buckets)
        return priorities - ranks

    def select_diverse_images(self, images: ImageBatch, count: int) -> list[int]:
        """Greedily select by weight times distance to the earlier selections. Near-copies of those are left out."""
        vectors = self._project(images.embeddings)
        squared_norms = _compute_squared_norms(vectors)
        weights = self._compute_weights(images, vectors) + 1e-6 * images.random_values
        distances = np.full(len(vectors), np.inf)
        indices: list[int] = []
        while len(indices) < count and (is_distinct := distances >= _NEAR_COPY_DISTANCE).any():
            index = int(np.where(is_distinct, -weights * np.expm1(-distances / _DIVERSITY_SCALE), -1).argmax())
            indices.append(index)
            distances = np.fmin(distances, squared_norms + squared_norms[index] - 2 * (vectors @ vectors[index]))
            distances[index] = 0
        return indices

    def list_reasons(self, images: ImageBatch) -> list[str]:
        is_uncertain = self._compute_uncertainties(images) >= _MIN_UNCERTAINTY
        is_novel = self._compute_novelties(self._project(images.embeddings)) > 0
        return np.select([is_uncertain, is_novel], ["uncertain", "novel"], "diverse").tolist()

    def _project(self, embeddings: np.ndarray) -> np.ndarray:
        return (embeddings - self._mean) @ self._projection

    def _compute_weights(self, images: ImageBatch, vectors: np.ndarray) -> np.ndarray:
        uncertainties = self._compute_uncertainties(images)
        is_rejected = (images.scores > images.thresholds) & ~images.is_passed_by_rule
        score_weights = uncertainties + _REJECTED_WEIGHT * is_rejected * (1 - uncertainties)
        return score_weights + _NOVELTY_WEIGHT * self._compute_novelties(vectors)

    def _compute_uncertainties(self, images: ImageBatch) -> np.ndarray:
        """1 between the two thresholds, and decaying outside them. 0 where a rule has answered the question."""
        distances = np.maximum(images.review_thresholds - images.scores, images.scores - images.thresholds).clip(0)
        return np.exp(-distances / self._score_spread) * ~images.is_passed_by_rule

    def _compute_novelties(self, vectors: np.ndarray) -> np.ndarray:
        """Rises from 0 to 1 over the `_NOVEL_FRACTION` of images that are farthest from the mean."""
        squared_norms = np.nan_to_num(_compute_squared_norms(vectors))
        quantiles = np.searchsorted(self._sorted_norms, squared_norms) / len(self._sorted_norms)
        return (1 - (1 - quantiles) / _NOVEL_FRACTION).clip(0)


def _fit_whitening(centered: np.ndarray) -> np.ndarray:
    """Return a projection whose columns ascend in explained variance, scaled so that all blocks weigh the same."""
    feature_count = centered.shape[1]
    deviations = np.sqrt(centered.var(axis=0) + _QUANTIZATION_VARIANCE)
    standardized = centered / deviations
    noise = np.diag(_QUANTIZATION_VARIANCE / deviations**2)
    eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(centered) + noise)
    projection = eigenvectors / deviations[:, None] / np.sqrt(eigenvalues + _SHRINKAGE)
    return projection / np.sqrt(len(EMBEDDING_BLOCKS) * feature_count)


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)
