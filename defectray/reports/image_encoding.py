"""Encode pixels and anomaly maps as data URLs of a bounded length."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from defectray.imaging.decode import encode_png
from defectray.imaging.overlay import build_overlay, estimate_white_level

# Sizes are the length of the longer side, in pixels.
_MAX_OVERVIEW_SIZE = 2048
_MAX_OVERVIEW_PIXELS = 1_000_000
_MAX_PATCH_SIZE = 768
_CROP_SIZE = 160
_MIN_SIZE = 8

_MIN_CROPPED_BOX_SIZE = 48
_JPEG_QUALITY = 85
_OUTLINE_COLOR_BGR = (255, 220, 0)

type Box = tuple[int, int, int, int]  # x0, y0, x1, y1


@dataclass(frozen=True)
class Layer:
    """An encoded image, and the rectangle of the original that it covers."""

    url: str
    x: int
    y: int
    width: int
    height: int
    is_native: bool  # it has the original's resolution


def render_overview(pixels: np.ndarray, max_bytes: int, mask: np.ndarray | None = None) -> Layer:
    """Encode all of `pixels` (H, W, C), downscaled if necessary, and outline `mask` (H, W)."""
    height, width = pixels.shape[:2]
    white_level = estimate_white_level(pixels)
    native_size = max(height, width)
    scale = min(1, math.sqrt(_MAX_OVERVIEW_PIXELS / (height * width)), _MAX_OVERVIEW_SIZE / native_size)
    url, size = _encode_within_limit(
        lambda size: _render_jpeg(pixels, size, white_level, mask), round(native_size * scale), max_bytes
    )
    return Layer(url, 0, 0, width, height, is_native=size == native_size)


def render_patch(pixels: np.ndarray, box: Box, max_bytes: int, mask: np.ndarray | None = None) -> Layer:
    """Encode a window around the center of `box`, at native resolution. `max_bytes` limits the window's size."""
    white_level = estimate_white_level(pixels)

    def render_window(size: int) -> str:
        x0, y0, x1, y1 = _center_window(box, size, *pixels.shape[:2])
        window_mask = None if mask is None else mask[y0:y1, x0:x1]
        return _render_jpeg(pixels[y0:y1, x0:x1], max(x1 - x0, y1 - y0), white_level, window_mask)

    url, size = _encode_within_limit(render_window, _MAX_PATCH_SIZE, max_bytes)
    x0, y0, x1, y1 = _center_window(box, size, *pixels.shape[:2])
    return Layer(url, x0, y0, x1 - x0, y1 - y0, is_native=True)


def render_crop(pixels: np.ndarray, x0: int, y0: int, x1: int, y1: int) -> str:
    """Render the crop window of a box, at the brightness of the whole image."""
    left, top, right, bottom = compute_crop_window((x0, y0, x1, y1), *pixels.shape[:2])
    return _render_jpeg(pixels[top:bottom, left:right], _CROP_SIZE, estimate_white_level(pixels))


def compute_crop_window(box: Box, height: int, width: int) -> Box:
    """Return a square around `box`, 1.5 times its longer side, clipped to the image."""
    x0, y0, x1, y1 = box
    return _center_window(box, max(x1 - x0, y1 - y0, _MIN_CROPPED_BOX_SIZE) * 3 // 2, height, width)


def render_overlay(anomaly_map: np.ndarray, threshold: float, max_bytes: int) -> str:
    """Render a translucent PNG that is yellow near `threshold` and red above it."""
    overlay = build_overlay(anomaly_map, threshold)
    return _encode_within_limit(lambda size: _render_png(overlay, size), max(overlay.shape[:2]), max_bytes)[0]


def _encode_within_limit(encode: Callable[[int], str], size: int, max_bytes: int) -> tuple[str, int]:
    """Reduce `size` until `encode(size)` fits in `max_bytes`. Return the URL and its size."""
    url = encode(size)
    while len(url) > max_bytes and size > _MIN_SIZE:
        size = max(int(0.9 * size * math.sqrt(max_bytes / len(url))), _MIN_SIZE)
        url = encode(size)
    return url, size


def _center_window(box: Box, size: int, height: int, width: int) -> Box:
    x0, y0, x1, y1 = box
    left = max(min((x0 + x1 - size) // 2, width - size), 0)
    top = max(min((y0 + y1 - size) // 2, height - size), 0)
    return left, top, min(left + size, width), min(top + size, height)


def _render_jpeg(pixels: np.ndarray, size: int, white_level: float, mask: np.ndarray | None = None) -> str:
    """Resize `pixels` (H, W, C) to `size` on the longer side, scale `white_level` to 255, and outline `mask` (H, W)."""
    height, width, channels = pixels.shape
    scale = size / max(height, width)
    output_size = (max(round(width * scale), 1), max(round(height * scale), 1))
    resized = cv2.resize(pixels, output_size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    brightened = cv2.convertScaleAbs(resized, alpha=255 / white_level)
    bgr = cv2.cvtColor(brightened, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_RGB2BGR)
    if mask is not None:
        resized_mask = cv2.resize(mask.astype(np.float32), output_size, interpolation=cv2.INTER_AREA) > 0
        # Dilated, so that the outline does not cover the defect.
        dilated_mask = cv2.dilate(resized_mask.view(np.uint8), np.ones((11, 11), np.uint8))
        contours, _ = cv2.findContours(dilated_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(bgr, contours, -1, _OUTLINE_COLOR_BGR, thickness=2 if size > 512 else 1)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1])
    return _build_data_url("image/jpeg", encoded.tobytes())


def _render_png(overlay: np.ndarray, size: int) -> str:
    stride = math.ceil(max(overlay.shape[:2]) / size)
    pooled = cv2.dilate(overlay, np.ones((stride, stride), np.uint8))[::stride, ::stride]  # preserves every peak
    return _build_data_url("image/png", encode_png(cv2.cvtColor(pooled, cv2.COLOR_RGBA2BGRA)))


def _build_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
