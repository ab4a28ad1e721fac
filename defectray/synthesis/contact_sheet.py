"""Render the contact sheet, which shows each example's source, mask, inpainted source and result."""

from collections.abc import Sequence
from itertools import batched

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from defectray.core.labels import GOOD
from defectray.imaging.morphology import Box, pad_box
from defectray.imaging.preprocess import convert_channels, convert_to_uint8
from defectray.synthesis.generator import SyntheticImage
from defectray.synthesis.inpainting import inpaint

_CELL_SIZE = 200
_CELL_PITCH = _CELL_SIZE + 4
_CAPTION_HEIGHT = 22
_FONT_SIZE = 13
_GUTTER_WIDTH = 22
_MIN_CROP_SIDE = 64


def render_strip(image: SyntheticImage, white_level: int) -> np.ndarray:
    """Return one RGB row of captioned views of `image`."""
    source = image.source_defect.surface.pixels
    source_mask = image.source_defect.build_image_mask()
    source_box = _compute_crop_box(source_mask)
    views = {
        "source": source[source_box],
        "mask": source_mask[source_box][..., None] * np.uint8(255),
        "repair": inpaint(source, source_mask)[source_box],
        "result": image.pixels[_compute_crop_box(image.mask)],
        "result, whole": image.pixels,
    }
    title = f"{image.label} ({image.method})" if image.label == GOOD else image.label
    font = ImageFont.load_default(_FONT_SIZE)
    strip = Image.new("RGB", (_CELL_PITCH * len(views), _CELL_SIZE + _CAPTION_HEIGHT), "white")
    for column, (view_name, view) in enumerate(views.items()):
        left = column * _CELL_PITCH
        strip.paste(_render_cell(view, white_level), (left, _CAPTION_HEIGHT))
        ImageDraw.Draw(strip).text((left, 4), f"{title}: {view_name}", "black", font)
    return np.asarray(strip)


def arrange_strips(strips: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange `strips` in two columns."""
    gutter = np.full((strips[0].shape[0], _GUTTER_WIDTH, 3), 255, np.uint8)
    if len(strips) % 2:
        strips = [*strips, np.full_like(strips[0], 255)]
    return np.vstack([np.hstack([left, gutter, right]) for left, right in batched(strips, 2, strict=True)])


def _render_cell(pixels: np.ndarray, white_level: int) -> Image.Image:
    scale = _CELL_SIZE / max(pixels.shape[:2])
    height = max(round(pixels.shape[0] * scale), 1)
    width = max(round(pixels.shape[1] * scale), 1)
    rgb = convert_channels(convert_to_uint8(pixels, white_level), 3)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return Image.fromarray(cv2.resize(rgb, (width, height), interpolation=interpolation))


def _compute_crop_box(mask: np.ndarray) -> Box:
    """Return a padded square centered on `mask`, clipped to the image."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    side = max(width, height, _MIN_CROP_SIDE)
    return pad_box(x - (side - width) // 2, y - (side - height) // 2, side, side, margin=side // 4, shape=mask.shape)
