"""Nearest-neighbor distances to a bank of good patch features, and their conversion to scores."""

import torch
from torch import Tensor, nn


class MemoryBank(nn.Module):
    vectors: Tensor  # (entries, C)
    norms: Tensor  # (entries,), squared
    parts: Tensor  # (entries,), the index of the part that each entry came from

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(1, channels))
        self.register_buffer("norms", torch.zeros(1))
        self.register_buffer("parts", torch.zeros(1, dtype=torch.int32))

    def set_entries(self, vectors: Tensor, parts: Tensor) -> None:
        self.vectors = vectors
        self.norms = vectors.square().sum(1)
        self.parts = parts.to(torch.int32)

    def forward(self, queries: Tensor, excluded_part: int | None = None) -> Tensor:
        """Map (..., C) to squared distances (...). `excluded_part` is ignored if the bank has no other part."""
        flat_queries = queries.flatten(0, -2).float()
        norms = self._exclude_part(self.norms.float(), excluded_part)
        partial_distances = torch.addmm(norms, flat_queries, self.vectors.float().T, alpha=-2)
        return _reduce_to_nearest(partial_distances, flat_queries).reshape(queries.shape[:-1])

    def compute_nested_distances(self, queries: Tensor, excluded_part: int | None = None) -> tuple[Tensor, Tensor]:
        """Return `forward` on the first half of the channels and on all, for the cost of one search."""
        flat_queries = queries.flatten(0, -2).float()
        first_queries, second_queries = flat_queries.chunk(2, 1)
        first_vectors, second_vectors = self.vectors.float().chunk(2, 1)
        first_norms = self._exclude_part(first_vectors.square().sum(1), excluded_part)
        half_distances = torch.addmm(first_norms, first_queries, first_vectors.T, alpha=-2)
        full_distances = half_distances + torch.addmm(
            second_vectors.square().sum(1), second_queries, second_vectors.T, alpha=-2
        )
        return (
            _reduce_to_nearest(half_distances, first_queries).reshape(queries.shape[:-1]),
            _reduce_to_nearest(full_distances, flat_queries).reshape(queries.shape[:-1]),
        )

    def _exclude_part(self, norms: Tensor, part: int | None) -> Tensor:
        if part is None or (self.parts == part).all():
            return norms
        return norms.where(self.parts != part, torch.inf)


def _reduce_to_nearest(partial_distances: Tensor, queries: Tensor) -> Tensor:
    """`partial_distances` (M, entries) lacks the squared norms of `queries` (M, C)."""
    return (partial_distances.amin(1) + queries.square().sum(1)).clamp(min=0)


class ScoreNormalizer(nn.Module):
    """Maps distances to a scale like log-odds: zero in the upper tail of good images, one unit per deviation."""

    offset: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, distances: Tensor) -> Tensor:
        return (distances - self.offset) / self.scale
