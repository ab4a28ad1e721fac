"""`compare`, `results --per-part`, and path patterns."""

from datetime import UTC, datetime

import pytest

import defectray
from store_helpers import make_row, read_current_rows, write_run
from support import read_csv_rows, run_cli

PATTERN = r"(?P<date>\d{4}-\d\d-\d\d)/(line|cam)-(?P<part>[^_]+)_(?P<time>\d{6})"
NO_ROW = object()
# The threshold is 0, and None is a row without a score.
SCORES = [
    # part, view, old score, new score
    ("=A'1", 1, -1, 3),
    ("=A'1", 2, -1, -1),
    ("=A'1", 3, NO_ROW, -1),
    ("B", 1, 2, -1),
    ("C", 1, 2, -1),
    ("C", 2, -1, 2),
    ("D", 1, -1, None),
    ("D", 2, -1, -1),
    ("E", 1, -1, -1),
    ("F", 1, 2, -1),
    ("F", 2, -1, NO_ROW),
    ("G", 1, NO_ROW, 5),
]


def build_path(part, view):
    return f"/archive/2027-07-01/line-{part}_10300{view}.png"


@pytest.fixture
def results(tmp_path):
    old_rows = [make_row("/archive/overwritten.png", -1, version="old")]
    new_rows = [make_row("/archive/overwritten.png", 1, version="new")]
    for part, view, old_score, new_score in SCORES:
        if old_score is not NO_ROW:
            old_rows.append(make_row(build_path(part, view), old_score))
        if new_score is not NO_ROW:
            new_rows.append(make_row(build_path(part, view), new_score))
    results_directory = str(tmp_path / "results")
    write_run(results_directory, "old", old_rows)
    write_run(results_directory, "new", new_rows)
    return results_directory


def test_compare_lists_newly_rejected_images_first(results, tmp_path):
    summary = defectray.compare(results, "old", "new", tmp_path / "changes.csv")

    assert summary.changes == {
        "newly_rejected": 2,
        "newly_unscored": 1,
        "newly_review": 0,
        "newly_passed": 3,
        "newly_scored": 0,
    }
    assert summary.unchanged == 3
    assert summary.not_compared == 4
    rows = read_csv_rows(tmp_path / "changes.csv")
    assert len(rows) == 6
    assert [row["path"] for row in rows[:2]] == [build_path("=A'1", 1), build_path("C", 2)]
    assert rows[0]["old_label"] == "good"
    assert rows[0]["new_label"] == "pit"


def test_compare_per_part_uses_the_decision_over_all_views(results, tmp_path):
    output_file = tmp_path / "parts.csv"

    process = run_cli("compare", results, "old", "new", "--per-part", "--path-pattern", PATTERN, "--out", output_file)

    assert "newly rejected 1" in process.stdout, process.stderr
    assert "=A'1, good (-1.00) to pit (3.00)" in process.stdout
    changes = {row["part"]: row["change"] for row in read_csv_rows(output_file)}
    assert changes == {"'=A'1": "newly_rejected", "B": "newly_passed", "D": "newly_unscored", "F": "newly_unscored"}


def test_results_per_part_aggregates_all_views(results, tmp_path):
    rows = read_current_rows(results, tmp_path, per_part=True, path_pattern=PATTERN, time_zone="Europe/Berlin")

    assert {row["part"]: row["label"] for row in rows} == {
        "/archive/overwritten.png": "pit",
        "=A'1": "pit",
        "B": "good",
        "C": "pit",
        "D": None,
        "E": "good",
        "F": None,  # its second view is pending
        "G": "pit",
    }
    (part_c,) = (row for row in rows if row["part"] == "C")
    assert part_c["images"] == 2
    assert part_c["defective_images"] == 1
    assert part_c["worst_path"] == build_path("C", 2)
    assert part_c["captured_at"] == datetime(2027, 7, 1, 8, 30, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("path", "pattern", "time_format"),
    [
        ("2027/07/01/103001.png", r"(?P<time>[\d/]{17})", None),
        ("x(1)_2027-07-01T10-30-01.250.png", r"[(]\d\)_(?:a)?(?P<time>.*)\.png", None),
        ("01.07.27/10h30m01.png", r"(?P<date>[\d.]{8})/(?P<time>\w+)", "%d.%m.%y %Hh%Mm%S"),
    ],
)
def test_capture_time_is_parsed_from_the_path(tmp_path, path, pattern, time_format):
    results_directory = str(tmp_path / "results")
    write_run(results_directory, "model", [make_row(path, 1.0)])

    (row,) = read_current_rows(results_directory, tmp_path, path_pattern=pattern, time_format=time_format)

    assert row["captured_at"] == datetime(2027, 7, 1, 10, 30, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_part": True}, "needs a --path-pattern"),
        ({"path_pattern": "line-(.)"}, "must name its groups"),
        ({"path_pattern": "(?P<part>"}, "Cannot use"),
        ({"path_pattern": "nothing'; DROP(?P<part>.)"}, "finds no part in any path"),
        ({"path_pattern": r"(?P<time>10300\d)"}, "--time-format"),
        ({"path_pattern": PATTERN, "time_zone": "Nowhere"}, "Nowhere"),
        ({"path_pattern": PATTERN, "time_format": "%Q"}, "Cannot use"),
        ({"model": "unknown"}, "nor the id"),
    ],
)
def test_invalid_options_raise_input_error(results, tmp_path, options, message):
    with pytest.raises(defectray.InputError, match=message):
        read_current_rows(results, tmp_path, **options)
