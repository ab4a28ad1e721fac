"""Rows that are scored again although their file is unchanged, and failures that outlast their run."""

import io
import json
import math
from pathlib import Path

import pytest
from PIL import Image

from defectray import storage
from defectray.core.errors import StorageError
from defectray.result_store import compaction, frame_check, layout
from defectray.result_store.archive.selection import Selection
from defectray.result_store.failures import count_standing_failures
from store_helpers import list_pending, make_row, read_current_rows, start_run

FORMAT_1_COLUMNS = {"decoder_version": None, "input_check_id": None}
FORMAT_2_COLUMNS = FORMAT_1_COLUMNS | {"brightness": 100.0}


@pytest.fixture
def results(tmp_path):
    return str(tmp_path / "results")


def encode_frames(image_format, frame_count=1):
    first_frame, *other_frames = (Image.new("L", (8, 8), 50 * index) for index in range(frame_count))
    buffer = io.BytesIO()
    first_frame.save(buffer, image_format, save_all=frame_count > 1, append_images=other_frames)
    return buffer.getvalue()


def score_pending(results, archive, columns, score=1.0, **run_fields):
    """Return the names of the files that needed a score."""
    run = start_run(results, "model", archive, **run_fields)
    entries = list_pending(results, run)
    layout.write_rows(
        results, run, "model", [make_row(entry.path, score, entry.version) | columns for entry in entries]
    )
    return {Path(entry.path).name for entry in entries}


@pytest.mark.parametrize(
    ("columns", "score", "run_fields", "expected_names"),
    [
        (FORMAT_1_COLUMNS, 1.0, {}, {"a.JPG", "c.tif"}),
        (FORMAT_2_COLUMNS, 1.0, {}, {"c.tif"}),
        ({}, 1.0, {}, set()),
        ({}, math.nan, {}, {"a.JPG", "b.png", "c.tif"}),
        ({}, 1.0, {"input_check_id": "check"}, {"a.JPG", "b.png", "c.tif"}),
    ],
)
def test_stale_rows_are_scored_again_once(results, tmp_path, columns, score, run_fields, expected_names):
    archive = str(tmp_path / "archive")
    for name in ("a.JPG", "b.png", "c.tif"):
        storage.write(f"{archive}/{name}", encode_frames("PNG"))
    score_pending(results, archive, columns, score)

    assert score_pending(results, archive, {}, **run_fields) == expected_names
    assert score_pending(results, archive, {}, **run_fields) == set()


def test_released_rows_of_files_with_several_frames_are_scored_again(results, tmp_path, monkeypatch):
    archive = str(tmp_path / "archive")
    padding = bytes(200_000)  # only the header of a large file is read
    contents = {
        "animated.png": encode_frames("PNG", 2),
        "stereo.jpg": encode_frames("MPO", 2) + padding,
        "single.png": encode_frames("PNG"),
        "single.jpg": encode_frames("JPEG") + padding,
        "unavailable.png": encode_frames("PNG", 2),
    }
    for name, content in contents.items():
        storage.write(f"{archive}/{name}", content)
    score_pending(results, archive, FORMAT_2_COLUMNS)
    released_rows = read_current_rows(results, tmp_path)
    read_file = storage.read

    def fail_for_one_file(location):
        if location.endswith("unavailable.png"):
            raise StorageError("unavailable", location)
        return read_file(location)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "read", fail_for_one_file)
        assert score_pending(results, archive, {}, score=9.0) == {"animated.png", "stereo.jpg"}
    assert score_pending(results, archive, {}, score=9.0) == {"unavailable.png"}

    monkeypatch.setattr(frame_check, "_check_single_frame", lambda entry: pytest.fail(f"{entry.path} is read again"))
    assert score_pending(results, archive, {}) == set()
    compaction.merge_data_files(results, layout.list_data_files(results))
    assert score_pending(results, archive, {}) == set()
    for row, released_row in zip(read_current_rows(results, tmp_path), released_rows, strict=True):
        assert row == released_row if "/single." in row["path"] else row["score"] == 9


def test_failures_stand_until_they_are_resolved_excluded_or_accepted(results):
    def count_failures(statuses, errors, excludes=()):
        run = start_run(results, "model", selection=Selection("/archive", excludes=excludes).to_record())
        rows = [make_row(f"/archive/{name}", None, status=status) for name, status in statuses.items()]
        layout.write_rows(results, run, "model", rows)
        (counts,) = count_standing_failures(results, [run])
        storage.write(layout.get_summary_location(results, run), json.dumps({"errors": errors}).encode())
        return [(count.failure_count, count.processed_count) for count in counts if count.failure_count]

    assert count_failures({"a": "corrupt", "b": "corrupt", "c": "corrupt", "d": "ok"}, ["failed"]) == []
    assert count_failures({"e": "ok"}, ["failed"]) == [(3, 4)]
    assert count_failures({}, [], excludes=["a"]) == [(2, 4)]
    assert count_failures({"a": "ok", "b": "deleted"}, []) == [(1, 4)]
    assert count_failures({}, []) == []
