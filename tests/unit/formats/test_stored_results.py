"""Results stores of every released format open with the same rows, and accept new ones."""

import shutil

import pyarrow.parquet as pq
import pytest

import defectray
from defectray.core.decisions import decide
from defectray.result_store import compaction, layout
from stored_files import STORE_MODELS, STORED_DIRECTORY, read_expected_predictions, read_expected_rows

pytestmark = pytest.mark.parametrize("store_name", STORE_MODELS)


@pytest.fixture
def store(store_name, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / store_name, tmp_path / "results")


def export_rows(store, **options):
    output_path = store.parent / "current.parquet"
    defectray.results(store, output_path, **options)
    return [remove_new_columns(row) for row in pq.read_table(output_path).to_pylist()]


def remove_new_columns(row):
    """Check the columns that format 3 adds to a released row, and return the released ones."""
    decision = row.pop("decision")
    review_threshold = row.pop("review_threshold")
    assert decision == (None if row["score"] is None else decide(row["score"], row["threshold"], review_threshold))
    assert bool(row.pop("suspected_label")) == bool(row.pop("suspected_regions")) == (decision == "review")
    assert row.pop("station") is None
    assert row.pop("rule") is None
    for region in row["regions"] or ():
        assert region.pop("area") is None
        assert region.pop("page") is None
    return row


def test_store_has_the_same_rows(store_name, store):
    expected_rows = read_expected_rows(store_name)
    assert len(expected_rows) == 7
    assert export_rows(store) == expected_rows
    assert export_rows(store, model=STORED_DIRECTORY / STORE_MODELS[store_name]) == expected_rows


def test_rows_survive_a_new_run_and_compaction(store_name, store):
    root = str(store)
    model = read_expected_predictions(STORE_MODELS[store_name])
    run = layout.RunRecord(layout.create_run_id(root), model["model_id"], "model", model["threshold"], "/srv/archive")
    layout.record_run(root, run)
    new_row = {"path": "/srv/archive/stain-gray.png", "version": "1", "status": "corrupt", "retry": False}
    layout.write_rows(root, run, run.model_id, [new_row])
    compaction.merge_data_files(root, layout.list_data_files(root))

    assert len(list(store.glob("scores/*/*.parquet"))) == 1
    *stored_rows, last_row = export_rows(store)
    assert last_row["path"] == new_row["path"]
    # The new run has no path pattern, so there is no `part` column.
    expected_rows = [{key: row[key] for key in row if key != "part"} for row in read_expected_rows(store_name)]
    assert stored_rows == expected_rows


def test_report_lists_the_rejected_images(store_name, store, tmp_path):
    defectray.report(store, tmp_path / "report")
    page = (tmp_path / "report/index.html").read_text()
    rejected_paths = [row["path"] for row in read_expected_rows(store_name) if row["is_defect"]]
    assert rejected_paths
    for path in rejected_paths:
        assert path.rpartition("/")[2] in page
