"""Sample a plausible affine transform from a defect's image to a target image. Vectors are in x, y order."""

import math

import numpy as np

from defectray.synthesis.defect import BORDER_FRACTION, Defect, Surface

_MIN_SAMPLED_SCALE = 0.8
_MAX_SAMPLED_SCALE = 1.3
_MAX_LOG_SCALE_JITTER = 0.1  # per axis
# Limits for a defect that spans its image, and is therefore scaled to span the target.
_MIN_SCALE = 0.55
_MAX_SCALE = 1.8
_MAX_TEXTURED_ROTATION_DEGREES = 8


def sample_transform(defect: Defect, target: Surface, rng: np.random.Generator) -> np.ndarray | None:
    """Return a (2, 3) matrix from the defect's image to `target`, or None if the sampled transform does not fit.

    A defect at the image border stays at a border, and one on the workpiece's outline stays on the outline.
    """
    # This runs for every attempt, and Python scalars are several times faster than NumPy on two-element vectors.
    base_scale = sample_scale(rng)
    scales = [base_scale * math.exp(_MAX_LOG_SCALE_JITTER * (2 * rng.random() - 1)) for _ in (0, 1)]
    flips = [math.copysign(1, rng.random() - 0.5) for _ in (0, 1)]
    touches_border = defect.touches_border.T.tolist()  # [[left, right], [top, bottom]]
    is_at_border = any(touches_border[0] + touches_border[1])
    if defect.outline_anchor is not None and not is_at_border:
        return _sample_outline_transform(defect, defect.outline_anchor, target, scales[0], flips[0], rng)

    for axis in (0, 1):
        if all(touches_border[axis]):
            scales[axis] = int(target.size[axis]) / int(defect.surface.size[axis])
    if max(scales) > _MAX_SCALE or min(scales) < _MIN_SCALE:
        return None
    radians = 0.0 if is_at_border else math.radians(_sample_rotation_degrees(defect, rng))
    cos = math.cos(radians)
    sin = math.sin(radians)
    scale_x = scales[0] * flips[0]
    scale_y = scales[1] * flips[1]
    (left, top), (right, bottom) = defect.extent.tolist()

    matrix_rows = []
    for axis, (weight_x, weight_y) in enumerate([(cos * scale_x, -sin * scale_y), (sin * scale_x, cos * scale_y)]):
        length = abs(weight_x) * (right - left + 1) + abs(weight_y) * (bottom - top + 1)
        if any(touches_border[axis]):
            offset = _compute_border_offset(defect, target, axis, length, scales[axis] * flips[axis])
        else:
            offset = _sample_interior_offset(target, axis, length, rng)
        if offset is None:
            return None
        source_center = (weight_x * (left + right) + weight_y * (top + bottom)) / 2
        matrix_rows.append([weight_x, weight_y, offset + length / 2 - 0.5 - source_center])
    return np.array(matrix_rows)


def _compute_border_offset(
    defect: Defect, target: Surface, axis: int, length: float, signed_scale: float
) -> float | None:
    """Return the start, along `axis`, of an interval of `length` that keeps the defect's distance from the border."""
    max_offset = int(target.size[axis]) - length
    if max_offset < -1:
        return None
    start_distance, end_distance = defect.border_distances[:, axis].tolist()
    distance: float = min(start_distance, end_distance) * abs(signed_scale)
    is_at_start = (start_distance <= end_distance) == (signed_scale > 0)
    return distance if is_at_start else max_offset - distance


def _sample_interior_offset(target: Surface, axis: int, length: float, rng: np.random.Generator) -> float | None:
    """Sample the start, along `axis`, of an interval of `length` within the bounds of the target's workpiece."""
    start, end = target.workpiece_extent[:, axis].tolist()
    free_length = end + 1 - start - length
    if free_length < -1:
        return None
    return float(start + free_length * rng.uniform(BORDER_FRACTION, 1 - BORDER_FRACTION))


def sample_scale(rng: np.random.Generator) -> float:
    """Sample log-uniformly."""
    return _MIN_SAMPLED_SCALE * math.pow(_MAX_SAMPLED_SCALE / _MIN_SAMPLED_SCALE, rng.random())


def _sample_rotation_degrees(defect: Defect, rng: np.random.Generator) -> float:
    max_degrees = 180 if defect.is_rotatable else _MAX_TEXTURED_ROTATION_DEGREES
    return rng.uniform(-max_degrees, max_degrees)


def _sample_outline_transform(
    defect: Defect, anchor: np.ndarray, target: Surface, scale: float, flip: float, rng: np.random.Generator
) -> np.ndarray | None:
    """Map `anchor` to a random point of the target's outline, and align the inward normals at both points."""
    if len(target.outline) == 0:
        return None
    target_point = target.outline[rng.integers(len(target.outline))]
    source_rotation = _build_rotation_matrix(-defect.surface.compute_normal_angle(anchor))
    target_rotation = _build_rotation_matrix(target.compute_normal_angle(target_point))
    linear = target_rotation @ np.diag([scale, scale * flip]) @ source_rotation
    return build_affine_matrix(linear, anchor, target_point)


def _build_rotation_matrix(degrees: float) -> np.ndarray:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def build_affine_matrix(linear: np.ndarray, source_point: np.ndarray, target_point: np.ndarray) -> np.ndarray:
    """Append to the (2, 2) matrix `linear` the translation that maps `source_point` to `target_point`."""
    return np.column_stack([linear, target_point - linear @ source_point])
