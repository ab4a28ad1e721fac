"""Convert mask images to boolean arrays, and split them into classes by gray level or color."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from defectray.core.errors import UnreadableError
from defectray.core.labels import GOOD
from defectray.imaging.decode import decode_image
from defectray.imaging.morphology import get_border_pixels
from defectray.imaging.orientation import apply_orientation, get_stored_shape, read_orientation

BackgroundColor = Literal["black", "white", ""]  # empty if a single mask does not determine it

_MAX_DISCRETE_LEVELS = 8
_MAX_CLASS_INDEX = 32
_MIN_GENERATED_LEVEL = 224  # `audit` and `balance` assign class levels downward from 255
_VOC_VOID_INDEX = 255  # Pascal VOC outlines each object with this palette entry
_VOC_VOID_COLOR = [224, 224, 192]
_FRINGE_WIDTH = 5
_MAX_COLOR_ERROR = 12  # per channel, between a mask and its legend
_MIN_LEGEND_COVERAGE = 0.9  # of a soft mask's pixels


@dataclass(frozen=True)
class Mask:
    foreground: np.ndarray  # (H, W) bool
    pixels: np.ndarray  # (H, W, C), as decoded
    is_soft: bool  # has intermediate levels, from interpolation or JPEG compression
    background: BackgroundColor
    legend_values: tuple[str, ...] = ()  # if set, `pixels` holds indices into it

    def split_by_value(self) -> dict[str, np.ndarray]:
        """Return one boolean mask per gray level ("255") or color ("#ff0000").

        A thin fringe of a different value is merged into the region that it borders.
        """
        if self.legend_values:
            indices = np.unique(self.pixels[self.foreground])
            return {self.legend_values[index]: self.pixels[..., 0] == index for index in indices}
        values = self.pixels[self.foreground].astype(np.int64)  # (N, C)
        is_color = bool((values != values[:, :1]).any())
        has_generated_levels = not is_color and bool(((values >= _MIN_GENERATED_LEVEL) & (values <= 255)).all())
        if is_color:
            if self.is_soft:
                values = np.where(2 * values > values.max(1, keepdims=True), 255, 0)
            codes = values @ (1 << 16, 1 << 8, 1)  # 0xRRGGBB
        elif self.is_soft and not has_generated_levels:
            codes = np.full(len(values), 255)
        else:
            codes = values[:, 0]

        unique_codes, code_indices = np.unique(codes, return_inverse=True)
        if len(unique_codes) > 1 and not has_generated_levels:
            code_indices = _merge_fringes(self.foreground, code_indices)

        class_masks = {}
        for code_index in np.unique(code_indices):
            code = unique_codes[code_index]
            class_mask = np.zeros_like(self.foreground)
            class_mask[self.foreground] = code_indices == code_index
            class_masks[f"#{code:06x}" if is_color else str(code)] = class_mask
        return class_masks


def read_mask(data: bytes, shape: tuple[int, ...], orientation: int = 1, white_mask_background: bool = False) -> Mask:
    """Decode and binarize the mask of an image that has the given decoded `shape` and EXIF `orientation`."""
    pixels = _decode_aligned_mask(data, shape, orientation)
    planes: np.ndarray = np.array(cv2.split(pixels))  # (C, H, W), which reduces faster than (H, W, C)
    channel_max = planes.max(axis=0).reshape(shape[:2])
    channel_min = planes.min(axis=0).reshape(shape[:2])
    max_level = int(channel_max.max())
    if max_level == 0 and not white_mask_background:
        return Mask(channel_max > 0, pixels, is_soft=False, background="")

    background = _detect_background(channel_min, channel_max, max_level)
    is_inverted = white_mask_background or background == "white"
    levels = max(max_level, 1) - channel_min if is_inverted else channel_max

    histogram = np.bincount(levels.ravel())
    max_level = len(histogram) - 1
    is_soft = int(np.count_nonzero(histogram)) > _MAX_DISCRETE_LEVELS and max_level > _MAX_CLASS_INDEX
    midtone_count = histogram[max_level // 8 + 1 : max_level - max_level // 8].sum()
    if is_soft and midtone_count > 0.4 * levels.size:
        raise UnreadableError("not_a_mask", "the mask looks like a photograph; a mask is black except on the defect")
    threshold = max_level // 2 if is_soft else 0
    return Mask(levels > threshold, pixels, is_soft, background)


def read_legend_mask(data: bytes, shape: tuple[int, ...], orientation: int, legend: Mapping[str, str]) -> Mask | None:
    """Decode a mask whose `legend` names its colors or levels. Return None if it has values that the legend lacks.

    Values named `GOOD` are background, whatever their color and area.
    """
    pixels = _decode_aligned_mask(data, shape, orientation)
    colors = np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.int64)
    codes, code_map, pixel_counts = np.unique(colors @ (1 << 32, 1 << 16, 1), return_inverse=True, return_counts=True)
    unique_colors = codes[:, None] >> (32, 16, 0) & 0xFFFF  # (code_count, 3)
    values = _match_colors(unique_colors, pixel_counts, legend) or _match_levels(unique_colors, data, legend)
    if values is None:
        return None
    legend_values, value_indices = np.unique(values, return_inverse=True)
    is_defect = np.array([legend.get(value, GOOD) != GOOD for value in legend_values])
    index_map = value_indices.astype(np.uint16)[code_map]  # (H, W)
    return Mask(is_defect[index_map], index_map[..., None], False, "", tuple(legend_values.tolist()))


def decode_mask_pixels(data: bytes) -> np.ndarray:
    """Decode to (H, W, C), with transparent pixels set to 0."""
    return _apply_alpha_and_palette(data, decode_image(data))


def is_binary_image(pixels: np.ndarray) -> bool:
    """Return whether nearly every pixel is black or at the maximum, as in a mask with soft edges."""
    histogram = np.bincount(pixels[::2, ::2].max(axis=2).ravel())
    margin = len(histogram) // 16 + 1
    extreme_count = histogram[:margin].sum() + histogram[-margin:].sum()
    has_both_extremes = len(histogram) > 1 and histogram[:margin].any()
    return bool(has_both_extremes and extreme_count > 0.98 * histogram.sum())


def is_mask_like(pixels: np.ndarray) -> bool:
    """Return whether the image is mostly black, with one or two other levels."""
    histogram = np.bincount(pixels[::2, ::2].max(axis=2).ravel())
    return bool(1 < np.count_nonzero(histogram) <= 3 and histogram[0] > 0.5 * histogram.sum())


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a boolean mask. Coverage is compared with its local maximum, so that thin defects are preserved."""
    if mask.shape == shape[:2]:
        return mask
    coverage = cv2.resize(mask.astype(np.float32), (shape[1], shape[0]), interpolation=cv2.INTER_AREA)
    return coverage > 0.25 * cv2.dilate(coverage, np.ones((3, 3), np.uint8))


def _match_colors(colors: np.ndarray, pixel_counts: np.ndarray, legend: Mapping[str, str]) -> list[str] | None:
    """Return the legend's value for each of `colors` (color_count, 3), or None if they are not its colors."""
    values = [value for value in legend if value.startswith("#")]
    if not values:
        return None
    if all(legend[value] != GOOD for value in values):  # the legend omits the background
        is_white = pixel_counts[colors.min(axis=1) > 240].sum() > pixel_counts[colors.max(axis=1) < 16].sum()
        values.append("#ffffff" if is_white else "#000000")
    errors = np.column_stack([np.abs(colors - list(bytes.fromhex(value[1:]))).max(axis=1) for value in values])
    is_gray = bool((colors == colors[:, :1]).all())
    is_match = errors.min(axis=1) <= (0 if is_gray else _MAX_COLOR_ERROR)  # gray levels may be class indices
    is_soft = not is_gray and len(colors) > _MAX_DISCRETE_LEVELS + len(values)
    if pixel_counts[is_match].sum() < (_MIN_LEGEND_COVERAGE if is_soft else 1) * pixel_counts.sum():
        return None
    # A blended edge takes the nearest color that the mask contains, so that it adds no class.
    present_indices = np.unique(errors[is_match].argmin(axis=1))
    if not is_match.all() and all(legend.get(values[index], GOOD) == GOOD for index in present_indices):
        return None
    return [values[index] for index in present_indices[errors[:, present_indices].argmin(axis=1)]]


def _match_levels(colors: np.ndarray, data: bytes, legend: Mapping[str, str]) -> list[str] | None:
    """Return the gray level, or else the palette index, of each of `colors`, if the legend names them all."""
    candidates = []
    if (colors == colors[:, :1]).all():
        candidates.append([str(level) for level in colors[:, 0]])
    if data.startswith(b"\x89PNG") and (palette := Image.open(io.BytesIO(data)).getpalette()):
        entries = [tuple(palette[start : start + 3]) for start in range(0, len(palette), 3)]
        index_by_color = {color: str(index) for index, color in reversed(list(enumerate(entries)))}
        candidates.append([index_by_color.get(tuple(color), "") for color in colors.tolist()])
    return next((values for values in candidates if all(value in legend for value in values)), None)


def _decode_aligned_mask(data: bytes, shape: tuple[int, ...], orientation: int) -> np.ndarray:
    """A mask without an orientation tag that matches the image's stored shape gets the image's `orientation`."""
    pixels = decode_mask_pixels(data)
    if orientation != 1 and read_orientation(data) == 1 and pixels.shape[:2] == get_stored_shape(shape, orientation):
        pixels = apply_orientation(pixels, orientation)
    if pixels.shape[:2] != shape[:2]:
        message = f"the mask is {pixels.shape[1]}x{pixels.shape[0]} but its image is {shape[1]}x{shape[0]}"
        raise UnreadableError("mask_size", message)
    return pixels


def _apply_alpha_and_palette(data: bytes, pixels: np.ndarray) -> np.ndarray:
    """Recover the annotations of a PNG that are stored in its alpha channel or palette indices."""
    if not data.startswith(b"\x89PNG"):
        return pixels
    image = Image.open(io.BytesIO(data))
    if (image.height, image.width) != pixels.shape[:2]:
        return pixels
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA"))[..., 3:]
        if alpha.min() == 0:
            is_opaque = alpha > alpha.max() // 2
            foreground = pixels if pixels[is_opaque[..., 0]].any() else np.uint8(255)
            return np.where(is_opaque, foreground, np.uint8(0))
    if image.mode == "P":
        indices = np.asarray(image)[..., None]
        if not pixels.any():  # an all-black palette
            return indices
        is_void = indices == _VOC_VOID_INDEX
        if is_void.any() and pixels[is_void[..., 0]][0].tolist() == _VOC_VOID_COLOR:
            return pixels * ~is_void
    return pixels


def _detect_background(channel_min: np.ndarray, channel_max: np.ndarray, max_level: int) -> BackgroundColor:
    tolerance = max_level // 8
    is_white = channel_min >= max_level - tolerance
    if _covers_border(is_white) and 0.8 < is_white.mean() < 1:
        return "white"
    if _covers_border(channel_max <= tolerance):
        return "black"
    return ""


def _covers_border(mask: np.ndarray) -> bool:
    return bool(get_border_pixels(mask).mean() > 0.9)


def _merge_fringes(foreground: np.ndarray, code_indices: np.ndarray) -> np.ndarray:
    """In each connected component, replace the codes that are thin everywhere with the most frequent code."""
    _, component_map = cv2.connectedComponents(foreground.view(np.uint8))
    component_ids = component_map[foreground]  # (N,), like code_indices
    code_map = np.zeros(foreground.shape, np.float32)
    code_map[foreground] = code_indices + 1
    kernel = np.ones((_FRINGE_WIDTH, _FRINGE_WIDTH), np.uint8)
    is_interior = cv2.morphologyEx(code_map, cv2.MORPH_GRADIENT, kernel)[foreground] == 0

    # Encode each (component, code) pair as one integer.
    code_count = code_indices.max() + 1
    pairs, pair_indices, pixel_counts = np.unique(
        component_ids * code_count + code_indices, return_inverse=True, return_counts=True
    )
    pairs_by_frequency = pairs[pixel_counts.argsort()]
    dominant_codes = np.zeros(component_ids.max() + 1, int)
    dominant_codes[pairs_by_frequency // code_count] = pairs_by_frequency % code_count  # the last assignment wins
    has_interior = np.isin(pair_indices, pair_indices[is_interior])
    return np.where(has_interior, code_indices, dominant_codes[component_ids])
