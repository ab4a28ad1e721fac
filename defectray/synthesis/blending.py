"""Blend a defect into a target image, and reject results that are implausible or invisible."""

from collections import Counter
from dataclasses import dataclass

import cv2
import numpy as np

from defectray.imaging.morphology import Box, dilate, pad_box
from defectray.synthesis.defect import (
    BLEND_DILATION,
    Defect,
    Surface,
    build_ring,
    compute_contrast,
    compute_surrounding_level,
)
from defectray.synthesis.notch import cut_notch
from defectray.synthesis.outcomes import Failure
from defectray.synthesis.patch import BlendedPatch, shift_transform, warp_mask, warp_pixels
from defectray.synthesis.placement import sample_transform
from defectray.synthesis.poisson import FreeSides, blend_gradients

_MARGIN = 12  # pixels around the defect, over which the Poisson correction decays
_SIDE_MULTIPLE = 8  # few distinct box sizes, so that the solver reuses its cached bases
_MIN_AREA_FRACTION = 0.6  # of the transformed mask, which the image border may clip
_MAX_WORKPIECE_MISMATCH_FRACTION = 0.15
_MIN_GAIN = 0.6
_MAX_GAIN = 2.5
_MAX_RELATIVE_GAIN = 1.7  # after division by the brightness ratio of the two images
_MIN_CONTRAST_RATIO = 0.85
# Fractions of the level around the defect.
_MIN_CHANGE = 0.02
_MAX_BLEEDING = 0.25


@dataclass
class BlendResult:
    pixels: np.ndarray  # (H, W, C), like the target
    mask: np.ndarray  # (H, W) bool


def blend_defect(
    defect: Defect,
    target: Surface,
    rng: np.random.Generator,
    max_attempts: int = 8,
    rejections: Counter[Failure] | None = None,
) -> BlendResult | None:
    """Blend `defect` into `target` under a random affine transform. Return None if every attempt is rejected.

    The reason for each rejected attempt is added to `rejections`.
    """
    for _ in range(max_attempts):
        patch = _attempt_blend(defect, target, rng)
        if isinstance(patch, BlendedPatch):
            result = BlendResult(target.pixels.copy(), np.zeros(target.pixels.shape[:2], bool))
            result.pixels[patch.box] = patch.pixels
            result.mask[patch.box] = patch.mask
            return result
        if rejections is not None:
            rejections[patch] += 1
    return None


def _attempt_blend(defect: Defect, target: Surface, rng: np.random.Generator) -> BlendedPatch | Failure:
    if defect.opening is not None:
        return cut_notch(defect, defect.opening, target, rng)
    transform = sample_transform(defect, target, rng)
    if transform is None:
        return Failure.NO_FIT
    return _screen_placement(defect, target, transform) or _blend_with_transform(defect, target, transform)


def _screen_placement(defect: Defect, target: Surface, transform: np.ndarray) -> Failure | None:
    """Estimate the workpiece and gain tests from a few points, at a cost independent of the defect's size."""
    points = cv2.transform(defect.probe_points[None], transform)[0]
    x, y = np.minimum(np.maximum(points, 0), target.size - 1).T
    if defect.outline_anchor is None and target.has_backdrop and not target.workpiece_mask[y, x].all():
        return Failure.NO_FIT
    samples = target.pixels[y, x]
    gain = (int(samples.sum()) / samples.size + 1) / defect.probe_level
    return None if _is_gain_plausible(gain, defect, target) else Failure.BRIGHTNESS_MISMATCH


def _blend_with_transform(defect: Defect, target: Surface, transform: np.ndarray) -> BlendedPatch | Failure:
    box = _compute_target_box(defect, transform, target.pixels.shape)
    background = target.pixels[box]
    if background.size == 0:
        return Failure.NO_FIT
    crop_transform = shift_transform(transform, defect.origin, box)
    mask = warp_mask(defect.mask, crop_transform, background.shape)
    if np.count_nonzero(mask) < _MIN_AREA_FRACTION * defect.area * abs(cv2.determinant(transform[:, :2])):
        return Failure.NO_FIT
    region = dilate(mask, BLEND_DILATION)
    if not _is_workpiece_aligned(defect, crop_transform, mask, region, target.workpiece_mask[box]):
        return Failure.NO_FIT

    ring = build_ring(mask)
    level = compute_surrounding_level(background, ring)
    gain = level / defect.surrounding_level
    if not _is_gain_plausible(gain, defect, target):
        return Failure.BRIGHTNESS_MISMATCH

    source = warp_pixels(defect.pixels, crop_transform, background.shape)
    source *= max(gain, 1.0)
    rows, columns = box
    height, width = target.pixels.shape[:2]
    free_sides = FreeSides(
        top=rows.start == 0, bottom=rows.stop == height, left=columns.start == 0, right=columns.stop == width
    )
    blended = blend_gradients(source, background, region, free_sides)
    patch = BlendedPatch.from_float(blended, background.dtype, box, mask)
    if patch.compute_change(background) < max(_MIN_CHANGE * level, 1.0):
        return Failure.LOW_CONTRAST
    if compute_contrast(patch.pixels, mask, ring) < _MIN_CONTRAST_RATIO * defect.contrast:
        return Failure.LOW_CONTRAST
    return Failure.BLEEDING if _has_bleeding(patch, background, region, level) else patch


def _compute_target_box(defect: Defect, transform: np.ndarray, target_shape: tuple[int, ...]) -> Box:
    hull = cv2.transform(defect.hull[None], transform)[0]
    x, y, width, height = cv2.boundingRect(np.maximum(hull, 0))
    rows, columns = pad_box(x, y, width, height, margin=_MARGIN, shape=target_shape)
    return _round_up_length(rows, target_shape[0]), _round_up_length(columns, target_shape[1])


def _round_up_length(interval: slice, limit: int) -> slice:
    """Extend `interval` within 0 and `limit` to a multiple of `_SIDE_MULTIPLE`, without reaching another border."""
    extension = (interval.start - interval.stop) % _SIDE_MULTIPLE
    if interval.start > 0 and interval.stop == limit:
        return slice(interval.start - extension, limit) if interval.start > extension else interval
    return slice(interval.start, interval.stop + extension) if interval.stop + extension < limit else interval


def _is_workpiece_aligned(
    defect: Defect, crop_transform: np.ndarray, mask: np.ndarray, region: np.ndarray, target_workpiece: np.ndarray
) -> bool:
    """Return whether the two workpiece masks agree around the defect. All masks are in the target's crop."""
    source_workpiece = defect.surface.workpiece_mask[defect.box]
    if source_workpiece.all() and target_workpiece.all():
        return True
    source_workpiece = warp_mask(source_workpiece, crop_transform, mask.shape)
    is_edge_defect = defect.outline_anchor is not None
    # A chip in the outline is segmented as background in its source image, so only its surroundings are compared.
    compared = region & ~mask if is_edge_defect else region
    mismatch_count = np.count_nonzero((source_workpiece != target_workpiece) & compared)
    if mismatch_count > _MAX_WORKPIECE_MISMATCH_FRACTION * np.count_nonzero(compared):
        return False
    return is_edge_defect or not (dilate(region, 1) & source_workpiece & ~target_workpiece).any()


def _is_gain_plausible(gain: float, defect: Defect, target: Surface) -> bool:
    """A `gain` out of range means that the target location is too dark, too bright or of another material."""
    brightness_ratio = target.brightness / defect.surface.brightness
    return _MIN_GAIN <= gain <= _MAX_GAIN and _MIN_GAIN <= gain / brightness_ratio <= _MAX_RELATIVE_GAIN


def _has_bleeding(patch: BlendedPatch, background: np.ndarray, region: np.ndarray, level: float) -> bool:
    """Detect changes outside `region`, which occur if it crosses an edge that only one of the images has."""
    max_change = cv2.norm(patch.pixels, background, cv2.NORM_INF, (~dilate(region, 1)).view(np.uint8))
    size_factor = 1 + np.sqrt(np.count_nonzero(patch.mask)) / 40  # the lighting varies more across a large defect
    return bool(max_change > _MAX_BLEEDING * size_factor * level)
