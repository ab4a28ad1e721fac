"""`info` describes every released format, and lists exactly the models that decide current images."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import defectray
from cli_helpers import assert_input_error, run_main
from defectray import storage
from defectray.result_store import layout
from store_helpers import make_row, start_run, write_run
from support import ROOT

STORED = ROOT / "tests/stored"


def make_selection(prefix):
    return {"prefixes": [prefix], "globs": [], "excludes": [], "include_regex": f"{prefix}.*", "exclude_regex": None}


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_a_released_model_is_described(format_version):
    directory = STORED / f"model-{format_version}"
    manifest = json.loads((directory / "model.json").read_text())
    model = defectray.info(directory)
    assert (model.kind, model.format_version, model.model_id) == ("model", format_version, manifest["id"])
    assert model.classes == manifest["scorer"]["classes"]
    assert model.calibration.threshold == manifest["calibration"]["threshold"]
    assert model.test_metrics == manifest["test_metrics"]
    assert sum(counts["images"] for counts in model.splits.values()) == 52

    process = run_main("info", directory)
    assert process.returncode == 0
    assert manifest["id"] in process.stdout
    assert f"AUROC {manifest['test_metrics']['image_auroc']:.3f}" in process.stdout
    assert json.loads(run_main("info", directory, "--json").stdout)["result"]["model_id"] == manifest["id"]


@pytest.mark.parametrize(
    ("name", "expected_state"),
    [("results-1", "unknown"), ("results-2", "succeeded"), ("results-2-path-pattern", "succeeded")],
)
def test_released_results_are_described(name, expected_state):
    expected_rows = pq.read_table(STORED / f"expected/{name}.parquet").to_pylist()
    result = json.loads(run_main("info", STORED / name, "--json").stdout)["result"]
    (live_model,) = result["live"]
    assert (result["kind"], result["images"]) == ("results", len(expected_rows))
    assert live_model["model_id"] == expected_rows[0]["model_id"]
    assert live_model["decisions"]["reject"] == sum(bool(row["is_defect"]) for row in expected_rows)
    assert live_model["last_run"]["state"] == expected_state
    assert f"Live for /srv/archive: model {live_model['model_id']}" in run_main("info", STORED / name).stdout


def test_a_model_whose_images_newer_runs_cover_is_not_live(tmp_path):
    results = str(tmp_path)
    write_run(results, "old", [make_row(f"/archive/{name}/1.png", -1) for name in ("a", "b", "c")])
    write_run(results, "new", [make_row("/archive/a/1.png", 1)], selection=make_selection("a/"))
    write_run(results, "new", [make_row("/archive/b/1.png", -1)], selection=make_selection("b/"))
    assert [live_model.model_id for live_model in defectray.info(results).live] == ["new", "old"]

    run = start_run(results, "side", station="side", selection=make_selection("c/"))
    description = defectray.info(results)
    new_model, side_model = description.live
    assert new_model.decisions == {"pass": 1, "review": 0, "reject": 1}
    assert [filters["prefix"] for filters in new_model.filters] == [["b/"], ["a/"]]
    assert (side_model.station, side_model.statuses, side_model.last_run.state) == (
        "side",
        {"pending": 1},
        "unfinished",
    )
    assert [(history.model_id, history.runs) for history in description.models] == [("side", 1), ("new", 2), ("old", 1)]
    assert "Not live: model old" in run_main("info", results).stdout

    storage.write(layout.get_summary_location(results, run), b'{"errors": ["Too many failures."]}')
    assert defectray.info(results).last_run.state == "failed"


def test_results_without_rows_have_no_live_model(tmp_path):
    start_run(str(tmp_path), "model")
    description = defectray.info(tmp_path)
    assert (description.images, description.live, description.last_run.state) == (0, [], "unfinished")


def test_other_locations_are_refused(tmp_path):
    assert_input_error(run_main("info", tmp_path / "missing"), "does not exist")
    assert_input_error(run_main("info", STORED / "archive"), "neither a model nor results")
    assert_input_error(run_main("info", STORED / "model-3/model.json"), "is a file")
    model = shutil.copytree(STORED / "model-3", tmp_path / "model")
    (model / "weights.safetensors").write_bytes(b"")
    assert_input_error(run_main("info", model), "is damaged")
