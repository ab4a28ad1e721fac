"""Decisions, pending rows, and the current model of each path."""

import math
import random

import pytest

import defectray
from defectray.core.decisions import decide
from defectray.result_store.archive.selection import Selection
from defectray.result_store.report_data import query_report_data
from defectray.result_store.views import select_model
from store_helpers import assert_documented_view_matches, make_row, read_current_rows, start_run, write_run
from support import run_cli

PART_PATTERN = r"/(?P<part>\w)-"


@pytest.fixture
def results(tmp_path):
    return str(tmp_path / "results")


def make_region(score):
    return {"x0": 0, "y0": 0, "x1": 4, "y1": 4, "label": "pit", "score": score, "area": 9, "page": 2}


def select_paths(prefixes=(), globs=(), excludes=()):
    return Selection("/archive", prefixes, globs, excludes).to_record()


def test_decisions_match_decide(results, tmp_path):
    scores = [-3.0, -2.0, -1.0, 0.0, 1.0]
    candidates = [make_region(score) for score in reversed(scores)]
    stored_rows = [
        make_row(f"/archive/{index}.png", score) | {"candidates": candidates[4 - index :]}
        for index, score in enumerate(scores)
    ]
    write_run(results, "model", stored_rows, review_threshold=-2.0)

    rows = read_current_rows(results, tmp_path)

    assert [row["decision"] for row in rows] == [decide(score, 0.0, -2.0) for score in scores]
    assert [row["label"] for row in rows] == ["good", "good", "good", "good", "pit"]
    assert [row["suspected_label"] for row in rows] == [None, None, "pit", "pit", None]
    assert [row["suspected_regions"] for row in rows] == [[], [], candidates[2:3], candidates[1:3], []]
    assert [row["regions"] for row in rows] == [[], [], [], [], candidates[:1]]
    assert_documented_view_matches(results, tmp_path)


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
def test_non_finite_score_is_a_failure(results, tmp_path, score):
    write_run(results, "model", [make_row("/archive/a.png", score) | {"candidates": [make_region(score)]}])

    (row,) = read_current_rows(results, tmp_path)

    assert row["status"] == "failed"
    assert [row[name] for name in ("score", "decision", "is_defect", "label", "regions")] == [None] * 5
    assert_documented_view_matches(results, tmp_path)


def test_interrupted_run_of_a_new_model_leaves_pending_rows(results, tmp_path):
    write_run(results, "old", [make_row(f"/archive/p-{index}.png", 1.0) for index in range(5)])
    write_run(results, "new", [make_row("/archive/p-0.png", -1.0)])

    rows = read_current_rows(results, tmp_path)
    process = run_cli("results", results, "--out", tmp_path / "rows.csv")

    assert [row["status"] for row in rows] == ["ok"] + ["pending"] * 4
    assert [row["decision"] for row in rows] == ["pass"] + [None] * 4
    assert "4 of 5 images are pending" in process.stdout
    assert "interrupted or is still running" in process.stderr
    assert_documented_view_matches(results, tmp_path)
    (part,) = read_current_rows(results, tmp_path, per_part=True, path_pattern=PART_PATTERN)
    assert (part["decision"], part["pending_images"]) == (None, 4)
    assert defectray.compare(results, "old", "new").not_compared == 4
    report_data = query_report_data(results, select_model(results, None), select_model(results, "old"), None, 5)
    assert report_data.totals == {"images": 5, "rejected": 0, "review": 0, "unscored": 4, "pending": 4}
    assert report_data.failures == []


def test_row_of_an_overwritten_file_is_pending_after_a_rollback(results, tmp_path):
    write_run(results, "old", [make_row("/archive/a.png", -1.0, version="1")])
    write_run(results, "new", [make_row("/archive/a.png", 1.0, version="2")])
    start_run(results, "old")

    assert [row["status"] for row in read_current_rows(results, tmp_path)] == ["pending"]
    assert_documented_view_matches(results, tmp_path)


def test_row_of_another_input_check_is_pending(results, tmp_path):
    write_run(results, "model", [make_row("/archive/a.png", -1.0), make_row("/archive/b.png", None, status="empty")])
    start_run(results, "model", input_check_id="check")

    assert [row["status"] for row in read_current_rows(results, tmp_path)] == ["pending", "empty"]
    assert_documented_view_matches(results, tmp_path)


def test_each_prefix_keeps_its_own_model(results, tmp_path):
    write_run(results, "steel", [make_row("/archive/steel/a.png", 1.0)], selection=select_paths(["steel/"]))
    fabric_rows = [make_row("/archive/fabric/a.png", 1.0)]
    write_run(results, "fabric", fabric_rows, threshold=2.0, selection=select_paths(["fabric/"]))

    rows = read_current_rows(results, tmp_path)

    assert [(row["model_id"], row["decision"]) for row in rows] == [("fabric", "pass"), ("steel", "reject")]
    assert [row["path"] for row in read_current_rows(results, tmp_path, model="steel")] == ["/archive/steel/a.png"]
    assert_documented_view_matches(results, tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_current_model_is_that_of_the_last_run_that_covered_the_path(results, tmp_path, seed):
    rng = random.Random(seed)
    directories = ["a", "a b", "it's (1)+", "缺陷", "line\nbreak"]
    paths = [f"/archive/{directory}/{name}" for directory in directories for name in ("x.png", "y.jpg", "z/x.png")]
    write_run(results, "first", [make_row(path, 1.0) for path in paths])
    expected_models = dict.fromkeys(paths, "first")
    for _ in range(9):
        prefixes = rng.sample(directories, rng.randint(0, 1))
        globs = rng.sample(["*.jpg", "[!a]*/z", "*/?.png"], rng.randint(not prefixes, 1))
        selection = Selection("/archive", prefixes, globs, rng.sample(["**/z", "a b"], rng.randint(0, 1)))
        model_id = rng.choice(["one", "two", "three"])
        start_run(results, model_id, selection=selection.to_record())
        expected_models |= dict.fromkeys(filter(selection.matches, paths), model_id)

    assert {row["path"]: row["model_id"] for row in read_current_rows(results, tmp_path)} == expected_models
    assert_documented_view_matches(results, tmp_path)


def test_review_applies_to_parts_and_comparisons(results, tmp_path):
    old_scores = {"A-1": -3.0, "A-2": -3.0, "B-1": 1.0, "C-1": -1.0, "D-1": -1.0}
    new_scores = {"A-1": -3.0, "A-2": -1.0, "B-1": -1.0, "C-1": -3.0, "D-1": 1.0}
    for model_id, scores in (("old", old_scores), ("new", new_scores)):
        rows = [make_row(f"/archive/{name}.png", score) for name, score in scores.items()]
        write_run(results, model_id, rows, review_threshold=-2.0)

    parts = read_current_rows(results, tmp_path, per_part=True, path_pattern=PART_PATTERN)

    assert [part["decision"] for part in parts] == ["review", "review", "pass", "reject"]
    assert [part["suspected_label"] for part in parts] == ["pit", "pit", None, None]
    assert parts[0]["worst_path"] == "/archive/A-2.png"
    for per_part in (False, True):
        summary = defectray.compare(results, "old", "new", per_part=per_part, path_pattern=PART_PATTERN)
        changes = {row["part"]: row["change"] for row in summary.first_rows}
        assert changes == {"A": "newly_review", "B": "newly_review", "C": "newly_passed", "D": "newly_rejected"}


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_only_an_exported_table_is_overwritten(results, tmp_path, extension):
    write_run(results, "model", [make_row("/archive/A-1.png", 1.0)])
    output_file = tmp_path / f"table.{extension}"
    for per_part in (False, True, False):
        defectray.results(results, output_file, per_part=per_part, path_pattern=PART_PATTERN)
        defectray.compare(results, "model", "model", output_file, per_part=per_part, path_pattern=PART_PATTERN)

    output_file.write_text("image,label\na.png,pit\n")

    with pytest.raises(defectray.InputError, match="is not a table of"):
        defectray.results(results, output_file)
    with pytest.raises(defectray.InputError, match="is not a table of"):
        defectray.compare(results, "model", "model", output_file)
    assert output_file.read_text() == "image,label\na.png,pit\n"


def test_released_table_is_overwritten_unless_the_user_added_a_column(results, tmp_path):
    write_run(results, "model", [make_row("/archive/a.png", 1.0)])
    output_file = tmp_path / "today.csv"
    header = "path,status,score,is_defect,label,regions,model_id,runtime,captured_at,scored_at,threshold,width,height"

    output_file.write_text(f"{header},detail,checked_by\r\n")
    with pytest.raises(defectray.InputError, match="is not a table of"):
        defectray.results(results, output_file)

    output_file.write_text(f"{header},detail\r\n")
    assert defectray.results(results, output_file).images == 1
