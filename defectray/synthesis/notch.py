"""Cut a notch into the outline of a target part. A notch is missing material through which the backdrop is visible.

Poisson blending would spread the part's color into the notch wherever the two outlines differ, so a notch is
alpha-composited instead, with separate color gains for the part and the backdrop. Points are in x, y order.
"""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from defectray.imaging.morphology import Box, dilate, pad_box
from defectray.synthesis.defect import Defect, Surface
from defectray.synthesis.outcomes import Failure
from defectray.synthesis.patch import BlendedPatch, shift_transform, warp_mask, warp_pixels
from defectray.synthesis.placement import build_affine_matrix, sample_scale

_CANDIDATE_COUNT = 32  # start points on the target's contour, per attempt
_MAX_ARC_TO_CHORD_RATIO = 2  # in contour points per pixel
_MAX_BULGE_DIFFERENCE = 0.2  # between the two outlines across the opening, as a fraction of its width
_MIN_ON_PART_FRACTION = 0.85  # of the notch, and of the material around it
_MIN_GAIN = 0.6
_MAX_GAIN = 1.7
_MIN_BACKDROP_GAIN = 0.4
_MAX_BACKDROP_GAIN = 2.5
_MIN_CONTRAST_RATIO = 0.6  # lower than for a surface defect, since the target's backdrop determines the contrast
_FEATHER_FRACTION = 0.1  # of the square root of the notch's area
_MIN_FEATHER_WIDTH = 3


@dataclass
class _Placement:
    transform: np.ndarray  # (2, 3), from the defect's image to the target
    arc: np.ndarray  # (N, 2); the points of the target's contour that the notch removes


def cut_notch(defect: Defect, opening: np.ndarray, target: Surface, rng: np.random.Generator) -> BlendedPatch | Failure:
    """Make one attempt to cut `defect`, whose `Defect.opening` is `opening`, at a random position of the outline."""
    placement = _sample_placement(defect, opening, target, rng)
    if placement is None:
        return Failure.NO_FIT
    return _composite_notch(defect, target, placement)


def _sample_placement(
    defect: Defect, opening: np.ndarray, target: Surface, rng: np.random.Generator
) -> _Placement | None:
    """Map the two ends of `opening` to two points of the target's contour, so that both outlines meet there."""
    contour = target.contour
    chord_length = float(np.linalg.norm(opening[-1] - opening[0])) * sample_scale(rng)
    max_point_count = min(round(_MAX_ARC_TO_CHORD_RATIO * chord_length) + 2, len(contour) // 2)
    if max_point_count < 2:
        return None
    # Both contours have the same orientation, so traversing the target's in reverse mirrors the notch.
    direction = int(rng.choice([-1, 1]))
    start_indices = rng.integers(len(contour), size=(_CANDIDATE_COUNT, 1))
    arcs = contour[(start_indices + direction * np.arange(max_point_count)) % len(contour)]  # (candidates, N, 2)
    spans_chord = np.linalg.norm(arcs - arcs[:, :1], axis=2) >= chord_length

    source_frame = _build_chord_frame(opening, 1)
    source_bulge = _compute_bulge(opening, source_frame)
    for candidate_index in np.flatnonzero(spans_chord.any(axis=1)):
        arc = arcs[candidate_index, : spans_chord[candidate_index].argmax() + 1]
        if target.is_on_border(arc).any():
            continue
        target_frame = _build_chord_frame(arc, direction)
        if abs(_compute_bulge(arc, target_frame) - source_bulge) <= _MAX_BULGE_DIFFERENCE:
            linear = target_frame @ np.linalg.inv(source_frame)
            return _Placement(build_affine_matrix(linear, opening[0], arc[0]), arc)
    return None


def _build_chord_frame(arc: np.ndarray, direction: int) -> np.ndarray:
    """Return the (2, 2) matrix whose columns are the chord of `arc` and a normal of the same length."""
    x, y = (arc[-1] - arc[0]).astype(float)
    return np.array([[x, -y * direction], [y, x * direction]])


def _compute_bulge(arc: np.ndarray, frame: np.ndarray) -> float:
    """Return the mean signed distance of `arc` from its chord, as a fraction of the chord's length."""
    normal = frame[:, 1]
    return float((arc.mean(axis=0) - arc[0]) @ normal / (normal @ normal))


def _composite_notch(defect: Defect, target: Surface, placement: _Placement) -> BlendedPatch | Failure:
    feather_width = max(round(_FEATHER_FRACTION * np.sqrt(defect.area)), _MIN_FEATHER_WIDTH)
    box = _compute_box(defect, placement, 3 * feather_width, target.pixels.shape)
    background = target.pixels[box]
    target_part = target.workpiece_mask[box]
    shape = target_part.shape
    image_transform = shift_transform(placement.transform, np.zeros(2), box)
    notch = warp_mask(defect.mask, shift_transform(placement.transform, defect.origin, box), shape)
    expected_area = defect.area * abs(np.linalg.det(placement.transform[:, :2]))

    # The cap is the target's material beyond the opening, which would otherwise close the notch.
    rows, columns = box
    hull = cv2.convexHull((placement.arc - (columns.start, rows.start)).astype(np.int32))
    cap = cv2.fillConvexPoly(np.zeros(shape, np.uint8), hull, 1).view(bool)
    if np.count_nonzero(notch & (target_part | cap)) < _MIN_ON_PART_FRACTION * expected_area:
        return Failure.NO_FIT
    source_part = warp_mask(defect.surface.workpiece_mask, image_transform, shape)
    mask = notch | (cap & target_part & ~source_part)

    distance = cv2.distanceTransform((~(notch | cap)).view(np.uint8), cv2.DIST_L2, 3)
    rim = (distance > 1) & (distance <= 2 * feather_width) & source_part
    shared_rim = rim & target_part
    shared_backdrop = (distance > 1) & (distance <= 3 * feather_width) & ~dilate(source_part | target_part, 2)
    if np.count_nonzero(shared_rim) <= _MIN_ON_PART_FRACTION * np.count_nonzero(rim) or not shared_backdrop.any():
        return Failure.NO_FIT

    source = warp_pixels(defect.surface.pixels, image_transform, shape)
    compute_gain = partial(_compute_color_gain, source, background)
    part_gain = compute_gain(shared_rim)
    backdrop_gain = compute_gain(shared_backdrop)
    if not (_MIN_GAIN <= part_gain.mean() <= _MAX_GAIN):
        return Failure.BRIGHTNESS_MISMATCH
    if not (_MIN_BACKDROP_GAIN <= backdrop_gain.mean() <= _MAX_BACKDROP_GAIN):
        return Failure.BRIGHTNESS_MISMATCH
    backdrop_weight = cv2.blur((~source_part).astype(np.float32), (3, 3))
    source = _mix_images(source * backdrop_gain, source * part_gain, backdrop_weight)

    alpha = _compute_alpha(distance, source_part, target_part, feather_width)
    blended = _mix_images(source, background.astype(np.float32), alpha)
    patch = BlendedPatch.from_float(blended, background.dtype, box, mask)
    if patch.compute_change(background) < _MIN_CONTRAST_RATIO * defect.contrast:
        return Failure.LOW_CONTRAST
    return patch


def _compute_box(defect: Defect, placement: _Placement, margin: int, target_shape: tuple[int, ...]) -> Box:
    points = np.concatenate([cv2.transform(defect.hull[None], placement.transform)[0], placement.arc])
    x, y, width, height = cv2.boundingRect(points.astype(np.float32))
    return pad_box(x, y, width, height, margin=margin, shape=target_shape)


def _compute_color_gain(source: np.ndarray, background: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return the (C,) gain that matches the median color of `source` in `region` to that of `background`."""
    rows, columns = np.nonzero(region)
    stride = len(rows) // 256 + 1
    points = (rows[::stride], columns[::stride])
    gain = (np.median(background[points], axis=0) + 1) / (np.median(source[points], axis=0).clip(0) + 1)
    return np.asarray(gain, np.float32)


def _compute_alpha(
    distance: np.ndarray, source_part: np.ndarray, target_part: np.ndarray, feather_width: int
) -> np.ndarray:
    """Return the source's opacity, given each pixel's `distance` from the removed region."""
    alpha = np.clip(1.25 - distance / (2 * feather_width), 0, 1)
    # Where only one image shows the part, a gradual transition would look like translucent material.
    alpha[target_part & ~source_part & (distance > 2)] = 0
    alpha[dilate(source_part, 2) & ~target_part] = 0  # dilated, to include the blurred edge of the source part
    return cv2.blur(alpha, (3, 3))


def _mix_images(first: np.ndarray, second: np.ndarray, first_weight: np.ndarray) -> np.ndarray:
    return np.asarray(second + first_weight[..., None] * (first - second))
