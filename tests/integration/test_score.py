"""`defectray.score` end to end: statuses, incremental runs, summaries and model selection."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest

import defectray
from defectray import storage
from defectray.data.demo_data import draw_part
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import load_package, save_package
from store_helpers import assert_documented_view_matches, read_current_rows
from support import read_csv_rows, read_files


def draw_image(label, seed):
    views, _ = draw_part(label, seed)
    return views[0]


def create_png(label, seed):
    return encode_png(draw_image(label, seed))


def assert_rows_match_predictions(rows, model_directory):
    predictor = defectray.load(model_directory)
    for row in rows:
        if row["status"] == "ok":
            expected = predictor.predict(row["path"])
            assert row["score"] == pytest.approx(expected.score)
            assert (row["is_defect"], row["label"]) == (expected.is_defect, expected.label)
            assert len(row["regions"]) == len(expected.regions)
            assert (row["decision"], row["suspected_label"]) == (expected.decision, expected.suspected_label)
            assert len(row["suspected_regions"]) == len(expected.suspected_regions)
        else:
            assert (row["score"], row["is_defect"], row["label"]) == (None, None, None)


def test_every_image_gets_a_row_and_only_changes_are_rescored(trained_model, directory, tmp_path):
    archive = f"{directory}/archive"
    results_directory = f"{directory}/results"
    files = {
        "a/good.png": create_png("good", 1),
        "a/b/=缺陷 '1'+%20.PNG": create_png("pit", 2),
        "truncated.png": create_png("good", 3)[:2000],
        "empty.jpg": b"",
        "text.jpg": b"not an image",
        "black.png": encode_png(np.zeros((160, 208), np.uint8)),
        "notes.txt": b"",
        "._good.png": b"",
    }
    for name, content in files.items():
        storage.write(f"{archive}/{name}", content)
    summary = defectray.score(trained_model.out, archive, results_directory)
    assert summary.statuses == {"ok": 2, "truncated": 1, "empty": 1, "not_an_image": 1, "out_of_range": 1}
    assert summary.other_files == 2
    rows = read_current_rows(results_directory, tmp_path)
    assert len(rows) == len({row["path"] for row in rows}) == 6
    assert_rows_match_predictions(rows, trained_model.out)

    # The second run scores only the changed file and the new file.
    storage.write(f"{archive}/a/good.png", create_png("scratch", 4))
    storage.write(f"{archive}/new.png", create_png("good", 5))
    summary = defectray.score(trained_model.out, archive, results_directory)
    assert summary.statuses == {"ok": 2}
    assert summary.already_scored == 5
    table = f"{directory}/current.csv"
    assert defectray.results(results_directory, table).images == 7
    changed_row = next(row for row in read_csv_rows(table) if row["path"].endswith("a/good.png"))
    assert changed_row["is_defect"] == "true"
    assert json.loads(changed_row["regions"])[0]["label"] == "scratch"

    # A dry run counts the changes and writes nothing.
    storage.remove_files([f"{archive}/new.png"])
    storage.write(f"{archive}/truncated.png", create_png("good", 3))
    storage.write(f"{archive}/a/newer.png", create_png("good", 6))
    files_before = read_files(results_directory)
    dry_run = defectray.score(trained_model.out, archive, results_directory, dry_run=True)
    assert (dry_run.new, dry_run.changed, dry_run.deleted) == (1, 1, 1)
    assert (dry_run.already_scored, dry_run.other_files) == (5, 2)
    assert read_files(results_directory) == files_before


def test_non_utf8_names_get_rows_and_missing_files_are_retried(trained_model, tmp_path):
    archive = tmp_path / "archive"
    archive.mkdir()
    (archive / os.fsdecode(b"caf\xe9.png")).write_bytes(create_png("good", 1))
    (archive / "link.png").symlink_to(tmp_path / "missing.png")
    (archive / "loop").symlink_to(archive)
    assert defectray.score(trained_model.out, archive, tmp_path / "results").statuses == {"ok": 1, "vanished": 1}
    assert defectray.score(trained_model.out, archive, tmp_path / "results").statuses == {"vanished": 1}


def test_unmounted_directory_failed_run_and_moved_archive(trained_model, tmp_path):
    archive = tmp_path / "archive"
    results_directory = tmp_path / "results"
    storage.write(f"{archive}/day-1/a.png", create_png("good", 1))
    storage.write(f"{archive}/day-1/broken.png", b"not an image")
    storage.write(f"{archive}/mount/b.png", create_png("pit", 2))
    (archive / "latest").symlink_to("day-1")
    summary = defectray.score(trained_model.out, archive, results_directory, max_failures=0)
    assert summary.statuses == {"ok": 2, "not_an_image": 1}

    moved_archive = archive.rename(tmp_path / "moved")
    (moved_archive / "mount/b.png").unlink()
    summary = defectray.score(trained_model.out, moved_archive, results_directory, max_failures=0)
    assert (summary.statuses, summary.deleted) == ({}, 0)
    assert summary.empty_directories == [f"{moved_archive}/mount"]
    assert "--confirm-deletions" in summary.errors[0]
    assert "still have no score" in summary.errors[1]

    archive.symlink_to(moved_archive)
    summary = defectray.score(trained_model.out, archive, results_directory, confirm_deletions=True)
    assert (summary.statuses, summary.deleted, summary.errors) == ({}, 1, [])
    paths = [row["path"] for row in read_current_rows(results_directory, tmp_path)]
    assert paths == [f"{moved_archive}/day-1/a.png", f"{moved_archive}/day-1/broken.png"]


def test_summary_counts_the_run_and_warns_of_brightness_drift(trained_model, tmp_path):
    archive = tmp_path / "archive"
    results_directory = tmp_path / "results"
    for index in range(40):
        pixels = draw_image("good" if index % 10 else "pit", 7000 + index)
        for prefix, gain in (("bright", 1), ("dim", 0.55)):
            content = encode_png((pixels * gain).astype(np.uint8))
            storage.write(f"{archive}/{prefix}/p{index // 2}_{index}.png", content)

    summary = defectray.score(trained_model.out, archive, results_directory, prefix="bri")
    assert (summary.statuses, summary.warnings, summary.errors) == ({"ok": 40}, [], [])
    rows = read_current_rows(results_directory, tmp_path)
    stored_summary = json.loads(storage.read(summary.summary_file))
    assert stored_summary["labels"] == Counter(row["label"] for row in rows)
    assert stored_summary["score_quantiles"]["p50"] == pytest.approx(np.median([row["score"] for row in rows]))

    (archive / "bright/p0_0.png").unlink()
    summary = defectray.score(trained_model.out, archive, results_directory, path_pattern=r"/(?P<part>p\d+)_")
    assert (summary.already_scored, summary.deleted) == (39, 1)
    assert summary.drift["brightness"].drifted
    assert not summary.drift["centre_x"].drifted
    assert any("lamp" in warning for warning in summary.warnings)
    assert defectray.results(results_directory, tmp_path / "parts.csv", per_part=True).parts == 20
    assert_documented_view_matches(results_directory, tmp_path)


def test_last_run_selects_the_model_and_threshold(trained_model, data, archive, tmp_path):
    results_directory = tmp_path / "results"
    package = load_package(trained_model.out)
    other_artifact = replace(package.artifact, input_range=replace(package.artifact.input_range, min_contrast=1.0))
    save_package(replace(package, artifact=other_artifact), str(tmp_path / "other"))
    strict_model = defectray.calibrate(trained_model.out, data, tmp_path / "strict", false_reject_rate=0.9)

    assert defectray.score(trained_model.out, archive, results_directory).statuses == {"ok": 60}
    assert defectray.score(tmp_path / "other", archive, results_directory).statuses == {"ok": 60}
    assert {row["model_id"] for row in read_current_rows(results_directory, tmp_path)} == {other_artifact.id}

    # A recalibrated model keeps its id, so nothing is rescored.
    assert defectray.score(tmp_path / "strict", archive, results_directory).statuses == {}
    rows = read_current_rows(results_directory, tmp_path)
    assert {row["model_id"] for row in rows} == {trained_model.model_id}
    assert {row["threshold"] for row in rows} == {strict_model.calibration.threshold}
    changes = defectray.compare(results_directory, trained_model.out, strict_model.out).changes
    assert changes["newly_rejected"] == sum(changes.values()) > 15
    for model in (trained_model.out, other_artifact.id):
        model_rows = read_current_rows(results_directory, tmp_path, model=model)
        assert 6 <= sum(row["is_defect"] for row in model_rows) < 20
    assert_documented_view_matches(results_directory, tmp_path)


def test_gpu_stages_match_cpu_scores(trained_model, archive, tmp_path):
    """Ray is configured with one CPU and one GPU. Without a real GPU, torch runs the GPU stage on the CPU."""
    small_archive = shutil.copytree(archive, tmp_path / "small", ignore=shutil.ignore_patterns("000[1-9]*"))
    for path in sorted(small_archive.rglob("*.png"))[::2]:
        cv2.imwrite(str(path.with_suffix(".jpg")), cv2.imread(str(path)))
        path.unlink()
    results_directory = tmp_path / "results"
    program = f"""
import defectray
from defectray.distributed import resources
resources._is_cuda_available_on_worker = lambda timeout_seconds: True
defectray.score({trained_model.out!r}, {str(small_archive)!r}, {str(results_directory)!r}, device="gpu-decode")
"""
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 1}'}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=1200)

    rows = read_current_rows(results_directory, tmp_path)
    assert len(rows) == 10
    assert all(row["runtime"].startswith("torch") for row in rows)
    predictor = defectray.load(trained_model.out)
    expected = [predictor.predict(row["path"]).score for row in rows]
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=0.05 * np.std(expected))
