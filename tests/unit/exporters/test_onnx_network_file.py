"""The network-only export."""

import json

import numpy as np
import onnx
import pytest

from defectray.exporters.onnx_file import export_onnx
from defectray.inference.artifact import load_package
from defectray.inference.backends.onnx_backend import OnnxBackend, create_session
from stored_files import STORED_DIRECTORY


def test_network_has_a_batch_axis_and_no_control_flow(tmp_path):
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    export_onnx(STORED_DIRECTORY / "model-3", tmp_path / "batched.onnx", network_only=True)
    assert not {node.op_type for node in onnx.load(tmp_path / "batched.onnx").graph.node} & {"Loop", "If", "NonZero"}

    session = create_session((tmp_path / "batched.onnx").read_bytes())
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert preprocessing["max_pixels"] == artifact.preprocessing.max_pixels
    rng = np.random.default_rng(0)
    for batch_shape in [(1, 32, 48), (3, 112, 64)]:
        images = rng.integers(100, 200, (*batch_shape, preprocessing["channels"]), np.uint8)
        brightness = rng.uniform(100, 200, len(images)).astype(np.float32)
        anomaly_maps, class_logits = session.run(["maps", "class_logits"], {"images": images, "brightness": brightness})
        for index, expected in enumerate(OnnxBackend(artifact)(list(images), brightness.tolist())):
            assert anomaly_maps[index] == pytest.approx(expected.anomaly_map, abs=1e-3)
            assert class_logits[index] == pytest.approx(expected.classes, abs=1e-3)
