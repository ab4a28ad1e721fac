import itertools

import cv2
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

from defectray.imaging.morphology import dilate
from defectray.synthesis.poisson import FreeSides, blend_gradients

NEIGHBOR_OFFSETS = [(-1, 0), (1, 0), (0, -1), (0, 1)]  # in the order of FreeSides


def solve_directly(source, background, region, free_sides):
    """Assemble the same least-squares problem edge by edge, and solve it with a sparse solver."""
    height, width = region.shape
    laplacian = sparse.lil_matrix((region.size, region.size))
    right_hand_side = np.zeros((region.size, source.shape[2]))
    difference = source.astype(float) - background
    for y, x in np.ndindex(height, width):
        index = y * width + x
        for (dy, dx), is_free in zip(NEIGHBOR_OFFSETS, free_sides, strict=True):
            if 0 <= y + dy < height and 0 <= x + dx < width:
                laplacian[index, index] += 1
                laplacian[index, index + dy * width + dx] -= 1
                if region[y, x] and region[y + dy, x + dx]:
                    right_hand_side[index] += difference[y, x] - difference[y + dy, x + dx]
            elif not is_free:
                laplacian[index, index] += 1
    is_singular = all(free_sides)
    if is_singular:
        laplacian[0, 0] += 1
    correction = spsolve(laplacian.tocsc(), right_hand_side).reshape(source.shape)
    if is_singular:
        correction -= correction.mean(axis=(0, 1))
    return background + correction


def compute_max_solver_error(rng, shape, dtype, free_sides):
    source, background = rng.integers(0, np.iinfo(dtype).max, (2, *shape), dtype)
    region = dilate(rng.random(shape[:2]) < 0.01, 4)
    expected = solve_directly(source, background, region, free_sides)
    return np.abs(blend_gradients(source, background, region, free_sides) - expected).max()


@pytest.mark.parametrize("sides", list(itertools.product([False, True], repeat=4)))
@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 3), (np.uint16, 1)])
def test_blend_matches_a_direct_solver_within_one_level(sides, dtype, channels):
    rng = np.random.default_rng([*map(int, sides), channels])
    shape = (*rng.integers(8, 40, 2), channels)
    assert compute_max_solver_error(rng, shape, dtype, FreeSides(*sides)) < 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_error_is_within_one_level_on_a_large_box(dtype):
    assert compute_max_solver_error(np.random.default_rng(0), (150, 260, 1), dtype, FreeSides(left=True)) < 1


def test_blend_preserves_a_one_pixel_crack_that_seamless_clone_erases():
    mask = cv2.line(np.zeros((60, 60), np.uint8), (12, 15), (48, 45), 255)
    crack = mask > 0
    source = np.where(crack, 60, 120).astype(np.uint8)[..., None].repeat(3, axis=2)
    background = np.full_like(source, 170)
    assert blend_gradients(source, background, dilate(crack, 3))[crack].mean() == pytest.approx(110, abs=0.1)
    assert cv2.seamlessClone(source, background, mask, (30, 30), cv2.NORMAL_CLONE)[crack].mean() > 160
