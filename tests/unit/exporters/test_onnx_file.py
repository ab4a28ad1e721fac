"""The exported file, run in ONNX Runtime and compared with `defectray.load(...).predict`."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

import defectray
from defectray.exporters.onnx_pipeline import preprocessing as onnx_preprocessing
from defectray.imaging.decode import encode_png
from defectray.imaging.preprocess import Preprocessing, convert_channels
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.onnx_backend import create_session
from defectray.inference.input_range import InputRange
from defectray.models.registry import ARCHITECTURES, get_model_class
from export_helpers import assert_same_decision, run_session
from small_models import make_examples, save_model, train_small_model
from support import run_cli

UNSUPPORTED_ARCHITECTURES = ("unet-softmax", "patch-svdd", "destin")

# Like a network from before model format 3: opset 17, and no `brightness` input. Dark cells score high.
OPSET_17_NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
network (uint8[1, height, width, 1] images) => (float[1, h, w] heat, float[1, 1, h, w] classes)
<float offset = {100}>
{
    pixels = Cast <to = 1> (images)
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    cells = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (planes)
    classes = Sub (offset, cells)
    heat = ReduceMean <axes = [1], keepdims = 0> (classes)
}
"""


@pytest.fixture
def opset_17_artifact():
    network = onnx.parser.parse_model(OPSET_17_NETWORK).SerializeToString()
    return ModelArtifact("defect-map", {}, ["good", "pit"], Preprocessing(64**2, 1), b"0", network, InputRange(20, 0.5))


def make_rgb_images(width=211, height=157):
    """Return two good and two defective tinted images."""
    images = [cv2.resize(convert_channels(example.pixels, 3), (width, height)) for example in make_examples(range(4))]
    return [(image * [1.0, 0.95, 0.9]).astype(np.uint8) for image in images]


def export_artifact(artifact, tmp_path):
    """Return a session for the exported file, and a detector for the same model."""
    model_directory = save_model(artifact, tmp_path / "model")
    defectray.export(model_directory, tmp_path / "line.onnx")
    return create_session((tmp_path / "line.onnx").read_bytes()), defectray.load(model_directory)


def assert_same_predictions(session, detector, images):
    metadata = session.get_modelmeta().custom_metadata_map
    decisions = set()
    for image in images:
        score, class_scores, anomaly_map, in_range, *_ = session.run(None, {"image": image})
        expected = detector.predict(image)
        assert in_range
        assert score == anomaly_map.max()
        assert score == pytest.approx(expected.score, abs=1e-3)
        assert (score > float(metadata["threshold"])) == expected.is_defect
        if expected.is_defect:
            assert json.loads(metadata["classes"])[class_scores.argmax()] == expected.label
        assert_same_decision(session, image, expected)
        decisions.add(expected.is_defect)
    return decisions


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in UNSUPPORTED_ARCHITECTURES])
def test_exported_file_matches_the_predictor(architecture, tmp_path):
    session, detector = export_artifact(train_small_model(architecture), tmp_path)
    decisions = assert_same_predictions(session, detector, make_rgb_images())
    assert True in decisions  # otherwise no label was compared


@pytest.mark.parametrize("architecture", UNSUPPORTED_ARCHITECTURES)
def test_unsupported_architecture_is_rejected_with_its_reason(architecture, opset_17_artifact, tmp_path):
    artifact = replace(opset_17_artifact, architecture=architecture, onnx_model=b"")
    reason = get_model_class(architecture).onnx_unsupported_reason
    assert reason
    with pytest.raises(defectray.InputError, match=reason):
        export_artifact(artifact, tmp_path)


@pytest.mark.slow
def test_tiled_color_ensemble_matches_the_predictor(tmp_path):
    artifact = train_small_model("defect-map", channels=3, freeze_backbone=True, members=2)
    tiled = replace(artifact, preprocessing=replace(artifact.preprocessing, max_pixels=400**2, tile_size=160))
    session, detector = export_artifact(tiled, tmp_path)
    assert_same_predictions(session, detector, [np.tile(image, (3, 7, 1)) for image in make_rgb_images(64, 64)])


@pytest.mark.parametrize("tile_size", [None, 96])
def test_opset_17_network_without_brightness_input_is_exported(tile_size, opset_17_artifact, tmp_path):
    artifact = replace(opset_17_artifact, preprocessing=Preprocessing(200**2, 1, tile_size=tile_size))
    session, detector = export_artifact(artifact, tmp_path)
    assert assert_same_predictions(session, detector, make_rgb_images()) == {True, False}


def test_command_writes_the_documented_interface(opset_17_artifact, tmp_path):
    model_directory = save_model(opset_17_artifact, tmp_path / "model")
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "part.png").write_bytes(encode_png(make_rgb_images()[1]))
    output_path = tmp_path / "line.onnx"
    process = run_cli("export", model_directory, "--out", output_path, "--check-on", tmp_path / "images")
    assert process.returncode == 0, process.stderr

    onnx.checker.check_model(output_path, full_check=True)
    session = create_session(output_path.read_bytes())
    assert [(value.name, value.type, value.shape) for value in session.get_inputs() + session.get_outputs()] == [
        ("image", "tensor(uint8)", ["height", "width", "channels"]),
        ("score", "tensor(float)", []),
        ("class_scores", "tensor(float)", [1]),
        ("map", "tensor(float)", ["rows", "columns"]),
        ("in_range", "tensor(bool)", []),
        ("decision", "tensor(int64)", []),
        ("boxes", "tensor(int64)", ["box_count", 4]),
        ("box_scores", "tensor(float)", ["box_count"]),
        ("box_classes", "tensor(int64)", ["box_count"]),
    ]
    assert session.get_modelmeta().custom_metadata_map == {
        "format_version": "1",
        "model": "defect-map",
        "model_id": opset_17_artifact.id,
        "threshold": "0.0",
        "review_threshold": "0.0",
        "classes": '["pit"]',
        "white_level": "65535",
        "decisions": '["pass", "review", "reject", "out_of_range"]',
    }


@pytest.mark.parametrize(
    "input_range",
    [
        InputRange(200, 0),
        InputRange(0, 100),
        InputRange(0, 0, min_sharpness=1.0),
        InputRange(0, 0, max_sharpness=1e-4),
        InputRange(0, 0, max_clipped=0.01),
    ],
    ids=["brightness", "contrast", "min_sharpness", "max_sharpness", "clipped"],
)
def test_out_of_range_image_gets_an_infinite_score(input_range, opset_17_artifact, tmp_path):
    session, detector = export_artifact(replace(opset_17_artifact, input_range=input_range), tmp_path)
    image = make_rgb_images()[0]
    image[:16] = 255
    assert session.run(["score", "in_range"], {"image": image}) == [np.inf, False]
    assert run_session(session, image) == ("out_of_range", [], [], [])
    with pytest.raises(defectray.UnreadableError):
        detector.predict(image)


def test_parity_failure_writes_no_file(opset_17_artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_preprocessing, "_GRAY_WEIGHTS", [0, 0, 32768])
    with pytest.raises(RuntimeError, match="was not written"):
        export_artifact(opset_17_artifact, tmp_path)
    assert not (tmp_path / "line.onnx").exists()


@pytest.mark.parametrize(("name", "message"), [("line.pt", "ends in .onnx"), ("network.onnx", "model directory")])
def test_invalid_output_path_is_rejected(name, message, opset_17_artifact, tmp_path):
    with pytest.raises(defectray.InputError, match=message):
        defectray.export(save_model(opset_17_artifact, tmp_path), tmp_path / name)
