"""The ONNX graph that is stored in a model directory."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from defectray.exporters.network import export_network
from defectray.inference.backends.onnx_backend import OnnxBackend, create_session
from defectray.inference.backends.torch_backend import TorchBackend
from defectray.models.base import ModelSpec
from small_models import train_small_model


class GeluModel(nn.Module):
    spec = ModelSpec(defect_class_count=1, has_good_class=True, channels=1, shape=(16, 16))
    onnx_unsupported_reason = ""

    def forward(self, images, brightness):
        pixels = (images[..., 0].float() - 128) / 32 * brightness
        return nn.functional.gelu(pixels), nn.functional.gelu(pixels, approximate="tanh")[:, None]


@pytest.mark.parametrize("architecture", ["defect-map", "patch-memory"])
def test_graph_matches_torch_at_any_valid_size(architecture):
    artifact = train_small_model(architecture)
    rng = np.random.default_rng(0)
    images = [rng.integers(100, 200, (*shape, 1), np.uint8) for shape in [(32, 32), (32, 208), (112, 48)]]
    brightness = [150.0] * len(images)
    actual_outputs = OnnxBackend(artifact)(images, brightness)
    expected_outputs = TorchBackend(artifact, half=False, device="cpu")(images, brightness)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.anomaly_map == pytest.approx(expected.anomaly_map, abs=0.01)
        assert actual.classes == pytest.approx(expected.classes, abs=0.01)


def test_graph_has_the_stored_interface_and_no_source_locations():
    onnx_model = train_small_model("defect-map").onnx_model
    graph = onnx.load_from_string(onnx_model).graph
    assert [value.name for value in graph.input] == ["images", "brightness"]
    assert [value.name for value in graph.output] == ["heat", "classes"]
    assert not any(node.metadata_props or node.doc_string for node in graph.node)
    for text in (b"site-packages", b"defectray/", b"pkg.torch"):
        assert text not in onnx_model


def test_gelu_variants_match_torch_and_export_prints_nothing(capfd, recwarn):
    model = GeluModel()
    session = create_session(export_network(model))
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list

    images = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    actual_outputs = session.run(None, {"images": images, "brightness": np.ones(1, np.float32)})
    for actual, expected in zip(actual_outputs, model(torch.from_numpy(images), torch.ones(1)), strict=True):
        assert actual == pytest.approx(expected.numpy(), abs=1e-5)
