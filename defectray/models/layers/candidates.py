"""Select candidate defects from an anomaly map, crop them, and write their new scores back into the map."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SUPPRESSION_RADIUS = 4  # map cells; a candidate represents the cells within this Chebyshev distance
EXCLUDED_SCORE = -1e4


class Candidates(NamedTuple):
    scores: Tensor  # (N, K), in descending order; EXCLUDED_SCORE where the map has no further cell
    rows: Tensor  # (N, K), in map cells
    columns: Tensor  # (N, K)
    residual_scores: Tensor  # (N,), the maximum of the cells that no candidate represents


class RescoredMap(NamedTuple):
    anomaly_map: Tensor  # (N, h, w)
    memberships: Tensor  # (N, K, h, w), 1 for the cells that each candidate represents, else 0


def select_candidates(anomaly_map: Tensor, count: int) -> Candidates:
    """Greedy non-maximum suppression on a map (N, h, w)."""
    remaining = anomaly_map
    scores, rows, columns = [], [], []
    for _ in range(count):
        score, index = remaining.flatten(1).max(1)
        row = index // anomaly_map.shape[2]
        column = index - row * anomaly_map.shape[2]
        distances = _compute_distances(anomaly_map, row[:, None], column[:, None])[:, 0]
        remaining = remaining.masked_fill(distances <= SUPPRESSION_RADIUS, EXCLUDED_SCORE)
        scores.append(score)
        rows.append(row)
        columns.append(column)
    return Candidates(torch.stack(scores, 1), torch.stack(rows, 1), torch.stack(columns, 1), remaining.amax((1, 2)))


def extract_crops(images: Tensor, locations: Tensor, size: int) -> Tensor:
    """Cut crops (M, size, size, C) from images (N, H, W, C). `locations` (M, 3) has the image index, y and x."""
    offsets = torch.arange(size, device=images.device) - size // 2
    rows = _reflect_indices(locations[:, 1:2] + offsets, images.shape[1])
    columns = _reflect_indices(locations[:, 2:] + offsets, images.shape[2])
    return images[locations[:, :1, None], rows[:, :, None], columns[:, None, :]]


def _reflect_indices(indices: Tensor, length: int) -> Tensor:
    """Replicated borders would form streaks, by which a classifier learns the position instead of the defect."""
    indices = torch.maximum(indices, -1 - indices)
    return torch.minimum(indices, 2 * length - 1 - indices).clamp(min=0)


def rescore_map(anomaly_map: Tensor, candidates: Candidates, new_scores: Tensor) -> RescoredMap:
    """Move each candidate's peak to its new score (N, K).

    The map's maximum becomes the maximum of `new_scores` and the residual score.
    """
    distances = _compute_distances(anomaly_map, candidates.rows, candidates.columns)  # (N, K, h, w)
    is_represented = distances <= SUPPRESSION_RADIUS
    # A cell belongs to the first candidate that suppressed it, or else to the nearest.
    ranks = torch.arange(distances.shape[1], device=distances.device)[:, None, None]
    min_keys, owners = (ranks - distances.shape[1]).where(is_represented, distances).min(1)

    def gather(values: Tensor) -> Tensor:
        return values.gather(1, owners.flatten(1)).reshape(anomaly_map.shape)

    old_peaks = gather(candidates.scores)
    new_peaks = gather(new_scores)
    # An increase applies in proportion to each cell's probability, so that a defect keeps its shape and extent.
    weights = (functional.logsigmoid(anomaly_map) - functional.logsigmoid(old_peaks)).clamp(max=0).exp()
    raised = torch.minimum(anomaly_map + weights * (new_peaks - old_peaks).relu(), new_peaks)
    # A decrease applies only to the cells that the candidate represents.
    rescored = raised.where(min_keys < 0, torch.maximum(raised, anomaly_map))
    return RescoredMap(rescored, (is_represented & (owners[:, None] == ranks)).float())


def _compute_distances(anomaly_map: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the Chebyshev distance (N, K, h, w) of every cell to each of the cells (N, K)."""
    row_distances = (torch.arange(anomaly_map.shape[1], device=rows.device) - rows[..., None]).abs()
    column_distances = (torch.arange(anomaly_map.shape[2], device=rows.device) - columns[..., None]).abs()
    return torch.maximum(row_distances[..., :, None], column_distances[..., None, :])
