"""Compaction under interruption and concurrency, on disk and on S3."""

from datetime import UTC, datetime

import pytest

import defectray
from defectray import storage
from defectray.result_store import compaction, layout
from defectray.result_store.database import open_database, query_data_files
from store_helpers import compact_results, make_row, read_current_scores, write_run

RUN_COUNT = 12
EXPECTED_SCORES = {str(run_index): run_index for run_index in range(RUN_COUNT)} | {"denied": None}


@pytest.fixture
def results(directory):
    """One small data file per run. Each has one new image, and one image that is denied in every run."""
    denied_row = make_row("denied", None, status="denied") | {"scored_at": datetime(2020, 1, 1, tzinfo=UTC)}
    for run_index in range(RUN_COUNT):
        write_run(directory, "model", [make_row(str(run_index), run_index), denied_row])
    return directory


def read_stored_paths(results, data_files=None):
    """Return the path of every stored row, including duplicates."""
    with open_database() as database:
        rows = query_data_files(
            results, database, lambda: database.execute("SELECT path FROM stored_rows").fetchall(), data_files
        )
    return [path for (path,) in rows]


def test_interrupted_and_overlapping_merges_lose_no_rows(results, tmp_path, monkeypatch):
    (first_group,) = compaction.plan_merges(layout.list_data_files(results))
    with monkeypatch.context() as patch:
        patch.setattr(storage, "remove_files", lambda _: None)  # as if killed before removing the source files
        compaction.merge_data_files(results, first_group)
    assert read_current_scores(results, tmp_path) == EXPECTED_SCORES

    (second_group,) = compaction.plan_merges(layout.list_data_files(results))
    compaction.merge_data_files(results, first_group[:6])
    compaction.merge_data_files(results, second_group)
    compaction.merge_data_files(results, layout.list_data_files(results))

    assert read_current_scores(results, tmp_path) == EXPECTED_SCORES
    assert sorted(read_stored_paths(results)) == sorted(EXPECTED_SCORES)


def test_query_is_retried_after_a_merge_removes_its_files(results):
    stale_files = layout.list_data_files(results)
    compact_results(results)

    assert set(read_stored_paths(results, stale_files)) == set(EXPECTED_SCORES)


def test_listing_is_repeated_after_a_concurrent_merge(results, monkeypatch):
    list_files = storage.list_files

    def list_files_during_merge(location):
        monkeypatch.setattr(storage, "list_files", list_files)
        partial_listing = list(list_files(location))[:3]
        compact_results(results)
        return partial_listing

    monkeypatch.setattr(storage, "list_files", list_files_during_merge)
    data_files = layout.list_data_files(results)

    assert len(data_files) == 1
    assert data_files == layout.list_data_files(results)


def test_error_names_the_damaged_data_file(results, tmp_path):
    storage.write(f"{results}/scores/model/broken.parquet", b"half a file")

    with pytest.raises(defectray.InputError, match=r"broken\.parquet"):
        read_current_scores(results, tmp_path)
    with pytest.raises(defectray.InputError, match=r"broken\.parquet"):
        compact_results(results)
