"""`run` with the real listing, scoring and store, in one process."""

import shutil

import duckdb
import numpy as np
import pytest

import defectray
from cli_helpers import run_main
from defectray.distributed.scoring import stages
from defectray.imaging.decode import decode_image, encode_png
from defectray.result_store import views
from defectray.result_store.archive import mounts
from station_helpers import replace_ray, write_inspection
from store_helpers import assert_documented_view_matches, query_documented_view, read_current_rows
from stored_files import (
    ARCHIVE_DIRECTORY,
    OUTPUTS_DIRECTORY,
    STORED_DIRECTORY,
    read_expected_predictions,
    read_json,
)
from support import read_files

PART_PATTERN = r"/(?P<part>\w)_[a-z]+\.png"
IMAGES = {"A_top": "good", "A_side": "good", "B_top": "pit", "B_side": "good", "C_top": "good"}
TOP = {"name": "top", "glob": "*_top.png", "model": str(STORED_DIRECTORY / "model-3")}
SIDE = {"name": "side", "glob": "*_side.png", "model": str(STORED_DIRECTORY / "model-2")}


@pytest.fixture(autouse=True)
def fetched_paths(monkeypatch):
    return replace_ray(monkeypatch)


@pytest.fixture(autouse=True)
def archive(tmp_path):
    directory = tmp_path / "archive"
    directory.mkdir()
    for name, label in IMAGES.items():
        shutil.copy(ARCHIVE_DIRECTORY / f"{label}-gray.png", directory / f"{name}.png")
    return directory


def run_stations(directory, *stations, **keys):
    return defectray.run(write_inspection(directory, list(stations), path_pattern=PART_PATTERN, **keys))


def read_images(directory, *columns, **options):
    rows = read_current_rows(directory / "results", directory, **options)
    return {row["path"].rpartition("/")[2][:-4]: tuple(row[name] for name in columns) for row in rows}


def read_parts(directory, **options):
    rows = read_current_rows(directory / "results", directory, per_part=True, **options)
    return {row["part"]: (row["decision"], row["missing_stations"]) for row in rows}


def test_each_image_gets_its_station_and_a_part_needs_every_view(tmp_path, archive, fetched_paths):
    summary = run_stations(tmp_path, TOP, SIDE, report="report")

    assert (summary.errors, len(fetched_paths)) == ([], 5)
    assert (tmp_path / "report/index.html").exists()
    assert [station.statuses for station in summary.stations.values()] == [{"ok": 3}, {"ok": 2}]
    images = read_images(tmp_path, "station", "model_id")
    assert images["A_top"] == ("top", read_expected_predictions("model-3")["model_id"])
    assert images["A_side"] == ("side", read_expected_predictions("model-2")["model_id"])
    expected_parts = {"A": ("pass", None), "B": ("reject", None), "C": (None, "side")}
    assert read_parts(tmp_path) == read_parts(tmp_path, model=TOP["model"]) == expected_parts
    assert_documented_view_matches(tmp_path / "results", tmp_path)

    (archive / "A_side.png").rename(tmp_path / "A_side.png")
    summary = run_stations(tmp_path, TOP, SIDE)
    assert [station.deleted for station in summary.stations.values()] == [0, 1]
    assert read_parts(tmp_path)["A"] == (None, "side")

    (tmp_path / "A_side.png").rename(archive / "A_side.png")
    assert run_stations(tmp_path, TOP, SIDE | {"required": False}).stations["side"].restored == 1
    assert read_parts(tmp_path)["C"] == ("pass", None)
    assert len(fetched_paths) == 5


def test_new_rule_fetches_nothing_and_new_model_only_its_station(tmp_path, fetched_paths):
    run_stations(tmp_path, TOP, SIDE)
    fetched_paths.clear()
    strict_top = TOP | {"rules": {"min_area": 100_000}}
    inspection = write_inspection(tmp_path, [strict_top, SIDE])
    for per_part in (False, True):
        comparison = defectray.compare(
            tmp_path / "results", TOP["model"], TOP["model"], rules=inspection, station="top", per_part=per_part
        )
        assert [(row["change"], row["rule"]) for row in comparison.first_rows] == [("newly_passed", "min_area")]
    assert read_images(tmp_path, "decision", "rule")["B_top"] == ("reject", None)

    run_stations(tmp_path, strict_top, SIDE)
    assert read_images(tmp_path, "decision", "rule")["B_top"] == ("pass", "min_area")
    assert fetched_paths == []
    with pytest.raises(duckdb.Error, match="A station has rules"):
        query_documented_view(tmp_path / "results")
    results_directory = str(tmp_path / "results")
    assert views.select_previous_models(results_directory, views.select_model(results_directory, None)) is None

    run_stations(tmp_path, strict_top, SIDE | {"model": TOP["model"]})
    assert sorted(path.rpartition("/")[2] for path in fetched_paths) == ["A_side.png", "B_side.png"]
    images = read_images(tmp_path, "station", "rule", model=TOP["model"])
    assert (images["B_top"], images["B_side"]) == (("top", "min_area"), ("side", None))
    previous = views.select_previous_models(results_directory, views.select_model(results_directory, None))
    assert {run.station: run.model for run in previous.runs} == {"top": TOP["model"], "side": SIDE["model"]}


def test_mask_that_is_added_later_uses_the_stored_map(tmp_path, archive):
    run_stations(tmp_path, TOP)
    mask = np.full(decode_image((archive / "B_top.png").read_bytes()).shape, 255, np.uint8)
    mask[0, 0] = 0
    (tmp_path / "mask.png").write_bytes(encode_png(mask))
    run_stations(tmp_path, TOP | {"rules": {"ignore_mask": "mask.png"}})
    assert read_images(tmp_path, "decision", "rule")["B_top"] == ("pass", "ignore_mask")


def test_mount_point_that_disappears_keeps_its_rows_until_confirmed(tmp_path, archive, monkeypatch):
    for directory in ("line 2/day", "expired"):
        (archive / directory).mkdir(parents=True)
    (archive / "B_top.png").rename(archive / "line 2/day/B_top.png")
    (archive / "C_top.png").rename(archive / "expired/C_top.png")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    mounts.MOUNT_TABLE.write_text(f"/dev/sda1 / ext4 rw 0 0\nnas:/images {archive}/line\\0402 nfs rw 0 0\n")
    inspection = write_inspection(tmp_path, [TOP])
    defectray.run(inspection)

    mounts.MOUNT_TABLE.write_text("")
    for directory in ("line 2", "expired"):
        shutil.rmtree(archive / directory)
    (error,) = defectray.run(inspection).errors
    assert f"{archive}/line 2" in error
    assert read_images(tmp_path, "decision") == {"A_top": ("pass",), "B_top": ("reject",)}
    assert defectray.run(inspection, confirm_deletions=True).stations["top"].deleted == 1


def test_stored_summary_has_the_documented_keys(tmp_path):
    record = read_json(run_stations(tmp_path, TOP).stations["top"].summary_file)
    released_keys = set(read_json(OUTPUTS_DIRECTORY / "summary.json"))
    assert set(record) == released_keys | {"decisions", "review_threshold", "empty_directories"}


def test_unmatched_and_ambiguous_images_are_reported(tmp_path, archive):
    shutil.copy(archive / "A_top.png", archive / "D_rear.png")
    inspection = write_inspection(tmp_path, [TOP, SIDE | {"glob": ["*_side.png", "C_*"]}])

    dry_run = defectray.run(inspection, dry_run=True)
    assert not (tmp_path / "results").exists()
    process = run_main("run", inspection)

    assert (dry_run.unmatched_examples, dry_run.ambiguous_examples) == (
        [f"{archive}/D_rear.png"],
        [f"{archive}/C_top.png"],
    )
    assert process.returncode == 1
    assert "1 images match several stations" in process.stderr
    assert read_images(tmp_path, "status", "decision")["C_top"] == ("ambiguous", None)
    assert_documented_view_matches(tmp_path / "results", tmp_path)

    summary = run_stations(tmp_path, TOP, SIDE, exclude="*_rear.png")
    assert (summary.unmatched, summary.ambiguous, summary.errors) == (0, 0, [])
    assert read_images(tmp_path, "station", "decision")["C_top"] == ("top", "pass")


@pytest.mark.parametrize(
    ("fault", "key"),
    [
        ({"model": "missing"}, "stations[1].model"),
        ({"rules": {"ignore_mask": "missing.png"}}, "stations[1].rules.ignore_mask"),
        ({"rules": {"classes": {"scrach": {"min_area": 1}}}}, "stations[1].rules.classes"),
    ],
)
def test_broken_station_does_not_stop_the_others(tmp_path, fault, key):
    summary = run_stations(tmp_path, TOP, SIDE | fault)

    assert summary.stations["top"].statuses == {"ok": 3}
    assert key in summary.broken_stations["side"]
    assert (summary.unmatched, len(summary.errors)) == (0, 1)
    assert read_parts(tmp_path)["A"] == (None, "side")


def test_model_that_a_worker_cannot_load_fails_only_its_station(tmp_path, monkeypatch):
    create_backend = stages.create_reference_backend

    def create_top_backend(artifact, threads):
        if artifact.id != read_expected_predictions("model-3")["model_id"]:
            raise RuntimeError("unsupported operator")
        return create_backend(artifact, threads=threads)

    monkeypatch.setattr(stages, "create_reference_backend", create_top_backend)
    summary = run_stations(tmp_path, TOP, SIDE)

    assert [station.statuses for station in summary.stations.values()] == [{"ok": 3}, {"failed": 2}]
    assert [error.partition(":")[0] for error in summary.errors] == ["Station side"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stations: []", "stations: List should have at least 1"),
        ("stations: [{name: a, model: m}]", "stations[0].glob: This key is required"),
        ("stations: [{name: a, glob: a, model: m, rules: {min_aera: 1}}]", "stations[0].rules.min_aera: Unknown"),
        ("stations: [{name: a, glob: a, model: m, rules: {classes: {1: {threshold: nan}}}}]", "classes.1.threshold"),
        ("stations: [{name: a, glob: a, model: m}, {name: a, glob: b, model: m}]", "stations[1].name"),
        ("stations: [{name: a, glob: a, model: m}, {name: b, glob: a, model: m}]", "stations[1].glob"),
        ("stations: [{name: a, glob: ../a, model: m}]", "stations[0].glob"),
        ("stations: [{name: a, glob: a, model: m}]", "stations[0].model"),
        ("stations: [{name: a, glob: a, model: m}]\npath_pattern: '(?P<part>'", "path_pattern"),
        ("stations: [{name: a, glob: *.png, model: m}]", "line 3"),
        pytest.param("stations:\n" + "- " * 2000, "is not valid YAML", id="nested"),
        ("archive: other", "line 3 is not valid YAML: this key appears twice"),
        ("notify: https://hooks.invalid/secret", "notify: Input should be a mapping"),
        ("notify: {https://hooks.invalid/secret}", "notify.webhook_url_env"),
    ],
)
def test_invalid_file_is_refused_before_any_work(tmp_path, text, message):
    inspection = tmp_path / "inspection.yaml"
    inspection.write_text(f"archive: archive\nresults: results\n{text}")
    files_before = read_files(str(tmp_path))

    with pytest.raises(defectray.InputError) as error:
        defectray.run(inspection)

    assert message in str(error.value)
    assert "secret" not in str(error.value)
    assert read_files(str(tmp_path)) == files_before
