"""Greedy k-center selection of feature vectors, mergeable across workers."""

from typing import NamedTuple

import numpy as np
import torch
from torch.types import Device

_CANDIDATES_PER_ROUND = 1024
_MIN_SELECTIONS_PER_ROUND = 16
_MAX_SELECTIONS_PER_ROUND = 128


class FeatureShard(NamedTuple):
    vectors: np.ndarray  # (entries, C)
    parts: np.ndarray  # (entries,), the index of the part that each vector came from

    def merge(self, other: FeatureShard, size: int, device: Device = None) -> FeatureShard:
        """Concatenate, and subsample to `size` only above twice that, so that the work per vector is bounded."""
        merged = FeatureShard(np.concatenate([self.vectors, other.vectors]), np.concatenate([self.parts, other.parts]))
        return merged.subsample(size, device) if len(merged.parts) > 2 * size else merged

    def subsample(self, size: int, device: Device = None) -> FeatureShard:
        indices = select_coreset(self.vectors, size, device)
        return FeatureShard(self.vectors[indices], self.parts[indices])


def select_coreset(vectors: np.ndarray, size: int, device: Device = None) -> np.ndarray:
    """Return the indices of `size` vectors that approximately minimize the largest distance to any other vector.

    Each round runs farthest-point selection among the farthest candidates, then updates all distances in one product.
    """
    if len(vectors) <= size:
        return np.arange(len(vectors))
    points = torch.tensor(vectors, device=device)
    norms = points.square().sum(1)

    def compute_distances(rows: np.ndarray | slice, columns: np.ndarray | list[int]) -> torch.Tensor:
        return torch.addmm(norms[columns], points[rows], points[columns].T, alpha=-2).add_(norms[rows, None])

    min_distances = np.full(len(vectors), np.inf, np.float32)  # squared, to the nearest selected vector
    selected = [0]
    round_selected = [0]
    while len(selected) < size:
        new_distances = compute_distances(slice(None), round_selected).amin(1).cpu().numpy()
        min_distances = np.minimum(min_distances, new_distances)
        min_distances[round_selected] = -np.inf
        candidates = np.argsort(-min_distances, kind="stable")[:_CANDIDATES_PER_ROUND]
        pairwise = compute_distances(candidates, candidates).cpu().numpy()
        candidate_distances = min_distances[candidates]
        cutoff = candidate_distances[-1]  # below this, a vector outside the candidates could be the farthest
        round_selected = []
        while len(round_selected) < min(_MAX_SELECTIONS_PER_ROUND, size - len(selected)):
            if len(round_selected) >= _MIN_SELECTIONS_PER_ROUND and candidate_distances.max() < cutoff:
                break
            farthest = candidate_distances.argmax()
            round_selected.append(int(candidates[farthest]))
            candidate_distances = np.minimum(candidate_distances, pairwise[farthest])
            candidate_distances[farthest] = -np.inf
        selected += round_selected
    return np.array(selected)
