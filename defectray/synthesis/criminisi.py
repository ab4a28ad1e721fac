"""Exemplar-based inpainting (Criminisi, Pérez and Toyama): copy patches into a hole, continuing edges first."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from defectray.imaging.morphology import Box, compute_bounding_box, convert_to_gray

Point = tuple[int, int]  # y, x

_PATCH_RADIUS_IN_SAMPLES = 4
_MAX_HOLE_AREA_AT_STRIDE_1 = 30_000
_MAX_EXEMPLARS = 2500
_SEARCH_MARGIN_IN_RADII = 12
_MIN_DATA_TERM = 0.02  # so that confidence still determines the fill order on a uniform surface
# A pixel error of this fraction of the brightness costs as much as a distance of one search margin.
_DISTANCE_WEIGHT = 0.02


def inpaint_with_exemplars(image: np.ndarray, hole: np.ndarray) -> np.ndarray | None:
    """Return a copy of `image` with `hole` filled, or None if no complete patch lies outside the hole.

    The patch size grows with the hole, and patches are compared at 9 x 9 samples, which bounds the cost.
    """
    stride = int(np.ceil(np.sqrt(hole.sum() / _MAX_HOLE_AREA_AT_STRIDE_1)))
    radius = _PATCH_RADIUS_IN_SAMPLES * stride
    box = compute_bounding_box(hole, _SEARCH_MARGIN_IN_RADII * radius)
    state = _InpaintingState(image[box], hole[box], radius)
    centers = _sample_exemplar_centers(state)
    if len(centers) == 0:
        return None

    matcher = _ExemplarMatcher(state, centers, stride)
    while (target := state.find_next_target()) is not None:
        state.copy_patch(matcher.find_best_exemplar(target), target)
    inpainted = image.copy()
    inpainted[box] = state.pixels[state.unpadded_box]
    return inpainted


class _InpaintingState:
    """The pixels around a hole and the priorities on its fill front. The padding is neither known nor hole."""

    def __init__(self, pixels: np.ndarray, hole: np.ndarray, radius: int) -> None:
        padding = 4 * radius
        self.radius = radius
        self.unpadded_box = np.s_[padding:-padding, padding:-padding]
        self.pixels = np.pad(pixels.astype(np.float32), [(padding, padding), (padding, padding), (0, 0)])
        self.known = np.pad(~hole, padding)
        self._hole = np.pad(hole, padding)
        self._confidence = self.known.astype(np.float32)
        self._priority = np.full(self._hole.shape, -1, np.float32)  # negative outside the fill front
        brightness = 0 if hole.all() else float(pixels[~hole].mean())
        self._gradient_scale = 8 * max(brightness, 1)  # 8 is the gain of the Sobel filter
        self._update_priorities(np.s_[:, :], context=1)

    def find_next_target(self) -> Point | None:
        """Return the pixel of the fill front with the highest priority, or None if the hole is filled."""
        y, x = divmod(int(self._priority.argmax()), self._hole.shape[1])
        return (y, x) if self._priority[y, x] >= 0 else None

    def copy_patch(self, source: Point, target: Point) -> None:
        """Fill the missing pixels of the patch at `target` from the patch at `source`."""
        source_box = _get_patch_box(source, self.radius)
        target_box = _get_patch_box(target, self.radius)
        missing = self._hole[target_box].copy()
        self.pixels[target_box][missing] = self.pixels[source_box][missing]
        self._confidence[target_box][missing] = self._confidence[target_box].mean()
        self.known[target_box][missing] = True
        self._hole[target_box] = False
        self._update_priorities(_get_patch_box(target, 3 * self.radius), context=self.radius)

    def _update_priorities(self, box: Box, context: int) -> None:
        """Set the priority to confidence times data term in `box`, except in its outer `context` pixels."""
        known = self.known[box].view(np.uint8)
        kernel = np.ones((3, 3), np.uint8)
        gray = convert_to_gray(self.pixels[box])

        # Gradients are valid only at some distance from the fill front, so blurring extends them to it.
        has_gradient = cv2.erode(known, kernel)
        gradient_x = cv2.blur(cv2.Sobel(gray, -1, 1, 0) * has_gradient, (5, 5))
        gradient_y = cv2.blur(cv2.Sobel(gray, -1, 0, 1) * has_gradient, (5, 5))
        normal_x = cv2.Sobel(known, cv2.CV_32F, 1, 0)
        normal_y = cv2.Sobel(known, cv2.CV_32F, 0, 1)
        normal_length = np.hypot(normal_x, normal_y) + 1e-3
        data_term = np.abs(gradient_y * normal_x - gradient_x * normal_y) / (normal_length * self._gradient_scale)

        patch_side = 2 * self.radius + 1
        confidence = cv2.blur(self._confidence[box], (patch_side, patch_side)).clip(0)
        fill_front = self._hole[box] & cv2.dilate(known, kernel).view(bool)
        priority = np.where(fill_front, confidence * (_MIN_DATA_TERM + 5 * data_term), -1)
        interior = np.s_[context:-context, context:-context]
        self._priority[box][interior] = priority[interior]


class _ExemplarMatcher:
    """Find the exemplar that minimizes the squared error on a patch's known pixels, plus a distance penalty.

    With both squares expanded and their constant terms dropped, one matrix-vector product gives all costs.
    """

    def __init__(self, state: _InpaintingState, centers: np.ndarray, stride: int) -> None:
        self._state = state
        self._centers = centers  # (N, 2)
        self._stride = stride
        patch_side = 2 * state.radius + 1
        # A view indexed by the top left corner, which therefore reflects later changes to `state.pixels`.
        patches = sliding_window_view(state.pixels, (patch_side, patch_side), axis=(0, 1))
        self._patches = patches[..., ::stride, ::stride]  # (H', W', C, 9, 9)
        self._brightness = float(state.pixels[state.known].mean())
        self._mean_center = centers.mean(0)
        self._position_scale = _DISTANCE_WEIGHT * self._brightness / (_SEARCH_MARGIN_IN_RADII * state.radius)

        tops, lefts = (centers - state.radius).T
        values = (self._patches[tops, lefts] - self._brightness).reshape(len(centers), -1)  # (N, C * 81)
        positions = (centers - self._mean_center) * self._position_scale  # (N, 2)
        self._features = np.column_stack([values**2, values, np.square(positions).sum(1), positions]).astype(np.float32)

    def find_best_exemplar(self, target: Point) -> Point:
        y, x = target
        radius = self._state.radius
        channel_count = self._state.pixels.shape[2]
        known = self._state.known[_get_patch_box(target, radius)][:: self._stride, :: self._stride]
        weights = np.tile(known.ravel(), channel_count).astype(np.float32)
        values = (self._patches[y - radius, x - radius].ravel() - self._brightness) * weights
        known_count = weights.sum().clip(1)
        position_term = -2 * known_count * self._position_scale * (target - self._mean_center)
        query = np.concatenate([weights, -2 * values, [known_count], position_term], dtype=np.float32)
        best_y, best_x = self._centers[(self._features @ query).argmin()]
        return best_y, best_x


def _get_patch_box(center: Point, radius: int) -> Box:
    y, x = center
    return np.s_[y - radius : y + radius + 1, x - radius : x + radius + 1]


def _sample_exemplar_centers(state: _InpaintingState) -> np.ndarray:
    """Return the (N, 2) y, x centers of a deterministic sample of the fully known patches."""
    patch_side = 2 * state.radius + 1
    is_fully_known = cv2.erode(state.known.view(np.uint8), np.ones((patch_side, patch_side), np.uint8)).view(bool)
    centers = np.argwhere(is_fully_known)
    return centers[np.random.default_rng(0).permutation(len(centers))[:_MAX_EXEMPLARS]]
