"""Procedural defects of no specific class, which train a model to detect classes that its data lacks."""

import cv2
import numpy as np

_MIN_RMS_CHANGE = 0.12  # as a fraction of the image's brightness
_MIN_AREA = 12
_SHAPE_TYPES = ("stroke", "spots", "polygon", "blob")
_FILL_TYPES = ("noise", "displaced", "tint", "gain")


def draw_generic_defect(pixels: np.ndarray, brightness: float, rng: np.random.Generator) -> np.ndarray | None:
    """Draw a random defect in place on the square uint8 crop `pixels`, and return its mask.

    If the defect would be too small or too faint, return None and leave `pixels` unchanged.
    """
    mask = _sample_mask(len(pixels), rng)
    original = pixels.astype(np.float32)
    blur_sigma = rng.choice([0.5, 0.7, 1.5])
    alpha = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), blur_sigma)[..., None]
    composite = (original + alpha * (_sample_fill(original, rng) - original)).clip(0, 255)
    if mask.sum() < _MIN_AREA:
        return None
    rms_change = np.sqrt(np.mean((composite - original)[mask] ** 2))
    if rms_change < _MIN_RMS_CHANGE * brightness:
        return None
    pixels[:] = composite.round()
    return mask


def _sample_mask(side: int, rng: np.random.Generator) -> np.ndarray:
    canvas = np.zeros((side, side), np.uint8)
    center = rng.uniform(0.1, 0.9, 2) * side
    size = np.exp(rng.uniform(np.log(3), np.log(side / 3)))
    match _SHAPE_TYPES[rng.integers(len(_SHAPE_TYPES))]:
        case "stroke":
            _draw_stroke(canvas, center, size, rng)
        case "spots":
            _draw_spots(canvas, center, size, rng)
        case "polygon":
            _draw_polygon(canvas, center, size, rng, vertex_count=int(rng.integers(3, 7)))
        case "blob":
            _draw_polygon(canvas, center, size, rng, vertex_count=16)
    return canvas.view(bool)


def _draw_stroke(canvas: np.ndarray, center: np.ndarray, size: float, rng: np.random.Generator) -> None:
    start_angle = rng.uniform(0, 2 * np.pi)
    curvature = rng.uniform(0, 0.6)
    angles = start_angle + np.cumsum(rng.normal(0, curvature, 8))
    path = np.cumsum((2 + size / 3) * _compute_unit_vectors(angles), axis=0)
    points = (path - path.mean(0) + center).astype(np.int32)
    cv2.polylines(canvas, [points], isClosed=False, color=1, thickness=int(rng.integers(1, 5)))


def _draw_spots(canvas: np.ndarray, center: np.ndarray, size: float, rng: np.random.Generator) -> None:
    spot_count = rng.integers(3, 12)
    for x, y in rng.normal(center, size, (spot_count, 2)):
        cv2.circle(canvas, (int(x), int(y)), radius=int(rng.integers(1, 4)), color=1, thickness=cv2.FILLED)


def _draw_polygon(
    canvas: np.ndarray, center: np.ndarray, size: float, rng: np.random.Generator, vertex_count: int
) -> None:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 7)
    vertex_jitter = rng.normal(0, 0.25, (vertex_count, 1))
    axis_jitter = rng.uniform(-0.4, 0.4, 2)
    radii = size * np.exp(vertex_jitter + axis_jitter)  # (vertex_count, 2)
    cv2.fillPoly(canvas, [(center + radii * _compute_unit_vectors(angles)).astype(np.int32)], color=1)


def _compute_unit_vectors(angles: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _sample_fill(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a perturbed copy of `pixels`, which is composited inside the mask."""
    _, side, channel_count = pixels.shape
    gain = np.exp(rng.choice([-1.5, 1]) * rng.uniform(0.15, 0.6))
    match _FILL_TYPES[rng.integers(len(_FILL_TYPES))]:
        case "noise":
            grid_shape = rng.integers(side // 8, side, 2).tolist()
            noise_sigma = rng.uniform(0.15, 0.4)
            noise = cv2.resize(rng.normal(0, noise_sigma, grid_shape).astype(np.float32), (side, side))
            return pixels * gain ** rng.random() * (1 + noise[..., None])
        case "displaced":
            shift = rng.integers(side, size=2).tolist()
            return np.roll(np.rot90(pixels), shift, (0, 1)) * gain ** rng.random()
        case "tint" if channel_count > 1:
            return pixels * gain * np.exp(rng.normal(0, 0.3, channel_count))
        case _:
            return pixels * gain
