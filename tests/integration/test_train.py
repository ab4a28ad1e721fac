import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import defectray
from defectray import storage
from defectray.data.dataset import read_samples
from defectray.data.demo_data import DEFECTS, draw_part, write_labeled_dataset
from defectray.data.readers.table import write_table
from defectray.distributed.train.worker_loop import compute_group_size
from defectray.imaging.decode import encode_png
from defectray.imaging.preprocess import Preprocessing
from defectray.inference.artifact import load_package
from support import ROOT, TRAINING, read_csv_rows, run_cli


def test_two_workers_train_an_accurate_and_complete_model(trained_model):
    assert trained_model.test_metrics["image_auroc"] >= 0.95
    file_names = {path.name for path in Path(trained_model.out).iterdir() if path.stem != "suspected-mislabels"}
    assert file_names == {"model.json", "weights.safetensors", "network.onnx"}
    provenance = json.loads(Path(trained_model.out, "model.json").read_text())["provenance"]
    groups = [group for split in provenance["splits"].values() for group in split["groups"]]
    assert len(groups) == len(set(groups)) == 54
    assert provenance["workers"]["count"] == 2


@pytest.mark.parametrize("label", DEFECTS)
def test_predict_classifies_and_localizes_a_new_defect(trained_model, label):
    (pixels,), mask = draw_part(label, seed=5000)
    prediction = defectray.load(trained_model.out).predict(pixels)
    y, x = np.argwhere(mask).mean(axis=0)
    box = prediction.regions[0]
    assert (prediction.is_defect, prediction.label) == (True, label)
    assert box["x0"] <= x <= box["x1"] and box["y0"] <= y <= box["y1"]


def test_defect_of_an_untrained_class_is_labeled_unknown(trained_model):
    labels = []
    for seed in range(6000, 6010):
        (pixels,), _ = draw_part("good", seed)
        pixels[50:95, 70:130] = pixels[50:95, 70:130] * np.random.default_rng(seed).uniform(0.4, 1.3, (45, 60, 1))
        labels.append(defectray.load(trained_model.out).predict(pixels).label)
    assert labels.count("unknown") >= 8


def test_black_image_is_out_of_range(trained_model):
    with pytest.raises(defectray.UnreadableError, match="darker or flatter"):
        defectray.load(trained_model.out).predict(np.zeros((160, 208), np.uint8))


def test_evaluate_excludes_seen_parts_and_agrees_with_train_and_predict(trained_model, data, tmp_path):
    metrics = defectray.evaluate(trained_model.out, data, tmp_path)
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert metrics.items() >= trained_model.test_metrics.items()
    assert metrics["images"] + metrics["seen_images_left_out"] == 108
    assert (tmp_path / "index.html").read_text().count('class="pair"') >= 9
    detector = defectray.load(trained_model.out)
    rows = read_csv_rows(tmp_path / "scores.csv")
    assert [float(row["score"]) for row in rows] == pytest.approx(
        [detector.predict(row["image"]).score for row in rows]
    )

    tested = {row["image"] for row in rows}
    renamed = [replace(sample, group="") for sample in read_samples(data) if sample.image not in tested]
    seen = str(tmp_path / "seen.csv")
    write_table(seen, renamed)
    with pytest.raises(defectray.InputError, match="--include-seen"):
        defectray.evaluate(trained_model.out, seen, tmp_path)


def test_calibrate_uses_new_parts_and_never_test_parts(trained_model, data, tmp_path):
    same = defectray.calibrate(trained_model.out, data, tmp_path / "same")
    assert replace(same, out=trained_model.out) == trained_model
    assert load_package(same.out) == load_package(trained_model.out)

    new_data = write_labeled_dataset(str(tmp_path / "new_data"), good_parts=12, parts_per_defect=0, seed=900)
    recalibrated = defectray.calibrate(trained_model.out, new_data, tmp_path / "recalibrated", false_reject_rate=0.3)
    assert (recalibrated.model_id, recalibrated.calibration.good_parts, recalibrated.test_metrics) == (
        trained_model.model_id,
        12,
        None,
    )
    assert "plate-0900" in load_package(recalibrated.out).provenance["splits"]["val"]["groups"]

    tested = load_package(trained_model.out).provenance["splits"]["test"]["groups"]
    test_table = str(tmp_path / "test.csv")
    write_table(test_table, [row for row in read_samples(data) if row.group in tested])
    with pytest.raises(defectray.InputError, match="trained the model or is kept for its test"):
        defectray.calibrate(trained_model.out, test_table, tmp_path / "rejected")


def test_finished_model_is_returned_and_never_overwritten(trained_model, data, monkeypatch):
    assert defectray.train(data, trained_model.out, **TRAINING) == trained_model
    with pytest.raises(defectray.InputError, match="other data or options"):
        defectray.train(data, trained_model.out, **TRAINING, seed=1)
    monkeypatch.setattr("defectray.distributed.jobs.train._read_backbone_weights", lambda *_: {"backbone": b"other"})
    with pytest.raises(defectray.InputError, match="other data or options"):
        defectray.train(data, trained_model.out, **TRAINING)


@pytest.mark.parametrize(
    ("options", "message"), [({"workers": 5000}, "5000 CPU"), ({"device": "gpu", "workers": 99}, "99 GPU")]
)
def test_resources_that_cannot_be_acquired_are_rejected(ray_cluster, data, tmp_path, options, message):
    with pytest.raises(defectray.InputError, match=message):
        defectray.train(data, tmp_path, **options)


@pytest.mark.slow
def test_16_bit_color_class_directories_on_one_cpu(tmp_path):
    """Ray is told of a GPU that torch cannot use."""
    for seed in range(40):
        label = "good" if seed % 4 else "pit"
        pixels = (draw_part(label, seed)[0][0] * np.array([16, 12, 9])).astype(np.uint16)
        storage.write(f"{tmp_path}/data/{label}/{seed}.png", encode_png(pixels))
    output_directory = tmp_path / "model"
    resources = '{"CPU": 1, "GPU": 1}'
    process = run_cli(
        "train",
        tmp_path / "data",
        "--out",
        output_directory,
        "--steps=40",
        "--recipe=fast",
        RAY_OVERRIDE_RESOURCES=resources,
        CUDA_VISIBLE_DEVICES="99",
    )
    assert process.returncode == 0, process.stderr
    package = load_package(output_directory)
    assert package.artifact.preprocessing == Preprocessing(384**2, channels=3, white_level=4095, tile_size=1536)
    assert "Using CPUs" in process.stderr and package.artifact.settings["head_first"]
    assert package.test_metrics["image_auroc"] > 0.8


def test_workers_share_a_member_only_if_members_cannot_be_divided_among_them():
    expected = {(1, 2): 1, (2, 2): 1, (2, 4): 1, (2, 1): 2, (4, 2): 2, (3, 2): 3}  # by worker and member count
    assert {counts: compute_group_size(*counts) for counts in expected} == expected


def test_model_of_an_earlier_format_is_never_overwritten(ray_cluster, data, tmp_path):
    shutil.copytree(ROOT / "tests/stored/model-1", tmp_path / "model")
    with pytest.raises(defectray.InputError, match="other data or options"):
        defectray.train(data, tmp_path / "model", recipe="fast")
