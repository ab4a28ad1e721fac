"""Segment the workpiece, and a defect that has no mask, by iterative thresholding."""

import cv2
import numpy as np

from defectray.imaging.morphology import convert_to_gray, dilate, get_border_pixels

# Images are downscaled to these sides before segmentation.
_MAX_WORKPIECE_IMAGE_SIDE = 256
_MAX_DEFECT_IMAGE_SIDE = 640
_MAX_HOLE_FRACTION = 0.01  # of the image area
_MIN_WORKPIECE_FRACTION = 0.03
_MIN_COLORED_WORKPIECE_FRACTION = 0.1  # a smaller region of another color is more probably a stain
_MIN_CHROMA_SEPARATION = 0.1  # of the mean level


def compute_iterative_threshold(values: np.ndarray, tolerance: float = 1e-3) -> float:
    """Return the Ridler-Calvard threshold, which is the midpoint of the means of the two classes that it separates.

    Iteration stops when the threshold changes by at most `tolerance` times the range of `values`.
    """
    min_value = float(values.min())
    max_value = float(values.max())
    threshold = (min_value + max_value) / 2
    flat_values = values.astype(np.float64).ravel()
    total = float(flat_values.sum())
    while True:
        is_above = flat_values > threshold
        above_count = int(np.count_nonzero(is_above))
        if above_count in (0, values.size):
            return threshold
        above_total = float((flat_values * is_above).sum())
        previous_threshold = threshold
        threshold = (above_total / above_count + (total - above_total) / (values.size - above_count)) / 2
        if abs(threshold - previous_threshold) <= tolerance * (max_value - min_value):
            return threshold


def find_workpiece(image: np.ndarray) -> np.ndarray:
    """Return the mask of the workpiece. It is all True if the image has no distinct background."""
    downscaled = _downscale_image(image, _MAX_WORKPIECE_IMAGE_SIDE)
    workpiece = _segment_workpiece(convert_to_gray(downscaled), _MIN_WORKPIECE_FRACTION, min_separation=0)
    if workpiece is None and image.shape[2] == 3:  # glare and shadows on the backdrop change its chroma little
        min_separation = _MIN_CHROMA_SEPARATION * float(downscaled.mean())
        workpiece = _segment_workpiece(_project_chroma(downscaled), _MIN_COLORED_WORKPIECE_FRACTION, min_separation)
    if workpiece is None:
        return np.ones(image.shape[:2], bool)
    return _upscale_mask(_fill_small_holes(workpiece), image.shape)


def _segment_workpiece(levels: np.ndarray, min_fraction: float, min_separation: float) -> np.ndarray | None:
    """Threshold the (H, W) float32 `levels`. Return None unless they show a part on a uniform background."""
    levels = cv2.medianBlur(levels, 5)
    is_high = levels > compute_iterative_threshold(levels[::2, ::2])
    high_fraction = np.count_nonzero(is_high) / is_high.size
    if not _MIN_WORKPIECE_FRACTION < high_fraction < 1 - _MIN_WORKPIECE_FRACTION:
        return None

    # The background is the class that is overrepresented on the image border.
    workpiece = is_high if get_border_pixels(is_high).mean() < high_fraction else ~is_high
    background_mean, background_deviation = cv2.meanStdDev(levels, mask=(~workpiece).view(np.uint8))
    separation = abs(cv2.mean(levels, workpiece.view(np.uint8))[0] - background_mean.item())
    if separation < min_separation or background_deviation.item() > 0.25 * separation:
        return None
    if np.count_nonzero(workpiece) < min_fraction * workpiece.size:
        return None

    # Uneven lighting also gives two classes, but with no sharp edge between them.
    outline = dilate(workpiece, 1) & ~workpiece
    gradient = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    return workpiece if np.median(gradient[outline]) >= 0.5 * separation else None


def _project_chroma(image: np.ndarray) -> np.ndarray:
    """Return the (H, W) float32 first principal component of the colors, after subtracting each pixel's mean."""
    centering = np.eye(3, dtype=np.float32) - np.float32(1 / 3)
    colors = image.astype(np.float32)
    sampled_chroma = colors[::4, ::4].reshape(-1, 3) @ centering
    sampled_chroma -= sampled_chroma.mean(axis=0)
    _, eigenvectors = np.linalg.eigh(sampled_chroma.T @ sampled_chroma)
    return np.asarray(colors @ (centering @ eigenvectors[:, -1]))


def extract_mask(image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mask of the most salient region on the workpiece, and its salience relative to the texture."""
    downscaled = _downscale_image(image, _MAX_DEFECT_IMAGE_SIDE)
    workpiece = find_workpiece(downscaled)
    interior = ~dilate(~np.pad(workpiece, 1), 4)[1:-1, 1:-1]  # eroded, also from the image border
    if not interior.any():
        return np.zeros(image.shape[:2], bool), 0.0

    distance = _compute_background_distance(downscaled, interior)
    salience = _compute_salience(distance, interior)
    peak = np.unravel_index(salience.argmax(), salience.shape)

    threshold = compute_iterative_threshold(np.minimum(distance[interior], distance[peak]))
    foreground = distance > max(threshold, 0.5 * distance[peak])
    _, component_map = cv2.connectedComponents(dilate(foreground, 2).view(np.uint8))
    mask = foreground & (component_map == component_map[peak])
    return _upscale_mask(mask, image.shape), float(salience[peak])


def _compute_background_distance(image: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from the local median, which is insensitive to uneven lighting."""
    normalized = cv2.normalize(image, np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U).reshape(image.shape)
    normalized[~interior] = np.median(normalized[interior], axis=0)
    kernel_size = min(max(image.shape[:2]) // 12 * 2 + 3, 101)
    background = cv2.medianBlur(normalized, kernel_size).reshape(image.shape)
    residual = cv2.GaussianBlur(normalized.astype(np.float32) - background, (0, 0), 1.5).reshape(image.shape)
    for axis in (0, 1):  # remove texture and straight edges that span the image, which defects do not
        residual -= np.median(residual, axis=axis, keepdims=True)
    return np.linalg.norm(residual, axis=2) * interior


def _compute_salience(distance: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Normalize `distance` by the local noise level, to suppress rough and specular areas."""
    global_noise = float(np.median(distance[interior])) + 0.3
    clipped_distance = np.minimum(distance, 6 * global_noise)
    window = max(distance.shape) // 8 + 3
    local_noise = np.maximum(cv2.blur(clipped_distance, (window, 5)), cv2.blur(clipped_distance, (5, window)))
    return distance / (local_noise + global_noise)


def _downscale_image(image: np.ndarray, max_side: int) -> np.ndarray:
    scale = min(1.0, max_side / max(image.shape[:2]))
    height = max(round(image.shape[0] * scale), 1)
    width = max(round(image.shape[1] * scale), 1)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).reshape(height, width, -1)


def _upscale_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(mask.view(np.uint8) * np.uint8(255), (shape[1], shape[0])) > 127


def _fill_small_holes(mask: np.ndarray) -> np.ndarray:
    _, component_map, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8))
    is_small = stats[:, cv2.CC_STAT_AREA] < _MAX_HOLE_FRACTION * mask.size
    return mask | is_small[component_map.astype(np.intp)]
