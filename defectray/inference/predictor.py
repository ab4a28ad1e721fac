"""The single path from an image file to a decision: `detect_file`, then `apply_threshold`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, overload

import numpy as np

from defectray import storage
from defectray.core.decisions import PASS, REJECT, REVIEW, decide
from defectray.core.errors import UnreadableError, check_minimum
from defectray.core.labels import GOOD
from defectray.core.regions import Region
from defectray.imaging.decode import decode_pages, decode_reduced_jpeg, read_plain_jpeg_header
from defectray.imaging.inputs import ImageInput, read_image_input
from defectray.imaging.preprocess import Preprocessing, convert_channels
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.imaging.statistics import ImageStatistics, compute_statistics
from defectray.imaging.texture import compute_features
from defectray.imaging.tiling import Pixels
from defectray.inference.artifact import ModelArtifact, ModelPackage, load_package
from defectray.inference.backends.base import Backend, ModelOutput, compute_maps
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.embedding import compute_embedding
from defectray.inference.input_range import check_input_range
from defectray.inference.postprocessing import Detection, extract_cropped_detection, extract_detection
from defectray.inference.prediction import MapAttachment, Prediction
from defectray.inference.product_check import describe_image, find_format_violation, find_texture_violation

UNSCORED = "(no score)"  # the predicted label of an image without a score


class PreprocessedImage(NamedTuple):
    pixels: np.ndarray  # uint8 (H, W, C), at the model's input size
    height: int  # of the original image
    width: int
    statistics: ImageStatistics
    page: int = 1
    texture: np.ndarray | None = None  # `compute_features`, if the product check has computed it
    device_pixels: Pixels | None = None  # a copy of `pixels` that GPU decoding has left on the device

    @property
    def pixel_count(self) -> int:
        """After preprocessing."""
        return self.pixels.shape[0] * self.pixels.shape[1]


type FileDetection = tuple[PreprocessedImage, Detection]  # the highest-scoring page, and the regions of all pages


def detect_file(artifact: ModelArtifact, backend: Backend, data: bytes) -> FileDetection:
    """Score every full page of an image file, one at a time. Raise `UnreadableError` if any page has no score."""
    pages = preprocess_pages(artifact, data)
    return _merge_pages((page, predict_batch(artifact, backend, [page])[0]) for page in pages)


def detect_files(
    artifact: ModelArtifact, backend: Backend, files: Sequence[Sequence[PreprocessedImage]]
) -> list[FileDetection | UnreadableError]:
    """`detect_file` for a batch, in one backend call. Each element of `files` has the pages of one file."""
    outputs = iter(_compute_outputs(artifact, backend, [page for pages in files for page in pages]))
    results: list[FileDetection | UnreadableError] = []
    for pages in files:
        page_outputs = list(zip(pages, islice(outputs, len(pages)), strict=True))
        try:
            results.append(_merge_pages((page, _postprocess(artifact, page, output)) for page, output in page_outputs))
        except UnreadableError as error:
            results.append(error.with_traceback(None))  # a traceback would keep the batch in memory
    return results


def preprocess_pages(artifact: ModelArtifact, data: bytes) -> Iterator[PreprocessedImage]:
    """Decode and preprocess each full page. Raise `UnreadableError` at one that is invalid or out of range."""
    if artifact.reduced_decoding and (image := preprocess_reduced_jpeg(artifact, data)):
        yield image
        return
    for page_number, pixels in decode_pages(data):
        try:
            yield preprocess_pixels(artifact, pixels)._replace(page=page_number)
        except UnreadableError as error:
            if page_number == 1:
                raise
            raise UnreadableError(error.status, f"on page {page_number}, {error.detail}") from None


def preprocess_file(artifact: ModelArtifact, data: bytes) -> PreprocessedImage:
    """Return the first of `preprocess_pages`. A decision needs all of them: see `detect_file`."""
    return next(preprocess_pages(artifact, data))


def preprocess_pixels(artifact: ModelArtifact, pixels: np.ndarray) -> PreprocessedImage:
    height, width = pixels.shape[:2]
    resized = resize_pixels(artifact.preprocessing, pixels)
    return build_preprocessed_image(artifact, resized, height, width, decoded_pixels=pixels)


def preprocess_reduced_jpeg(artifact: ModelArtifact, data: bytes) -> PreprocessedImage | None:
    """Decode a JPEG at the smallest size and channel count that the model needs. Return None for any other file."""
    reduced = resize_reduced_jpeg(artifact.preprocessing, data, artifact.needs_color)
    return build_preprocessed_image(artifact, *reduced) if reduced else None


def resize_reduced_jpeg(
    preprocessing: Preprocessing, data: bytes, needs_color: bool = True
) -> tuple[np.ndarray, int, int] | None:
    """Return the result of `resize_pixels` and the original height and width, or None as `preprocess_reduced_jpeg`."""
    header = None if preprocessing.region_of_interest else read_plain_jpeg_header(data)
    if header is None:
        return None
    original_shape = (header.height, header.width)
    halving_count = preprocessing.count_jpeg_halvings(*original_shape)
    discards_color = not needs_color and header.mode != "L"
    pixels = decode_reduced_jpeg(data, header, halving_count, discards_color)
    if pixels is None:
        return None
    return resize_pixels(preprocessing, pixels, original_shape, halving_count), *original_shape


def resize_pixels(
    preprocessing: Preprocessing,
    pixels: np.ndarray,
    original_shape: tuple[int, int] | None = None,
    halving_count: int = 0,
) -> np.ndarray:
    """Apply `preprocessing`, but keep the channels of `pixels` for the product check."""
    return replace(preprocessing, channels=pixels.shape[2])(pixels, original_shape, halving_count)


def build_preprocessed_image(
    artifact: ModelArtifact, resized: np.ndarray, height: int, width: int, decoded_pixels: np.ndarray | None = None
) -> PreprocessedImage:
    """Convert `resized` to the model's channels. Raise `UnreadableError` if the model cannot judge the image.

    `decoded_pixels` is the image before resizing. It is required if that may have 16 bits.
    """
    pixels = convert_channels(resized, artifact.preprocessing.channels)
    statistics = compute_statistics(pixels)
    if decoded_pixels is None:
        decoded_pixels = pixels
    elif (area := artifact.preprocessing.region_of_interest) and decoded_pixels.dtype != np.uint8:
        decoded_pixels = area.crop_pixels(decoded_pixels)
    check = artifact.product_check
    descriptor = describe_image(resized, height, width) if check else None
    # From the most specific cause to the least: a wrong size or exposure also changes the texture.
    if check and descriptor:
        _raise_for_product_violation(find_format_violation(check, descriptor))
    check_input_range(artifact.input_range, artifact.preprocessing.white_level, decoded_pixels, statistics)
    if check and descriptor:
        _raise_for_product_violation(find_texture_violation(check, descriptor))
    return PreprocessedImage(pixels, height, width, statistics, texture=descriptor.features if descriptor else None)


def predict_batch(artifact: ModelArtifact, backend: Backend, images: Sequence[PreprocessedImage]) -> list[Detection]:
    """Raise `UnreadableError` if the output for any of `images` is not finite."""
    outputs = _compute_outputs(artifact, backend, images)
    return [_postprocess(artifact, image, output) for image, output in zip(images, outputs, strict=True)]


def postprocess_output(
    artifact: ModelArtifact, output: ModelOutput, height: int, width: int, page: int = 1
) -> Detection:
    """`height` and `width` are those of the original image. Raise `UnreadableError` if `output` is not finite."""
    if not all(np.isfinite(output_map).all() for output_map in output):
        raise UnreadableError("failed", "the model's output has a NaN or infinite value")
    if area := artifact.preprocessing.region_of_interest:
        return extract_cropped_detection(output, artifact.defect_classes, area, height, width, page)
    return extract_detection(output, artifact.defect_classes, height, width, page)


def apply_threshold(detection: Detection, threshold: float, review_threshold: float | None = None) -> Prediction:
    """Without `review_threshold`, no image is sent to review."""
    if review_threshold is None:
        review_threshold = threshold
    score = detection.score
    decision = decide(score, threshold, review_threshold)
    if decision == PASS:
        return Prediction(score, is_defect=False, label=GOOD, regions=[], decision=PASS)
    if decision == REJECT:
        regions = _filter_regions(detection, threshold)
        return Prediction(score, is_defect=True, label=detection.likeliest_defect, regions=regions, decision=REJECT)
    return Prediction(
        score,
        is_defect=False,
        label=GOOD,
        regions=[],
        decision=REVIEW,
        suspected_label=detection.likeliest_defect,
        suspected_regions=_filter_regions(detection, review_threshold),
    )


def _raise_for_product_violation(violation: str | None) -> None:
    if violation is not None:
        raise UnreadableError("out_of_range", f"the image {violation}; check the camera and the choice of model")


def _filter_regions(detection: Detection, threshold: float) -> list[Region]:
    return [region for region in detection.regions if region["score"] > threshold]


def _compute_outputs(
    artifact: ModelArtifact, backend: Backend, images: Sequence[PreprocessedImage]
) -> list[ModelOutput]:
    brightness = [image.statistics.brightness for image in images]
    pixels = [image.pixels if image.device_pixels is None else image.device_pixels for image in images]
    return compute_maps(artifact, backend, pixels, brightness)


def _postprocess(artifact: ModelArtifact, image: PreprocessedImage, output: ModelOutput) -> Detection:
    detection = postprocess_output(artifact, output, image.height, image.width, image.page)
    return replace(detection, embedding=embed_region(artifact, image, detection.regions[0]))


def embed_region(artifact: ModelArtifact, image: PreprocessedImage, region: Region) -> bytes:
    area = artifact.preprocessing.region_of_interest or RegionOfInterest(0, 0, image.width, image.height)
    y_scale = image.pixels.shape[0] / area.shape[0]
    x_scale = image.pixels.shape[1] / area.shape[1]
    box = (
        (region["x0"] - area.x0) * x_scale,
        (region["y0"] - area.y0) * y_scale,
        (region["x1"] - area.x0) * x_scale,
        (region["y1"] - area.y0) * y_scale,
    )
    texture = compute_features(image.pixels) if image.texture is None else image.texture
    return compute_embedding(image.pixels, texture, image.statistics.brightness, box)


def _merge_pages(pages: Iterable[FileDetection]) -> FileDetection:
    """Keep only the highest-scoring page's pixels and map, so that memory use is independent of the page count."""
    page_iterator = iter(pages)
    worst_image, worst_detection = next(page_iterator)
    regions = list(worst_detection.regions)
    omitted_scores = [worst_detection.omitted_score]
    for image, detection in page_iterator:
        regions += detection.regions
        omitted_scores.append(detection.omitted_score)
        if detection.score > worst_detection.score:
            worst_image, worst_detection = image, detection
    regions.sort(key=lambda region: region["score"], reverse=True)
    omitted_score = max((score for score in omitted_scores if score is not None), default=None)
    return worst_image, replace(worst_detection, regions=regions, omitted_score=omitted_score)


class Detector:
    """A trained model that runs in this process, without Ray. It can be pickled."""

    def __init__(self, package: ModelPackage, threads: int = 0) -> None:
        self.id = package.artifact.id
        self.classes = package.artifact.classes
        self.threshold = package.calibration.threshold
        self.review_threshold = package.calibration.review_threshold
        self._artifact = package.artifact
        self._threads = threads
        self._backend = create_reference_backend(package.artifact, threads)

    def __getstate__(self) -> dict[str, object]:
        """A runtime session cannot be pickled, so `__setstate__` creates a new one."""
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._backend = create_reference_backend(self._artifact, self._threads)

    @overload
    def predict(self, image: list[Any] | tuple[ImageInput, ...]) -> list[Prediction]: ...

    @overload
    def predict(self, image: ImageInput) -> Prediction: ...

    def predict(self, image: ImageInput | list[Any] | tuple[ImageInput, ...]) -> Prediction | list[Prediction]:
        """Score a path, an s3:// URL, a file's bytes, a PIL image, or a grayscale or RGB array of uint8 or uint16.

        A list or tuple of those gives a list of predictions, in order.
        """
        if not isinstance(image, list | tuple):
            return self._predict_image(image)
        predictions = []
        for index, element in enumerate(image):
            try:
                predictions.append(self._predict_image(element))
            except UnreadableError as error:
                raise type(error)(error.status, f"at index {index}, {error.detail}") from None
        return predictions

    def _predict_image(self, image: ImageInput) -> Prediction:
        content = read_image_input(image)
        if isinstance(content, bytes):
            preprocessed, detection = detect_file(self._artifact, self._backend, content)
        else:
            preprocessed = preprocess_pixels(self._artifact, content)
            (detection,) = predict_batch(self._artifact, self._backend, [preprocessed])
        prediction = apply_threshold(detection, self.threshold, self.review_threshold)
        return prediction.attach_map(MapAttachment(detection.anomaly_map, self.threshold, preprocessed.page))


def load(model: storage.Location, *, threads: int | None = None) -> Detector:
    """Open a model directory, local or on S3. The detector uses `threads` CPU threads, or by default every core."""
    check_minimum("threads", threads, 1)
    return Detector(load_package(model), threads or 0)
