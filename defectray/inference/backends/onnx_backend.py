"""Inference with ONNX Runtime on a CPU. It does not import torch, which saves seconds in every scoring process."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from defectray.imaging.tiling import Pixels
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import ModelOutput

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_LOG_SEVERITY_ERROR = 3


def create_session(onnx_model: bytes, threads: int = 0) -> InferenceSession:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import time
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_SEVERITY_ERROR
    return onnxruntime.InferenceSession(onnx_model, options, providers=["CPUExecutionProvider"])


class OnnxBackend:
    name = "onnxruntime-float32"

    def __init__(self, artifact: ModelArtifact, threads: int = 0) -> None:
        self._session = create_session(artifact.onnx_model, threads)
        # Graphs before model format 3 have only the `images` input.
        self._has_brightness_input = any(value.name == "brightness" for value in self._session.get_inputs())

    def __call__(self, images: Sequence[Pixels], brightness: Sequence[float]) -> list[ModelOutput]:
        # A single image fits the CPU cache, so a batch size of 1 is fastest.
        return [self._run_image(np.asarray(image), mean) for image, mean in zip(images, brightness, strict=True)]

    def _run_image(self, image: np.ndarray, brightness: float) -> ModelOutput:
        inputs = {"images": image[None]}
        if self._has_brightness_input:
            inputs["brightness"] = np.array([brightness], np.float32)
        anomaly_maps, class_logits = self._session.run(None, inputs)
        return ModelOutput(anomaly_maps[0], class_logits[0])
