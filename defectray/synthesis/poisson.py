"""Poisson blending, solved exactly on a rectangle in the eigenbasis of its Laplacian."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np


class FreeSides(NamedTuple):
    """Sides of the rectangle with a Neumann boundary condition, as on the image border. The others are Dirichlet."""

    top: bool = False
    bottom: bool = False
    left: bool = False
    right: bool = False


_NO_FREE_SIDES = FreeSides()
_MAX_SMALL_SIZE = 512


def blend_gradients(
    source: np.ndarray, background: np.ndarray, region: np.ndarray, free_sides: FreeSides = _NO_FREE_SIDES
) -> np.ndarray:
    """Return the float image whose gradients best match `source` inside `region` and `background` elsewhere.

    Both images are (H, W, C). The correction to `background` is zero just outside them, except on `free_sides`.
    """
    dtype = np.float32 if background.dtype == np.uint8 else np.float64  # float32 errors exceed one 16-bit level
    planar_background: np.ndarray = background.transpose(2, 0, 1).astype(dtype, order="C")  # (C, H, W)
    difference: np.ndarray = source.transpose(2, 0, 1).astype(dtype, order="C")
    difference -= planar_background
    gradient_y = np.diff(difference, axis=1) * (region[1:] & region[:-1])
    gradient_x = np.diff(difference, axis=2) * (region[:, 1:] & region[:, :-1])
    negative_divergence = np.zeros(difference.shape, dtype)
    negative_divergence[:, 1:] += gradient_y
    negative_divergence[:, :-1] -= gradient_y
    negative_divergence[:, :, 1:] += gradient_x
    negative_divergence[:, :, :-1] -= gradient_x

    height, width = region.shape
    basis_y, eigenvalues_y = _get_eigenbasis(height, free_sides.top, free_sides.bottom, dtype)
    basis_x, eigenvalues_x = _get_eigenbasis(width, free_sides.left, free_sides.right, dtype)
    eigenvalues = eigenvalues_y[:, None] + eigenvalues_x  # (H, W)
    if all(free_sides):
        eigenvalues[0, 0] = np.inf  # the mean is unconstrained, so keep that of the background
    coefficients = basis_y.T @ negative_divergence @ basis_x / eigenvalues
    correction = basis_y @ coefficients @ basis_x.T  # (C, H, W)
    return np.transpose(planar_background + correction, (1, 2, 0))


def _get_eigenbasis(size: int, is_start_free: bool, is_end_free: bool, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    compute = _compute_small_eigenbasis if size <= _MAX_SMALL_SIZE else _compute_large_eigenbasis
    return compute(size, is_start_free, is_end_free, dtype)


def _compute_eigenbasis(
    size: int, is_start_free: bool, is_end_free: bool, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    """Return the orthonormal eigenvectors (as columns) and the eigenvalues of the negative 1D Laplacian."""
    fixed_end_count = [is_start_free, is_end_free].count(False)
    frequencies = np.pi * (np.arange(size) + fixed_end_count / 2) / (size + fixed_end_count / 2)
    positions = np.arange(size) + (0.5 if is_start_free else 1.0)
    phases: np.ndarray = np.outer(positions, frequencies).astype(dtype)
    eigenvectors: np.ndarray = np.cos(phases) if is_start_free else np.sin(phases)
    eigenvalues: np.ndarray = (4 * np.sin(frequencies / 2) ** 2).astype(dtype)
    eigenvectors /= np.sqrt(np.einsum("ij,ij->j", eigenvectors, eigenvectors))
    return eigenvectors, eigenvalues


# A basis has `size` squared entries, so few large ones are cached.
_compute_small_eigenbasis = lru_cache(maxsize=192)(_compute_eigenbasis)
_compute_large_eigenbasis = lru_cache(maxsize=8)(_compute_eigenbasis)
