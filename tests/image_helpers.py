"""Test images for the imaging and synthesis tests."""

import io

import numpy as np
from PIL import Image

from defectray.data.demo_data import draw_part

COLOR_IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
GRAY_IMAGE = COLOR_IMAGE[..., :1].copy()
PIXEL_FORMATS = ("gray8", "color8", "gray16", "color12")


def encode_image(image, file_format, **options):
    """Encode an array or a Pillow image with Pillow, independently of the code under test."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def convert_pixel_format(gray, pixel_format):
    match pixel_format:
        case "gray8":
            return gray
        case "color8":
            return (gray * np.array([1.0, 0.8, 0.6])).astype(np.uint8)
        case "gray16":
            return gray.astype(np.uint16) * 257
        case "color12":
            return (gray * np.array([16, 12, 9])).astype(np.uint16)
    raise ValueError(f"pixel_format must be one of {PIXEL_FORMATS}, not {pixel_format!r}")


def render_part(label, seed, pixel_format="gray8"):
    """Return the pixels and the defect mask of one demo part."""
    views, mask = draw_part(label, seed)
    return convert_pixel_format(views[0], pixel_format), mask


def generate_texture(seed, shape=(120, 160)):
    return np.random.default_rng(seed).normal(140, 3, (*shape, 1)).astype(np.uint8)
