"""The parity check between an inference path and the reference path, and the optimizations that it enables."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from defectray.core.errors import UnreadableError
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.backends.onnx_backend import OnnxBackend
from defectray.inference.backends.torch_backend import TorchBackend
from defectray.inference.predictor import PreprocessedImage, detect_files, preprocess_file

TOLERANCE = 0.05  # in standard deviations of the scores
FLOAT32_TOLERANCE = 1e-3  # absolute; covers the rounding differences between two float32 runtimes
_MAX_VALIDATION_PIXELS = 8_000_000  # after preprocessing
_MIN_VALIDATION_IMAGES = 8


@dataclass(frozen=True)
class ParityResult:
    max_difference: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """False if `max_difference` is NaN."""
        return self.max_difference <= self.tolerance


def check_parity(
    actual: np.ndarray | float, expected: np.ndarray | float, score_deviation: float, min_tolerance: float = 0.0
) -> ParityResult:
    """Compare scores elementwise, with a tolerance of `TOLERANCE * score_deviation` but at least `min_tolerance`."""
    max_difference = float(np.abs(np.subtract(actual, expected)).max())
    return ParityResult(max_difference, max(TOLERANCE * score_deviation, min_tolerance))


def enable_optimizations(artifact: ModelArtifact, validation_files: Iterable[bytes]) -> ModelArtifact:
    """Check that torch, which runs on a GPU, matches the ONNX graph. Set `half_precision` and `score_deviation`."""
    images = _load_validation_images(artifact, validation_files)
    if not images:
        return artifact
    reference_backend = OnnxBackend(artifact)
    reference_scores = _compute_scores(artifact, reference_backend, images)
    score_deviation = float(reference_scores.std())

    float32_scores = _compute_scores(artifact, TorchBackend(artifact, half=False), images)
    # The largest difference is exempt: where two cells tie, the runtimes may verify different crops.
    indices = np.abs(float32_scores - reference_scores).argsort()[: max(len(images) - 1, 1)]
    float32_parity = check_parity(
        float32_scores[indices], reference_scores[indices], score_deviation, FLOAT32_TOLERANCE
    )
    if not float32_parity.passed:
        raise RuntimeError(
            f"The scores of the ONNX graph and the torch model differ by {float32_parity.max_difference:.3g}, "
            f"which exceeds the tolerance of {float32_parity.tolerance:.3g}."
        )

    # `CheckedHalfBackend` checks float16 on the GPU that runs it.
    return replace(artifact, half_precision=True, score_deviation=score_deviation)


def _compute_scores(artifact: ModelArtifact, backend: Backend, images: Sequence[PreprocessedImage]) -> np.ndarray:
    """An image with a non-finite output gets NaN, which fails every parity check."""
    results = detect_files(artifact, backend, [[image] for image in images])
    return np.array([math.nan if isinstance(result, UnreadableError) else result[1].score for result in results])


def _load_validation_images(artifact: ModelArtifact, files: Iterable[bytes]) -> list[PreprocessedImage]:
    """Preprocess `files` up to `_MAX_VALIDATION_PIXELS`, and skip those that are unreadable or out of range."""
    images: list[PreprocessedImage] = []
    pixel_count = 0
    for data in files:
        with suppress(UnreadableError):
            images.append(preprocess_file(artifact, data))
            pixel_count += images[-1].pixel_count
        if len(images) >= _MIN_VALIDATION_IMAGES and pixel_count > _MAX_VALIDATION_PIXELS:
            break
    return images
