import cv2
import numpy as np
import pytest
from PIL import Image

from defectray.core.errors import UnreadableError
from defectray.imaging.decode import encode_png
from defectray.imaging.masks import read_mask, resize_mask
from image_helpers import GRAY_IMAGE, encode_image

DISK = cv2.circle(np.zeros((48, 64), np.uint8), (30, 20), 9, 1, -1)
ZEROS = np.zeros_like(DISK)


def build_palette_image(palette):
    image = Image.fromarray(DISK).convert("P")
    image.putpalette(palette)
    return image


MASK_FILES = {
    "0 and 1": encode_image(DISK, "PNG"),
    "0 and 255": encode_image(DISK * 255, "PNG"),
    "1-bit": encode_image(DISK.astype(bool), "PNG"),
    "16-bit": encode_image(DISK.astype(np.uint16), "PNG"),
    "palette": encode_image(build_palette_image([0, 0, 0, 128, 0, 0]), "PNG"),
    "black palette": encode_image(build_palette_image([0] * 6), "PNG"),
    "blurred": encode_image(cv2.GaussianBlur(DISK * 255, (0, 0), 0.8), "PNG"),
    "inverted 0 and 1": encode_image(1 - DISK, "PNG"),
    "black on white": encode_image(255 - DISK * 255, "PNG"),
    "red on white": encode_image(255 - np.dstack([ZEROS, DISK, DISK]) * 255, "PNG"),
    "black on transparent": encode_image(np.dstack([ZEROS, ZEROS, ZEROS, DISK * 255]), "PNG"),
    "JPEG": encode_image(DISK * 255, "JPEG"),
}


@pytest.mark.parametrize("encoding", MASK_FILES)
def test_common_encodings_give_the_same_mask(encoding):
    assert (read_mask(MASK_FILES[encoding], DISK.shape).foreground != DISK).sum() <= 4


def test_gray_levels_are_split_into_classes():
    levels = np.repeat(np.arange(13, dtype=np.uint8), 6)[None].repeat(40, 0)
    class_masks = read_mask(encode_png(levels), levels.shape).split_by_value()
    assert set(class_masks) == {str(level) for level in range(1, 13)}


def test_colors_are_split_into_classes_and_fringes_are_merged():
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[9:21, 9:21] = (0, 255, 0)  # remains as a one-pixel fringe
    pixels[10:20, 10:20] = (0, 0, 255)
    pixels[40, 5:50] = (255, 0, 0)
    class_masks = read_mask(encode_png(pixels), pixels.shape).split_by_value()
    assert {color: mask.sum() for color, mask in class_masks.items()} == {"#0000ff": 144, "#ff0000": 45}


def test_mask_of_another_size_is_rejected():
    with pytest.raises(UnreadableError, match="64x48 but its image is 10x10"):
        read_mask(encode_png(GRAY_IMAGE), (10, 10))


def test_photograph_is_rejected():
    with pytest.raises(UnreadableError, match="photograph"):
        read_mask(encode_png(GRAY_IMAGE), GRAY_IMAGE.shape)


def test_downscaling_preserves_a_thin_line():
    mask = np.zeros((900, 900), bool)
    mask[400, 100:800] = True
    mask[700:800, 700:800] = True
    assert resize_mask(mask, (96, 96))[40:45, 12:84].any(axis=0).all()
