"""Images of a generated product, and a model with a product check for them that needs no training."""

import cv2
import numpy as np
import onnx

from defectray.evaluation.calibration import Calibration
from defectray.imaging.preprocess import Preprocessing, convert_channels
from defectray.inference.artifact import ModelArtifact, ModelPackage, save_package
from defectray.inference.input_range import InputRange
from defectray.inference.predictor import resize_pixels
from defectray.inference.product_check import describe_image
from defectray.inference.product_check_fitting import compute_stained_features, fit_product_check

HEIGHT = 200
WIDTH = 280
PREPROCESSING = Preprocessing(96**2, 1)
THRESHOLD = 0.0
REVIEW_THRESHOLD = -30.0

# A cell's score is 60 minus its mean. A white cell makes `{faulty_output}` NaN, as the square root of a negative value.
_NETWORK = """
<ir_version: 8, opset_import: ["" : 18]>
network (uint8[1, height, width, 1] images) => (float[1, h, w] heat, float[1, 1, h, w] classes)
<float offset = {{60}}, float limit = {{254}}, float zero = {{0}}, int64[1] axes = {{1}}>
{{
    pixels = Cast <to = 1> (images)
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    cells = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (planes)
    scores = Sub (offset, cells)
    headroom = Sub (limit, cells)
    root = Sqrt (headroom)
    fault = Mul (root, zero)
    faulty = Add (scores, fault)
    classes = Identity ({classes})
    heat = Squeeze ({heat}, axes)
}}
"""


def draw_product(seed, height=HEIGHT, width=WIDTH, grain=(9.0, 1.5), tint=None):
    """A brushed surface under varying exposure. `grain` is the horizontal and vertical blur of its noise."""
    rng = np.random.default_rng(seed)
    noise = cv2.GaussianBlur(rng.normal(0, 1, (height, width)), (0, 0), grain[0], sigmaY=grain[1])
    pixels = np.atleast_3d(rng.uniform(130, 160) * (1 + 0.08 * noise / noise.std()))
    return (pixels if tint is None else pixels * tint).astype(np.uint8)


def draw_spot(pixels, value):
    pixels = pixels.copy()
    pixels[60:110, 100:150] = value
    return pixels


def draw_empty_belt():
    squared_radius = np.linspace(-1, 1, HEIGHT)[:, None] ** 2 + np.linspace(-1, 1, WIDTH) ** 2
    return np.atleast_3d(np.random.default_rng(0).normal(150 - 30 * squared_radius, 4).astype(np.uint8))


def describe(pixels):
    return describe_image(resize_pixels(PREPROCESSING, pixels), *pixels.shape[:2])


def fit_check(images):
    part_ids = [str(index) for index in range(len(images))]
    stained_features = [compute_stained_features(resize_pixels(PREPROCESSING, pixels)) for pixels in images]
    return fit_product_check([describe(pixels) for pixels in images], part_ids, stained_features)


def build_artifact(product_check=None, faulty_output="heat"):
    outputs = {"heat": "scores", "classes": "scores"} | {faulty_output: "faulty"}
    network = onnx.parser.parse_model(_NETWORK.format(**outputs)).SerializeToString()
    return ModelArtifact(
        "defect-map",
        {},
        ["good", "pit"],
        PREPROCESSING,
        b"0",
        network,
        InputRange(20, 0.5),
        product_check=product_check,
    )


def save_artifact(artifact, directory):
    calibration = Calibration(THRESHOLD, 0.01, 0.1, 9, 9, REVIEW_THRESHOLD, 0.05)
    save_package(ModelPackage(artifact, calibration, {}), str(directory))
    return directory


# Each input that a check of `draw_product` refuses, and the cause that its message names.
REFUSED_IMAGES = {
    "other_product": (draw_product(100, grain=(1.5, 9.0)), "does not resemble"),
    "empty_belt": (draw_empty_belt(), "does not resemble"),
    "shrunken": (np.atleast_3d(cv2.resize(draw_product(100), (48, 36))), "is 48x36 pixels, .* are 280x200"),
    "strip": (draw_product(100)[:24], "is 280x24 pixels"),
    "one_more_column": (draw_product(100, width=WIDTH + 1), "is 281x200 pixels"),
    "color": (draw_product(100, tint=[1.1, 1.0, 0.8]), "is in color"),
}
GRAY_AS_RGB = convert_channels(draw_product(100), 3)
