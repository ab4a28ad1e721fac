"""Compare an exported ONNX file with the predictor, on generated images and on the user's."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import cv2
import numpy as np

from defectray import storage
from defectray.core.errors import InputError, UnreadableError
from defectray.data import demo_data
from defectray.exporters.onnx_pipeline.pipeline import DECISIONS
from defectray.imaging.decode import decode_image, is_image_name
from defectray.imaging.preprocess import Preprocessing, compute_exposure, convert_channels, convert_to_uint8
from defectray.inference.artifact import ModelArtifact, ModelPackage
from defectray.inference.backends.base import Backend, ModelOutput, compute_maps
from defectray.inference.backends.onnx_backend import create_session
from defectray.inference.parity import FLOAT32_TOLERANCE, ParityResult, check_parity
from defectray.inference.postprocessing import Detection
from defectray.inference.predictor import apply_threshold, postprocess_output, preprocess_pixels

_MAX_USER_IMAGES = 32
_CLASS_SCORE_TOLERANCE = 0.01  # classes whose probabilities are this close count as a tie
_BOX_TOLERANCE = 1  # in pixels; an edge may be rounded the other way


class ExportMismatchError(RuntimeError):
    def __init__(self, difference: str) -> None:
        super().__init__(f"The ONNX file was not written, because it disagrees with the predictor: {difference}.")


def verify_pipeline(
    onnx_file: bytes, package: ModelPackage, backend: Backend, images: Sequence[np.ndarray]
) -> ParityResult:
    """Raise `ExportMismatchError` unless every output of `onnx_file` matches the predictor on all `images`."""
    artifact = package.artifact
    area = artifact.preprocessing.region_of_interest
    session = create_session(onnx_file)
    output_names = [output.name for output in session.get_outputs()]
    actual_scores: list[np.ndarray] = []
    expected_scores: list[np.ndarray] = []
    for image in images:
        outputs = dict(zip(output_names, session.run(None, {"image": image}), strict=True))
        # Not `preprocess_pixels`, which raises for an out-of-range image: its map is compared too.
        pixels = artifact.preprocessing(image)
        (expected,) = compute_maps(artifact, backend, [pixels], [compute_exposure(pixels)[0]])
        expected_map = area.mask_map(expected.anomaly_map) if area else expected.anomaly_map
        height, width = image.shape[:2]

        if outputs["in_range"] != _is_in_range(artifact, image):
            raise ExportMismatchError(f"in_range is {outputs['in_range']} for a {width}x{height} image")
        if outputs["map"].shape != expected_map.shape:
            raise ExportMismatchError(f"map has shape {outputs['map'].shape}, expected {expected_map.shape}")
        actual_scores.append(outputs["map"].ravel())
        expected_scores.append(expected_map.ravel())
        if outputs["in_range"]:
            actual_scores.append(outputs["score"])
            expected_scores.append(expected_map.max())
        # From the file's own map, since a rounding difference may move a cell across a threshold.
        detection = postprocess_output(artifact, ModelOutput(outputs["map"], expected.classes), height, width)
        _verify_postprocessing(outputs, detection, package)
    return require_parity(np.hstack(actual_scores), np.hstack(expected_scores), package)


def require_parity(actual_scores: np.ndarray, expected_scores: np.ndarray, package: ModelPackage) -> ParityResult:
    # Good images' scores vary less than all validation scores, so this is stricter than the check of an optimization.
    score_deviation = package.baselines["score"].spread if package.baselines else 1.0
    parity = check_parity(actual_scores, expected_scores, score_deviation, FLOAT32_TOLERANCE)
    if not parity.passed:
        raise ExportMismatchError(
            f"scores differ by {parity.max_difference:.3g}, which exceeds the tolerance of {parity.tolerance:.3g}"
        )
    return parity


def _verify_postprocessing(outputs: dict[str, np.ndarray], detection: Detection, package: ModelPackage) -> None:
    classes = package.artifact.defect_classes
    class_scores = outputs["class_scores"]
    if not class_scores[classes.index(detection.likeliest_defect)] >= class_scores.max() - _CLASS_SCORE_TOLERANCE:
        raise ExportMismatchError(f"class_scores is {class_scores}, expected '{detection.likeliest_defect}' first")

    prediction = apply_threshold(detection, package.calibration.threshold, package.calibration.review_threshold)
    decision = DECISIONS[int(outputs["decision"])]
    expected_decision = prediction.decision if outputs["in_range"] else "out_of_range"
    if decision != expected_decision:
        raise ExportMismatchError(f"decision is {decision}, expected {expected_decision}")
    regions = (prediction.regions or prediction.suspected_regions) if outputs["in_range"] else []
    expected_boxes = np.reshape([(box["x0"], box["y0"], box["x1"], box["y1"]) for box in regions], (-1, 4))
    boxes = outputs["boxes"]
    if boxes.shape != expected_boxes.shape or (np.abs(boxes - expected_boxes) > _BOX_TOLERANCE).any():
        raise ExportMismatchError(f"boxes is {boxes.tolist()}, expected {expected_boxes.tolist()}")


def _is_in_range(artifact: ModelArtifact, image: np.ndarray) -> bool:
    try:
        preprocess_pixels(artifact, image)
    except UnreadableError:
        return False
    return True


def generate_check_images(artifact: ModelArtifact) -> Iterator[np.ndarray]:
    """Yield gray and RGB images. With a region of interest, each is enlarged as far as needed to contain it."""
    area = artifact.preprocessing.region_of_interest
    for image in _generate_images(artifact):
        height, width = image.shape[:2]
        yield np.atleast_3d(cv2.resize(image, (max(width, area.x1), max(height, area.y1)))) if area else image


def _generate_images(artifact: ModelArtifact) -> Iterator[np.ndarray]:
    """Yield images whose sizes cover each branch of resizing and tiling, then one that is nearly black."""
    side = math.isqrt(artifact.preprocessing.max_pixels)
    sizes = [  # width, height
        (208, 160),
        (37, 21),
        (side + 31, side - 7),
        (min(5 * side, 3000) + 1, min(4 * side, 2000) + 3),
        (1901, 99),
    ]
    rng = np.random.default_rng(0)
    for seed, (size, label) in enumerate(zip(sizes, cycle(demo_data.DEFECTS))):
        part_image = demo_data.draw_part(label, seed)[0][0]
        channel_gains = rng.uniform(0.7, 1, 3).astype(np.float32)
        tinted = cv2.resize(convert_channels(part_image, 3), size) * channel_gains
        yield cv2.convertScaleAbs(tinted + rng.integers(-4, 5, tinted.shape, np.int8))
    yield part_image // 64
    if artifact.product_check:  # with the product's size, so that the color and texture conditions decide
        size_range = artifact.product_check.size_ranges[0]
        yield np.atleast_3d(cv2.resize(part_image, (size_range.max_width, size_range.max_height)))


def read_check_images(directory: str, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Decode the first `_MAX_USER_IMAGES` images below `directory` to uint8."""
    storage.require_directory(directory)
    image_paths = (entry.path for entry in storage.list_files(directory) if is_image_name(entry.path))
    paths = list(islice(image_paths, _MAX_USER_IMAGES))
    if not paths:
        raise InputError(f"{directory} holds no images. Pass a directory of images to --check-on.")
    images = [convert_to_uint8(decode_image(storage.read(path)), preprocessing.white_level) for path in paths]
    area = preprocessing.region_of_interest
    for path, image in zip(paths, images, strict=True):
        if area and not area.fits_in(image.shape[0], image.shape[1]):
            raise InputError(f"{path} does not contain the region of interest {area}. Pass other images to --check-on.")
    return images
