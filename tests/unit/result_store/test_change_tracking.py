"""Incremental scoring over consecutive and concurrent runs."""

import os
import random
import shutil
from itertools import batched
from pathlib import Path

import pytest

from defectray import storage
from defectray.distributed.scoring.pending import ScoringRequest, find_pending
from defectray.result_store import compaction, layout
from defectray.result_store.archive.key_ranges import KeyRange
from defectray.result_store.archive.selection import Selection
from defectray.result_store.database import open_database, query_data_files
from defectray.result_store.run_metrics import compute_run_metrics
from defectray.result_store.schema import RunRecord
from defectray.storage.entry import FileEntry
from store_helpers import (
    assert_documented_view_matches,
    compact_results,
    list_pending,
    make_row,
    read_current_scores,
    start_run,
    write_run,
)


@pytest.fixture
def archive_directory(tmp_path):
    return str(tmp_path / "archive")


@pytest.fixture
def results(tmp_path):
    return str(tmp_path / "results")


def write_version(path, version):
    """Write a file whose `FileEntry.version` depends only on the integer `version`."""
    storage.write(path, str(version).encode())
    os.utime(path, ns=(version, version))


@pytest.mark.parametrize("seed", range(3))
def test_each_version_is_scored_once_and_results_match_the_archive(archive_directory, results, tmp_path, seed):
    rng = random.Random(seed)
    paths = [f"{archive_directory}/{line}/{day}/{name}.png" for line in "abc" for day in range(6) for name in "xy"]
    version_by_path = {}
    scored = set()
    for _ in range(14):
        for path in rng.sample(paths, 12):
            version_by_path[path] = rng.randint(1, 3)
            write_version(path, version_by_path[path])
        deleted_directory = f"{archive_directory}/{rng.choice('abc')}/{rng.randrange(6)}"
        shutil.rmtree(deleted_directory, ignore_errors=True)
        version_by_path = {
            path: version for path, version in version_by_path.items() if not path.startswith(deleted_directory)
        }
        model_id = rng.choice(["one", "one", "two"])
        prefix = rng.choice(["", "", "b/"])
        absolute_prefix = f"{archive_directory}/{prefix}"
        selection = Selection(archive_directory, [prefix] if prefix else [])
        run = start_run(results, model_id, archive_directory, selection=selection.to_record())
        previous_scores = read_current_scores(results, tmp_path)

        pending = list_pending(results, run, rng.randint(1, 3), prefixes=[prefix] if prefix else [])

        selected = {path: version for path, version in version_by_path.items() if path.startswith(absolute_prefix)}
        expected = {(model_id, path, version) for path, version in selected.items()} - scored
        assert sorted((model_id, entry.path, version_by_path[entry.path]) for entry in pending) == sorted(expected)
        scored |= expected

        # The version doubles as the score, so that a stale row is detectable.
        for entries in batched(pending, 4, strict=False):
            rows = [make_row(entry.path, version_by_path[entry.path], entry.version) for entry in entries]
            layout.write_rows(results, run, model_id, rows)
        if rng.random() < 0.5:
            compact_results(results)

        unselected = {path: score for path, score in previous_scores.items() if not path.startswith(absolute_prefix)}
        assert read_current_scores(results, tmp_path) == unselected | selected
    assert_documented_view_matches(results, tmp_path)


def test_deletion_applies_to_every_model_and_preserves_history(archive_directory, results, tmp_path):
    write_version(f"{archive_directory}/kept.png", 1)
    write_run(results, "old", [make_row(f"{archive_directory}/deleted.png", 1.0), make_row("/other/a.png", 2.0)])

    list_pending(results, start_run(results, "new", archive_directory))

    assert read_current_scores(results, tmp_path, model="old") == {"/other/a.png": 2.0}
    query = "SELECT status FROM stored_rows WHERE path LIKE '%deleted.png' ORDER BY run_id"
    with open_database() as database:
        history = query_data_files(results, database, lambda: database.execute(query).fetchall())
    assert history == [("ok",), ("deleted",)]


@pytest.mark.parametrize("has_history", [False, True])
def test_first_batch_is_yielded_before_the_listing_ends(results, monkeypatch, has_history):
    if has_history:
        write_run(results, "model", [make_row("/archive/old.png", 1.0)])
    run = start_run(results, "model", archive=results)  # the run's archive must exist
    request = ScoringRequest(results, [run], Selection("/archive"), retry_broken=False, dry_run=False)
    key_range = KeyRange("/archive/", "/archive0", ["/archive/"])
    batches = find_pending(request, layout.list_data_files(results), 1, (0, key_range))
    listed_pages = []

    def list_fake_pages(*_):
        for page_index in range(50):
            listed_pages.append(page_index)
            yield [FileEntry(f"/archive/{page_index}/{index}.png", 1, 0.0, "1") for index in range(1000)]

    monkeypatch.setattr(storage, "list_recursive", list_fake_pages)
    entries, _ = next(batches)
    batches.close()

    assert entries
    assert listed_pages == [0]


def test_storage_errors_are_retried_and_broken_files_only_on_request(archive_directory, results):
    for status in ("ok", "denied", "truncated"):
        write_version(f"{archive_directory}/{status}.png", 1)
    run = start_run(results, "model", archive_directory)
    rows = [make_row(entry.path, None, entry.version, Path(entry.path).stem) for entry in list_pending(results, run)]
    layout.write_rows(results, run, "model", rows)

    def list_retried_statuses(retry_broken):
        next_run = start_run(results, "model", archive_directory)
        return {Path(entry.path).stem for entry in list_pending(results, next_run, retry_broken=retry_broken)}

    assert list_pending(results, run) == []
    assert list_retried_statuses(retry_broken=False) == {"denied"}
    assert list_retried_statuses(retry_broken=True) == {"denied", "truncated"}


def test_rows_of_concurrent_runs_are_not_marked_deleted(archive_directory, results, tmp_path):
    write_version(f"{archive_directory}/a.png", 1)
    earlier_run, run, later_run = (start_run(results, "model", archive_directory) for _ in range(3))
    for other_run in (earlier_run, later_run):
        layout.write_rows(results, other_run, "model", [make_row(f"{archive_directory}/{other_run.id}.png", 1.0)])

    list_pending(results, run)

    assert len(read_current_scores(results, tmp_path)) == 2


def test_new_run_sorts_after_a_run_with_a_future_timestamp(results):
    layout.record_run(results, RunRecord("29990101T000000000000-abcdef", "old", "old", 0.0, "/archive"))

    run = start_run(results, "new")

    assert layout.get_last_run(results) == run


def test_merge_preserves_the_metrics_of_concurrent_runs(results):
    runs = [start_run(results, "model") for _ in range(2)]
    for run in runs * 2:
        layout.write_rows(results, run, "model", [make_row("a", 1.0), make_row("b", None, status="denied")])

    compaction.merge_data_files(results, layout.list_data_files(results))

    for run in runs:
        assert compute_run_metrics(results, [run])[0].statuses == {"ok": 1, "denied": 1}
