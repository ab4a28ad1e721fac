"""Run in float16 only after it has matched float32 on the same device, whose kernels differ from the trainer's."""

from collections.abc import Sequence

import numpy as np

from defectray.imaging.tiling import Pixels
from defectray.inference.backends.base import Backend, ModelOutput
from defectray.inference.parity import check_parity

_PARITY_IMAGE_COUNT = 48


class CheckedHalfBackend:
    """Returns the float32 outputs until `_PARITY_IMAGE_COUNT` images have matched, and always after a failure."""

    def __init__(self, float32_backend: Backend, float16_backend: Backend, score_deviation: float) -> None:
        self.name = float32_backend.name  # of the backend that gave the last outputs
        self._float32_backend = float32_backend
        self._float16_backend: Backend | None = float16_backend
        self._score_deviation = score_deviation
        self._remaining_checks = _PARITY_IMAGE_COUNT

    def __call__(self, images: Sequence[Pixels], brightness: Sequence[float]) -> list[ModelOutput]:
        if self._float16_backend and self._remaining_checks <= 0:
            outputs = self._float16_backend(images, brightness)
            if all(np.isfinite(output_map).all() for output in outputs for output_map in output):
                self.name = self._float16_backend.name
                return outputs
            self._float16_backend = None  # an overflow
        self.name = self._float32_backend.name
        outputs = self._float32_backend(images, brightness)
        if self._float16_backend and outputs:
            actual = _get_scores(self._float16_backend(images, brightness))
            self._remaining_checks -= len(images)
            if not check_parity(actual, _get_scores(outputs), self._score_deviation).passed:
                self._float16_backend = None
        return outputs


def _get_scores(outputs: list[ModelOutput]) -> np.ndarray:
    return np.array([output.anomaly_map.max() for output in outputs])
