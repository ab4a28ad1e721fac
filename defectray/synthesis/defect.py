"""A defect cropped from its image, with the geometry that placement and blending need."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from defectray.imaging.morphology import Box, compute_thickness, convert_to_gray, dilate, split_components
from defectray.imaging.thresholding import find_workpiece

# Pixels around the mask that are also blended, because the gradients of a thin crack lie beside its mask.
BLEND_DILATION = 3

_CROP_MARGIN = 12
_MIN_RELATIVE_AREA = 0.1  # of the largest component in the same mask
_MAX_THIN_DEFECT_THICKNESS = 10
_MAX_ISOTROPIC_COHERENCE = 0.25
BORDER_FRACTION = 0.04  # a defect within this fraction of the image side touches the border
_PROBE_POINT_COUNT = 64
_MIN_NOTCH_BACKDROP_FRACTION = 0.5  # of the mask
_MIN_OPENING_WIDTH = 6
_OPENING_DILATION = 2  # a hand-drawn mask may end just short of the outline


@dataclass
class Surface:
    """A source or target image, with lazily computed properties of its workpiece."""

    pixels: np.ndarray  # (H, W, C)
    defect_mask: np.ndarray | None = None

    @cached_property
    def size(self) -> np.ndarray:
        """The (width, height) of the image."""
        height, width = self.pixels.shape[:2]
        return np.array([width, height])

    @cached_property
    def workpiece_mask(self) -> np.ndarray:
        workpiece = find_workpiece(self.pixels)
        # A large defect on a surface that fills the image is segmented like a part on a backdrop.
        if self.defect_mask is not None and 2 * np.count_nonzero(workpiece & self.defect_mask) > np.count_nonzero(
            workpiece
        ):
            return np.ones_like(workpiece)
        return workpiece

    @cached_property
    def has_backdrop(self) -> bool:
        return not self.workpiece_mask.all()

    @cached_property
    def workpiece_extent(self) -> np.ndarray:
        """The inclusive bounds [[left, top], [right, bottom]] of the workpiece."""
        return _compute_extent(self.workpiece_mask)

    @cached_property
    def brightness(self) -> float:
        """The median gray level of the workpiece, plus 1 so that it is a safe divisor."""
        stride = max(4, round(np.sqrt(self.size.prod()) / 64))
        levels = convert_to_gray(self.pixels[::stride, ::stride])[self.workpiece_mask[::stride, ::stride]]
        return float(np.median(levels)) + 1 if levels.size else 1.0

    @cached_property
    def outline(self) -> np.ndarray:
        """The (N, 2) x, y coordinates of the workpiece's boundary pixels."""
        if not self.has_backdrop:
            return np.empty((0, 2), int)
        return _find_points(self.workpiece_mask & dilate(~self.workpiece_mask, 1))

    @cached_property
    def contour(self) -> np.ndarray:
        """The (N, 2) x, y coordinates, in order, of the largest part's outer boundary. Empty without a backdrop."""
        contours = _find_outer_contours(self.workpiece_mask) if self.has_backdrop else []
        return max(contours, key=cv2.contourArea, default=np.empty((0, 2), np.int32))

    def is_on_border(self, points: np.ndarray) -> np.ndarray:
        """Return, for each of the (N, 2) x, y `points`, whether it is in an outermost row or column of the image."""
        return np.asarray(((points <= 0) | (points >= self.size - 1)).any(axis=1))

    def compute_normal_angle(self, point: np.ndarray) -> float:
        """Return the angle, in degrees, of the outline's inward normal at `point`."""
        x, y = point
        radius = max(6, min(self.workpiece_mask.shape) // 25)
        window = self.workpiece_mask[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
        window_center = (np.array(window.shape) - 1) / 2
        offset_y, offset_x = np.argwhere(window).mean(axis=0) - window_center
        return float(np.degrees(np.arctan2(offset_y, offset_x)))


@dataclass
class Defect:
    surface: Surface
    box: Box
    mask: np.ndarray  # cropped to `box`

    @property
    def pixels(self) -> np.ndarray:
        return self.surface.pixels[self.box]

    @property
    def origin(self) -> np.ndarray:
        """The x, y of the top left corner of `box`."""
        rows, columns = self.box
        return np.array([columns.start, rows.start])

    @cached_property
    def extent(self) -> np.ndarray:
        """The inclusive bounds [[left, top], [right, bottom]] of the mask, in image coordinates."""
        return _compute_extent(self.mask) + self.origin

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    @cached_property
    def hull(self) -> np.ndarray:
        """The (N, 2) float32 x, y image coordinates of the mask's convex hull."""
        hull = cv2.convexHull(np.concatenate(_find_outer_contours(self.mask)))
        return (hull.reshape(-1, 2) + self.origin).astype(np.float32)

    @cached_property
    def border_distances(self) -> np.ndarray:
        """The distances [[left, top], [right, bottom]] of the mask from the image's borders."""
        top_left, bottom_right = self.extent
        return np.stack([top_left, self.surface.size - 1 - bottom_right])

    @cached_property
    def touches_border(self) -> np.ndarray:
        """Booleans with the layout of `border_distances`."""
        return np.asarray(self.border_distances <= np.maximum(BORDER_FRACTION * self.surface.size, 2))

    @cached_property
    def ring(self) -> np.ndarray:
        return build_ring(self.mask)

    @cached_property
    def probe_points(self) -> np.ndarray:
        """The (N, 2) x, y image coordinates of a sample of the pixels around the mask."""
        points = _find_points(self.ring & dilate(self.mask, BLEND_DILATION))
        return (points[:: len(points) // _PROBE_POINT_COUNT + 1] + self.origin).astype(np.int32)

    @cached_property
    def probe_level(self) -> float:
        """The mean level at `probe_points`, plus 1 so that it is a safe divisor."""
        x, y = self.probe_points.T
        return float(self.surface.pixels[y, x].mean()) + 1

    @cached_property
    def contrast(self) -> float:
        return compute_contrast(self.pixels, self.mask, self.ring)

    @cached_property
    def surrounding_level(self) -> float:
        return compute_surrounding_level(self.pixels, self.ring)

    @cached_property
    def outline_anchor(self) -> np.ndarray | None:
        """The nearest point of the workpiece's outline if the defect touches the outline, else None."""
        if not self.surface.has_backdrop:
            return None
        is_interior = self.surface.workpiece_mask[self.box][dilate(self.mask, BLEND_DILATION + 1)].all()
        if is_interior or len(self.surface.outline) == 0:
            return None
        distances = np.linalg.norm(self.surface.outline - self.extent.mean(axis=0), axis=1)
        return self.surface.outline[distances.argmin()]

    @cached_property
    def opening(self) -> np.ndarray | None:
        """If the defect is a notch, the (N, 2) x, y points, in contour order, where it opens to the backdrop."""
        if not self.surface.has_backdrop:
            return None
        workpiece = self.surface.workpiece_mask
        backdrop_area = np.count_nonzero(self.mask & ~workpiece[self.box])
        if backdrop_area < _MIN_NOTCH_BACKDROP_FRACTION * self.area or self.border_distances.min() <= _OPENING_DILATION:
            return None
        opening = _find_opening(workpiece, self.build_image_mask(), self.area)
        if len(opening) == 0 or np.linalg.norm(opening[-1] - opening[0]) < _MIN_OPENING_WIDTH:
            return None
        return opening

    @cached_property
    def is_rotatable(self) -> bool:
        """False if the defect includes directional texture, which rotation would misalign with the target's."""
        if compute_thickness(self.mask) <= _MAX_THIN_DEFECT_THICKNESS:
            return True
        gray = convert_to_gray(self.pixels)
        gradient_x = cv2.Sobel(gray, cv2.CV_32F, 1, 0)
        gradient_y = cv2.Sobel(gray, cv2.CV_32F, 0, 1)
        surroundings = (~dilate(self.mask, BLEND_DILATION)).view(np.uint8)
        # The structure tensor's eigenvalues differ if the gradients share a direction.
        xx = cv2.mean(gradient_x * gradient_x, surroundings)[0]
        yy = cv2.mean(gradient_y * gradient_y, surroundings)[0]
        xy = cv2.mean(gradient_x * gradient_y, surroundings)[0]
        return bool(np.hypot(xx - yy, 2 * xy) < _MAX_ISOTROPIC_COHERENCE * (xx + yy))

    def build_image_mask(self) -> np.ndarray:
        """Return the mask at the size of the whole image."""
        image_mask = np.zeros(self.surface.pixels.shape[:2], bool)
        image_mask[self.box] = self.mask
        return image_mask


def extract_defects(surface: Surface, mask: np.ndarray) -> list[Defect]:
    """Return one defect per component of `mask`, except components that are much smaller than the largest."""
    components = split_components(mask, _CROP_MARGIN)
    defects = [Defect(surface, box, component) for box, component in components]
    min_area = _MIN_RELATIVE_AREA * max((defect.area for defect in defects), default=0)
    return [defect for defect in defects if defect.area >= min_area]


def build_ring(mask: np.ndarray) -> np.ndarray:
    """Return the pixels around `mask` that represent its surroundings, or `mask` if there are none."""
    ring = dilate(mask, BLEND_DILATION + 3) & ~dilate(mask, 1)
    return ring if ring.any() else mask


def compute_surrounding_level(pixels: np.ndarray, ring: np.ndarray) -> float:
    """Return the mean level in `ring`, plus 1 so that it is a safe divisor."""
    return float(_compute_mean_color(pixels, ring).mean()) + 1


def compute_contrast(pixels: np.ndarray, mask: np.ndarray, ring: np.ndarray | None = None) -> float:
    """Return the RMS difference between the pixels in `mask` and the mean color in `ring`, by default around it."""
    surrounding_color = _compute_mean_color(pixels, build_ring(mask) if ring is None else ring)
    mean, deviation = cv2.meanStdDev(pixels, mask=mask.view(np.uint8))
    return float(np.sqrt(np.mean((mean.ravel() - surrounding_color) ** 2 + deviation.ravel() ** 2)))


def _compute_mean_color(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.array(cv2.mean(pixels, mask.view(np.uint8))[: pixels.shape[2]])


def _compute_extent(mask: np.ndarray) -> np.ndarray:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.array([[x, y], [x + width - 1, y + height - 1]])


def _find_points(mask: np.ndarray) -> np.ndarray:
    """Return the (N, 2) x, y coordinates of the True pixels."""
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return np.column_stack([columns, rows])


def _find_outer_contours(mask: np.ndarray) -> list[np.ndarray]:
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return [contour.reshape(-1, 2) for contour in contours]


def _find_opening(workpiece: np.ndarray, mask: np.ndarray, mask_area: int) -> np.ndarray:
    """Return the longest run of points that `mask` contributes to the contour of the intact part."""
    # Closing bridges dark inclusions beside the notch, which are segmented as backdrop and would lengthen the run.
    side = 2 * round(np.sqrt(mask_area) / 8) + 1
    kernel = np.ones((side, side), np.uint8)
    intact_part = cv2.morphologyEx((workpiece | mask).view(np.uint8), cv2.MORPH_CLOSE, kernel)
    contour = max(_find_outer_contours(intact_part.view(bool)), key=cv2.contourArea)
    x, y = contour.T
    is_open = dilate(mask, _OPENING_DILATION)[y, x] & ~workpiece[y, x]
    first_closed_index = int(is_open.argmin())
    open_indices = np.flatnonzero(np.roll(is_open, -first_closed_index))
    runs = np.split(open_indices, np.flatnonzero(np.diff(open_indices) > side) + 1)
    run = max(runs, key=len)
    if len(run) == 0:
        return contour[:0]
    return np.roll(contour, -first_closed_index, axis=0)[run[0] : run[-1] + 1]
