"""The default recipe, with its verifier, and `--init` from it. Other tests share a model that trains faster."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

import defectray
from defectray.data.dataset import read_samples
from defectray.data.demo_data import DEFECTS, draw_part
from defectray.data.readers.table import write_table
from defectray.inference.artifact import load_package
from defectray.inference.backends.onnx_backend import create_session
from defectray.inference.backends.torch_backend import restore_model


@pytest.fixture(scope="module")
def default_model(ray_cluster, data, tmp_path_factory):
    return defectray.train(data, tmp_path_factory.mktemp("model"), steps=60, device="cpu")


def test_default_model_is_accurate_and_calibrated_on_out_of_fold_scores(default_model):
    package = load_package(default_model.out)
    assert package.artifact.settings["verifier"]
    assert default_model.test_metrics["image_auroc"] >= 0.95
    assert default_model.calibration.good_parts > len(package.provenance["splits"]["val"]["groups"])
    held_out_groups = [group for fold in package.provenance["folds"]["held_out"] for group in fold["groups"]]
    assert sorted(held_out_groups) == package.provenance["splits"]["train"]["groups"]
    assert package.fold_weights


def test_candidates_are_verified_in_every_backend_and_in_the_export(default_model, tmp_path):
    detector = defectray.load(default_model.out)
    model = restore_model(load_package(default_model.out).artifact)
    defectray.export(default_model.out, tmp_path / "model.onnx")
    session = create_session((tmp_path / "model.onnx").read_bytes())
    for label in DEFECTS:
        (pixels,), _ = draw_part(label, seed=5000)
        prediction = detector.predict(pixels)
        assert prediction.label == label
        inputs = torch.tensor(pixels[None]), torch.tensor([float(pixels.mean())])
        with torch.no_grad():
            assert float(model(*inputs)[0].max()) == pytest.approx(prediction.score, abs=0.01)
            assert float(model.proposer(*inputs)[0].max()) < prediction.score - 1
        (exported_score,) = session.run(["score"], {"image": pixels.repeat(3, axis=2)})
        assert exported_score == pytest.approx(prediction.score, abs=0.01)


@pytest.mark.slow
def test_init_keeps_accuracy_adds_a_class_and_holds_out_no_trained_image(default_model, data, tmp_path):
    initial = load_package(default_model.out)
    initial_splits = initial.provenance["splits"]
    omitted_group = initial_splits["train"]["groups"][0]
    samples = [sample for sample in read_samples(data) if sample.group != omitted_group]
    renamed_group = next(
        sample.group
        for sample in samples
        if sample.label == "pit" and sample.group in initial_splits["train"]["groups"]
    )
    table = str(tmp_path / "labels.csv")
    write_table(table, [replace(item, label="dent") if item.group == renamed_group else item for item in samples])

    # Without --init, another seed gives another split, and two steps give an untrained network.
    summary = defectray.train(table, tmp_path / "model", init=default_model.out, steps=2, seed=1, balance="oversample")

    package = load_package(summary.out)
    assert package.artifact.classes == ["good", "chip", "dent", "pit", "scratch", "unknown"]
    assert package.provenance["options"]["init"] == initial.artifact.id
    assert package.provenance["splits"] == initial_splits
    assert package.provenance["folds"]["held_out"] == initial.provenance["folds"]["held_out"]
    assert summary.calibration.good_parts >= initial.calibration.good_parts - 1
    fold_weights, initial_fold_weights = (safetensors.torch.load(item.fold_weights) for item in (package, initial))
    for key in ("0.mixer.1.weight", "1.mixer.1.weight", "2.mixer.1.weight"):
        torch.testing.assert_close(fold_weights[key], initial_fold_weights[key], atol=0.01, rtol=0)
    assert summary.test_metrics["image_auroc"] >= 0.95
