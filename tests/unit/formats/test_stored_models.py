"""Models of every released format keep their id and their predictions."""

import json

import numpy as np
import pytest
import safetensors.numpy

import defectray
from defectray.imaging.decode import decode_image
from defectray.imaging.preprocess import convert_channels
from defectray.inference.artifact import load_package, save_package
from defectray.inference.backends.onnx_backend import create_session
from defectray.inference.backends.torch_backend import TorchBackend, restore_model
from defectray.inference.predictor import apply_threshold, predict_batch, preprocess_file
from stored_files import (
    ARCHIVE_DIRECTORY,
    MODEL_NAMES,
    OUTPUTS_DIRECTORY,
    STORED_DIRECTORY,
    describe_onnx_interface,
    read_expected_predictions,
    read_json,
)

SCORE_TOLERANCE = 1e-3  # float32 kernels differ between CPUs and runtimes

for_each_model = pytest.mark.parametrize("model_name", MODEL_NAMES)


def list_scored_images(model_name):
    images = read_expected_predictions(model_name)["images"]
    scored_images = [(ARCHIVE_DIRECTORY / name, expected) for name, expected in images.items() if "score" in expected]
    assert len(scored_images) == 5
    return scored_images


def assert_prediction_matches(prediction, expected):
    assert prediction.score == pytest.approx(expected["score"], abs=SCORE_TOLERANCE)
    assert prediction.is_defect == expected["is_defect"]
    assert prediction.label == expected["label"]
    # The releases had looser boxes, so each of their regions must contain one with the same score.
    for released in expected["regions"]:
        region = min(prediction.regions, key=lambda region: abs(region["score"] - released["score"]))
        assert region["score"] == pytest.approx(released["score"], abs=SCORE_TOLERANCE)
        assert region["label"] == released["label"]
        assert released["x0"] <= (region["x0"] + region["x1"]) / 2 <= released["x1"]
        assert released["y0"] <= (region["y0"] + region["y1"]) / 2 <= released["y1"]
    assert bool(prediction.regions) == bool(expected["regions"])


@for_each_model
def test_model_keeps_its_id_threshold_and_classes(model_name):
    detector = defectray.load(STORED_DIRECTORY / model_name)
    expected = read_expected_predictions(model_name)
    assert detector.id == expected["model_id"]
    assert detector.threshold == expected["threshold"]
    assert detector.classes == expected["classes"]


@for_each_model
def test_onnx_runtime_reproduces_the_predictions(model_name):
    detector = defectray.load(STORED_DIRECTORY / model_name)
    for path, expected in list_scored_images(model_name):
        assert_prediction_matches(detector.predict(path), expected)


@for_each_model
def test_torch_reproduces_the_predictions(model_name):
    package = load_package(STORED_DIRECTORY / model_name)
    artifact = package.artifact
    backend = TorchBackend(artifact, half=False, device="cpu")
    for path, expected in list_scored_images(model_name):
        (detection,) = predict_batch(artifact, backend, [preprocess_file(artifact, path.read_bytes())])
        assert_prediction_matches(apply_threshold(detection, package.calibration.threshold), expected)


@for_each_model
def test_stored_input_range_still_applies(model_name):
    with pytest.raises(defectray.UnreadableError) as raised:
        defectray.load(STORED_DIRECTORY / model_name).predict(ARCHIVE_DIRECTORY / "good-dark.png")
    assert raised.value.status == read_expected_predictions(model_name)["images"]["good-dark.png"]["status"]


@for_each_model
def test_restored_model_serializes_to_the_stored_weights(model_name):
    artifact = load_package(STORED_DIRECTORY / model_name).artifact
    stored_weights = safetensors.numpy.load_file(STORED_DIRECTORY / model_name / "weights.safetensors")
    weights = safetensors.numpy.load(restore_model(artifact).serialize_weights())
    assert weights.keys() == stored_weights.keys()
    for key, stored_tensor in stored_weights.items():
        np.testing.assert_array_equal(weights[key], stored_tensor, err_msg=key)


@for_each_model
def test_saving_again_preserves_the_id_and_every_stored_value(model_name, tmp_path):
    source = STORED_DIRECTORY / model_name
    save_package(load_package(source), str(tmp_path))
    assert defectray.load(tmp_path).id == read_expected_predictions(model_name)["model_id"]
    for file_name in ("weights.safetensors", "network.onnx"):
        assert (tmp_path / file_name).read_bytes() == (source / file_name).read_bytes()

    stored_manifest = read_json(source / "model.json")
    saved_manifest = read_json(tmp_path / "model.json")
    for key in stored_manifest.keys() - {"format_version", "scorer", "calibration"}:
        assert saved_manifest[key] == stored_manifest[key]
    for key in ("scorer", "calibration"):
        assert saved_manifest[key].items() >= stored_manifest[key].items()


def test_manifest_of_the_current_format_is_saved_unchanged(tmp_path):
    save_package(load_package(STORED_DIRECTORY / MODEL_NAMES[-1]), str(tmp_path / "first"))
    save_package(load_package(tmp_path / "first"), str(tmp_path / "second"))
    assert read_json(tmp_path / "second" / "model.json") == read_json(tmp_path / "first" / "model.json")


@pytest.mark.parametrize(
    ("model_name", "expected_threshold", "expected_rate"),
    [
        ("model-1", -3.4756, None),
        ("model-2", -4.0201 + 1.645 * 0.145, 0.05),
        ("model-3", -2.1637 + 1.645 * 0.178, 0.05),
    ],
)
def test_review_threshold_comes_from_the_score_baseline(model_name, expected_threshold, expected_rate):
    package = load_package(STORED_DIRECTORY / model_name)
    assert package.calibration.review_threshold == pytest.approx(expected_threshold, abs=1e-3)
    assert package.calibration.review_rate == expected_rate
    assert package.artifact.input_check_id == ""


@pytest.fixture(scope="module")
def exported_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    return {name: defectray.export(STORED_DIRECTORY / name, directory / f"{name}.onnx").out for name in MODEL_NAMES}


@for_each_model
def test_exported_model_reproduces_the_predictions(model_name, exported_paths):
    path = exported_paths[model_name]
    metadata = describe_onnx_interface(path)["metadata"]
    assert metadata["model_id"] == read_expected_predictions(model_name)["model_id"]
    with open(path, "rb") as file:
        session = create_session(file.read())
    for image_path, expected in list_scored_images(model_name):
        image = convert_channels(decode_image(image_path.read_bytes()), 3)
        score, class_scores, _, is_in_range, *_ = session.run(None, {"image": image})
        assert is_in_range
        assert score == pytest.approx(expected["score"], abs=0.05)  # the graph's resize may round differently
        assert (score > float(metadata["threshold"])) == expected["is_defect"]
        if expected["is_defect"]:
            assert json.loads(metadata["classes"])[np.argmax(class_scores)] == expected["label"]


def test_export_has_the_released_metadata_inputs_and_outputs(exported_paths):
    interface = describe_onnx_interface(exported_paths["model-3"])
    review_threshold = interface["metadata"].pop("review_threshold")
    assert float(review_threshold) == defectray.load(STORED_DIRECTORY / "model-3").review_threshold
    released = read_json(OUTPUTS_DIRECTORY / "export.json")
    assert interface["metadata"].items() >= released["metadata"].items()
    assert interface["outputs"][:4] == released["outputs"]
    assert interface["inputs"] == [released["inputs"][0] | {"shape": [None, None, None]}]  # gray is accepted too
