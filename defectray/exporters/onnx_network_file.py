"""The network-only export: the forward pass with a batch axis, for runtimes such as TensorRT and OpenVINO."""

from collections.abc import Sequence

import numpy as np
from onnxscript import ir

from defectray.exporters.network import trace_network
from defectray.exporters.onnx_verification import require_parity
from defectray.imaging.preprocess import compute_exposure
from defectray.imaging.tiling import Tiling
from defectray.inference.artifact import ModelArtifact, ModelPackage
from defectray.inference.backends.base import Backend
from defectray.inference.backends.onnx_backend import create_session
from defectray.inference.backends.torch_backend import restore_model
from defectray.inference.parity import ParityResult


def build_network_model(artifact: ModelArtifact) -> ir.Model:
    """Trace the weights again, because the stored graph has a batch size of 1."""
    model = trace_network(restore_model(artifact), has_batch_axis=True)
    anomaly_maps, class_logits = model.graph.outputs
    anomaly_maps.name = "maps"
    class_logits.name = "class_logits"
    return model


def verify_network(
    onnx_file: bytes, package: ModelPackage, backend: Backend, images: Sequence[np.ndarray]
) -> ParityResult:
    """Compare `onnx_file` with `backend`, on a batch of each image's first tile and its mirror image."""
    preprocessing = package.artifact.preprocessing
    session = create_session(onnx_file)
    actual_values = []
    expected_values = []
    for image in images:
        pixels = preprocessing(image)
        tile = Tiling(pixels.shape, preprocessing.tile_size).split_image(pixels)[0]
        batch = np.stack([tile, tile[:, ::-1]])
        brightness = [compute_exposure(pixels)[0]] * len(batch)
        anomaly_maps, class_logits = session.run(None, {"images": batch, "brightness": np.array(brightness, "f4")})
        for index, expected in enumerate(backend(list(batch), brightness)):
            actual_values += [anomaly_maps[index].ravel(), class_logits[index].ravel()]
            expected_values += [expected.anomaly_map.ravel(), expected.classes.ravel()]
    return require_parity(np.hstack(actual_values), np.hstack(expected_values), package)
