"""Euclidean nearest neighbors: exact for small inputs, and by random projection trees for large ones."""

from collections.abc import Iterator

import numpy as np

_MAX_LEAF_SIZE = 1024
_TREE_COUNT = 4


def find_nearest_neighbors(points: np.ndarray, max_neighbors: int, rng: np.random.Generator) -> np.ndarray:
    """Return each point's neighbor indices, nearest first: (point_count, min(max_neighbors, point_count - 1))."""
    point_count = len(points)
    neighbor_count = min(max_neighbors, point_count - 1)
    is_exact = point_count <= _TREE_COUNT * _MAX_LEAF_SIZE
    tree_count = 1 if is_exact else _TREE_COUNT
    neighbors = np.zeros((point_count, tree_count, neighbor_count), np.int32)
    distances = np.zeros((point_count, tree_count, neighbor_count), np.float32)
    all_indices = np.arange(point_count)
    for tree_index in range(tree_count):
        leaves = [all_indices] if is_exact else _partition_into_leaves(points, all_indices, rng)
        for leaf in leaves:
            leaf_distances = _compute_squared_distances(points[leaf])  # (leaf_size, leaf_size)
            np.fill_diagonal(leaf_distances, np.inf)
            nearest = np.argpartition(leaf_distances, neighbor_count - 1)[:, :neighbor_count]
            neighbors[leaf, tree_index] = leaf[nearest]
            distances[leaf, tree_index] = np.take_along_axis(leaf_distances, nearest, axis=1)
    return _select_nearest(neighbors.reshape(point_count, -1), distances.reshape(point_count, -1), neighbor_count)


def _partition_into_leaves(points: np.ndarray, indices: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Recursively halve `indices` along the direction between two random points."""
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    first_point, second_point = points[rng.choice(indices, 2, replace=False)]
    projections = points[indices] @ (first_point - second_point)
    for half in np.array_split(indices[np.argsort(projections, kind="stable")], 2):
        yield from _partition_into_leaves(points, half, rng)


def _compute_squared_distances(points: np.ndarray) -> np.ndarray:
    squared_norms = (points**2).sum(axis=1)
    return squared_norms[:, None] + squared_norms - 2 * points @ points.T


def _select_nearest(candidates: np.ndarray, distances: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Keep the `neighbor_count` nearest distinct candidates per row. Several trees may return the same candidate."""
    index_order = candidates.argsort(axis=1)
    candidates = np.take_along_axis(candidates, index_order, axis=1)
    distances = np.take_along_axis(distances, index_order, axis=1)
    is_repeated = candidates[:, 1:] == candidates[:, :-1]
    distances[:, 1:][is_repeated] = np.inf
    return np.take_along_axis(candidates, distances.argsort(axis=1)[:, :neighbor_count], axis=1)
