"""Remove defects from an image: thin ones by fast marching (Telea), thick ones by exemplar-based inpainting."""

import cv2
import numpy as np

from defectray.imaging.morphology import compute_thickness, convert_to_gray, dilate, split_components
from defectray.synthesis.criminisi import inpaint_with_exemplars
from defectray.synthesis.defect import Defect

_TELEA_RADIUS = 3
_MAX_TELEA_THICKNESS = 20  # fast marching blurs thicker holes
_MASK_DILATION = 2  # the soft edge of a defect extends beyond its mask
_CROP_MARGIN = _MASK_DILATION + 2 * _TELEA_RADIUS
_MAX_AREA_FRACTION = 0.12  # of the image; in larger holes, differently lit patches cause block artifacts
_MAX_SURROUNDING_VARIATION = 0.25  # standard deviation divided by mean


def inpaint(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `image` with `mask` inpainted."""
    inpainted = image.copy()
    thick_holes = np.zeros(mask.shape, bool)
    for box, component in split_components(mask, _CROP_MARGIN):
        if compute_thickness(component) > _MAX_TELEA_THICKNESS:
            thick_holes[box] |= dilate(component, _MASK_DILATION)
        else:  # on a crop, because the cost of `cv2.inpaint` is proportional to the image area
            _inpaint_by_fast_marching(inpainted[box], dilate(mask[box], _MASK_DILATION))
    if not thick_holes.any():
        return inpainted

    # All thick holes are filled in one call, so that no defect serves as an exemplar for another.
    exemplar_result = inpaint_with_exemplars(inpainted, thick_holes)
    if exemplar_result is not None:
        return exemplar_result
    _inpaint_by_fast_marching(inpainted, thick_holes)
    return inpainted


def can_inpaint_cleanly(defect: Defect) -> bool:
    """Return whether `defect` is small and has uniform surroundings. An edge that meets a hole may be distorted."""
    if defect.opening is not None:  # the intact outline is unknown
        return False
    ring = dilate(defect.mask, _MASK_DILATION + _TELEA_RADIUS) & ~dilate(defect.mask, _MASK_DILATION)
    levels = convert_to_gray(defect.pixels)[ring]
    is_small = defect.mask.sum() <= _MAX_AREA_FRACTION * defect.surface.size.prod()
    return bool(is_small and levels.size > 0 and levels.std() < _MAX_SURROUNDING_VARIATION * levels.mean())


def _inpaint_by_fast_marching(crop: np.ndarray, hole: np.ndarray) -> None:
    """Fill `hole` in `crop`, in place."""
    # OpenCV mishandles holes that touch the border. The hole is mirrored too, so that mirrored defects stay masked.
    padding = _TELEA_RADIUS + 1
    padded_hole = np.pad(hole, padding, mode="symmetric").view(np.uint8)
    planes = []
    for channel in range(crop.shape[2]):
        plane = np.pad(crop[..., channel], padding, mode="symmetric")
        # OpenCV still reads the outermost pixels as known, so the hole is initialized with the surrounding level.
        plane[padded_hole > 0] = plane.mean() if hole.all() else np.median(crop[..., channel][~hole])
        plane = cv2.inpaint(plane, padded_hole, _TELEA_RADIUS, cv2.INPAINT_TELEA)
        planes.append(plane[padding:-padding, padding:-padding])
    crop[hole] = np.stack(planes, axis=2)[hole]
