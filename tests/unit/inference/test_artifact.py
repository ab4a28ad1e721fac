import hashlib
import json
import math
from dataclasses import replace

import pytest

from defectray import InputError
from defectray.evaluation.calibration import Calibration
from defectray.evaluation.drift import Baseline
from defectray.imaging.preprocess import Preprocessing
from defectray.inference.artifact import ModelArtifact, ModelPackage, load_package, save_package
from defectray.inference.input_range import InputRange

ARTIFACT = ModelArtifact(
    architecture="classifier",
    settings={"backbone": "resnet18"},
    classes=["good", "pit"],
    preprocessing=Preprocessing(4096, 1, 4095, shape=(48, 64), tile_size=512),
    weights=b"weights",
    onnx_model=b"graph",
    input_range=InputRange(20.5, 8.25, 0.01, 2.0, 0.5),
    half_precision=True,
    score_deviation=1.5,
)
PACKAGE = ModelPackage(
    ARTIFACT, Calibration(0.5, 0.01, 0.1, 18, 9), {"run": "abc"}, baselines={"score": Baseline(-4.0, 1.0, 0.5, 18)}
)


@pytest.mark.parametrize(
    "artifact",
    [ARTIFACT, replace(ARTIFACT, onnx_model=b"", preprocessing=Preprocessing(4096, 3), input_range=InputRange(1, 2))],
    ids=["all_fields", "required_fields"],
)
def test_package_round_trips(artifact, tmp_path):
    package = replace(PACKAGE, artifact=artifact)
    save_package(package, str(tmp_path))
    assert load_package(tmp_path) == package
    record = json.loads((tmp_path / "model.json").read_text())["scorer"]
    assert None not in [*record.values(), *record["preprocessing"].values()]


def test_fold_weights_are_verified_and_may_be_deleted(tmp_path):
    folds = {"weights": hashlib.sha256(b"folds").hexdigest(), "held_out": []}
    save_package(replace(PACKAGE, provenance={"folds": folds}, fold_weights=b"folds"), str(tmp_path))
    assert load_package(tmp_path).fold_weights == b"folds"
    (tmp_path / "folds.safetensors").write_bytes(b"other")
    with pytest.raises(InputError, match=r"folds\.safetensors is damaged"):
        load_package(tmp_path)
    (tmp_path / "folds.safetensors").unlink()
    assert load_package(tmp_path).fold_weights == b""


def test_id_ignores_machine_dependent_fields():
    changed = replace(ARTIFACT, onnx_model=b"other", half_precision=False, reduced_decoding=True, score_deviation=None)
    assert changed.id == ARTIFACT.id


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": b"other"},
        {"settings": {"backbone": "resnet34"}},
        {"classes": ["good", "cut"]},
        {"preprocessing": replace(ARTIFACT.preprocessing, tile_size=None)},
        {"input_range": replace(ARTIFACT.input_range, max_clipped=0.6)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_id_depends_on_fields_that_affect_scores(changes):
    assert replace(ARTIFACT, **changes).id != ARTIFACT.id


@pytest.mark.parametrize(
    ("file_name", "modify", "message"),
    [
        ("weights.safetensors", lambda data: data[:-1], "damaged"),
        ("network.onnx", lambda data: data[:-1], "damaged"),
        ("model.json", lambda data: data[:50], "damaged"),
        ("model.json", lambda data: data.replace(b'"threshold"', b'"other"'), "damaged"),
        ("model.json", lambda data: data.replace(b'"format_version": 4', b'"format_version": 99'), "Upgrade"),
    ],
)
def test_damaged_or_newer_model_is_rejected(file_name, modify, message, tmp_path):
    save_package(PACKAGE, str(tmp_path))
    path = tmp_path / file_name
    path.write_bytes(modify(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_package(tmp_path)


def edit_manifest(directory, edit, format_version):
    """Apply `edit` to the parsed manifest. Before format 4, a manifest has no checksum and no review threshold."""
    path = directory / "model.json"
    manifest = json.loads(path.read_text())
    if format_version < 4:
        manifest["format_version"] = format_version
        del manifest["checksum"], manifest["calibration"]["review_threshold"], manifest["calibration"]["review_rate"]
    edit(manifest)
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("format_version", [3, 4])
@pytest.mark.parametrize(
    ("section", "changes"),
    [
        ("calibration", {"threshold": math.nan}),
        ("calibration", {"threshold": math.inf}),
        ("calibration", {"threshold": "0.5"}),
        ("calibration", {"threshold": True}),
        ("calibration", {"threshold": None}),
        ("calibration", {"threshold": 10**400}),
        ("scorer", {"score_deviation": math.nan}),
        ("scorer", {"half_precision": "no"}),
        ("scorer", {"least_brightness": 0.0}),
        ("scorer", {"classes": ["good", "cut"]}),
        ("provenance", {"cross_fitted_scores": {"digest": math.nan}}),
        ("provenance", {"options": json.loads("[" * 400 + "]" * 400)}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_or_edited_manifest_is_damaged(section, changes, format_version, tmp_path):
    save_package(PACKAGE, str(tmp_path))
    edit_manifest(tmp_path, lambda manifest: manifest[section].update(changes), format_version)
    with pytest.raises(InputError, match="is damaged"):
        load_package(tmp_path)


@pytest.mark.parametrize("content", ["[" * 200_000, "[]", "null", ""], ids=["nested", "list", "null", "empty"])
def test_manifest_that_is_no_object_is_damaged(content, tmp_path):
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(InputError, match="is damaged"):
        load_package(tmp_path)


def test_checksum_ignores_formatting_and_covers_the_threshold(tmp_path):
    package = replace(PACKAGE, provenance={"splits": {"val": {"groups": ["é\udcff"], "sha256": []}}})
    save_package(package, str(tmp_path))
    edit_manifest(tmp_path, lambda manifest: None, format_version=4)
    assert load_package(tmp_path) == package
    edit_manifest(tmp_path, lambda manifest: manifest["calibration"].update(threshold=9.0), format_version=4)
    with pytest.raises(InputError, match="checksum"):
        load_package(tmp_path)


def test_released_model_gets_its_review_threshold_from_out_of_fold_scores(tmp_path):
    scores = {str(index): float(index - 100) for index in range(1, 100)}
    save_package(replace(PACKAGE, provenance={"cross_fitted_scores": scores}), str(tmp_path))
    edit_manifest(tmp_path, lambda manifest: None, format_version=3)
    assert load_package(tmp_path).calibration.review_threshold == pytest.approx(-5)
