"""Draw a prediction on its image."""

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from defectray.core.decisions import PASS, REJECT, REVIEW
from defectray.core.errors import InputError
from defectray.imaging.decode import decode_pages
from defectray.imaging.inputs import ImageInput, read_image_input
from defectray.imaging.overlay import build_overlay, estimate_white_level
from defectray.imaging.preprocess import convert_channels
from defectray.inference.prediction import MapAttachment, Prediction

_PLOT_SIZE = 800  # the longer side, in pixels
_CAPTION_HEIGHT = 28
_FONT_SIZE = 16
_BOX_MARGIN = 3  # keeps the outline off the defect
_DECISION_COLORS = {PASS: (0, 120, 60), REVIEW: (200, 110, 0), REJECT: (200, 0, 0)}


def plot_prediction(prediction: Prediction, attachment: MapAttachment, image: ImageInput) -> Image.Image:
    """Return an RGB image with a caption below it. A notebook displays it through its `_repr_png_`."""
    pixels = _read_page(image, attachment.page)
    height, width = pixels.shape[:2]
    scale = _PLOT_SIZE / max(height, width)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    brightened = np.atleast_3d(cv2.convertScaleAbs(resized, alpha=255 / estimate_white_level(pixels)))

    color = _DECISION_COLORS[prediction.decision]
    plot = Image.new("RGB", (size[0], size[1] + _CAPTION_HEIGHT), color)
    plot.paste(Image.fromarray(convert_channels(brightened, 3)))
    if attachment.anomaly_map.size > 1:  # a classifier's score has no location
        overlay = Image.fromarray(cv2.resize(build_overlay(attachment.anomaly_map, attachment.threshold), size))
        plot.paste(overlay, mask=overlay)

    draw = ImageDraw.Draw(plot)
    for region in prediction.regions or prediction.suspected_regions:
        if region.get("page") == attachment.page:
            top_left = (region["x0"] * scale - _BOX_MARGIN, region["y0"] * scale - _BOX_MARGIN)
            bottom_right = (region["x1"] * scale + _BOX_MARGIN, region["y1"] * scale + _BOX_MARGIN)
            draw.rectangle((top_left, bottom_right), outline=color, width=2)
    caption = f"{prediction.decision}: {prediction.suspected_label or prediction.label}, score {prediction.score:.2f}"
    draw.text((6, size[1] + _CAPTION_HEIGHT // 2), caption, "white", ImageFont.load_default(_FONT_SIZE), anchor="lm")
    return plot


def _read_page(image: ImageInput, page_number: int) -> np.ndarray:
    content = read_image_input(image)
    if isinstance(content, np.ndarray):
        return content
    for page in decode_pages(content):
        if page.number == page_number:
            return page.pixels
    raise InputError(f"The image has no page {page_number}. Pass the image that `predict` was given.")
