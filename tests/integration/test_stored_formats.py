"""The commands write exactly the released keys and columns, and resume released results stores."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import defectray
from defectray.data import demo_data
from stored_files import (
    MODEL_NAMES,
    OUTPUTS_DIRECTORY,
    STORE_MODELS,
    STORED_DIRECTORY,
    copy_store_with_archive,
    list_key_paths,
    read_expected_rows,
    read_json,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")

CURRENT_MODEL = STORED_DIRECTORY / MODEL_NAMES[-1]
CURRENT_STORE = STORED_DIRECTORY / "results-2-path-pattern"


@pytest.fixture(scope="module")
def labels_path(tmp_path_factory):
    """A different seed from the stored models' training data, so that `evaluate` keeps every image."""
    directory = tmp_path_factory.mktemp("labeled")
    return demo_data.write_labeled_dataset(str(directory), good_parts=6, parts_per_defect=3, seed=1000)


def assert_has_released_keys(actual_path, expected_path, format_version):
    actual = read_json(actual_path)
    expected = read_json(expected_path)
    assert actual["format_version"] == format_version
    assert set(list_key_paths(actual)) >= set(list_key_paths(expected))


def assert_same_header(actual_path, expected_path):
    assert actual_path.read_bytes().splitlines()[0] == expected_path.read_bytes().splitlines()[0]


@pytest.mark.parametrize("store_name", STORE_MODELS)
def test_next_score_fetches_only_what_a_decoder_correction_affects(store_name, tmp_path):
    store, archive = copy_store_with_archive(store_name, tmp_path)
    summary = defectray.score(STORED_DIRECTORY / STORE_MODELS[store_name], archive, store)
    expected_rows = read_expected_rows(store_name)
    # Format 1 may have passed a truncated JPEG.
    stale_names = ["pit-color.jpg"] if store_name == "results-1" else []
    assert sum(summary.statuses.values()) == len(stale_names)
    assert summary.already_scored == len(expected_rows) - len(stale_names)
    assert summary.deleted == 0

    defectray.results(store, tmp_path / "current.parquet")
    rows = pq.read_table(tmp_path / "current.parquet").to_pylist()
    for row, expected_row in zip(rows, expected_rows, strict=True):
        if Path(row["path"]).name in stale_names:
            assert row["scored_at"] > expected_row["scored_at"]
        else:
            assert (row["score"], row["scored_at"]) == (expected_row["score"], expected_row["scored_at"])


def test_score_writes_the_released_columns_and_keys(archive, tmp_path):
    summary = defectray.score(CURRENT_MODEL, archive, tmp_path, path_pattern=r"(?P<part>\d+)\.png")
    released_summary = read_json(OUTPUTS_DIRECTORY / "summary.json")
    assert list_key_paths(read_json(summary.summary_file)) >= list_key_paths(released_summary)
    (stored_record_path,) = CURRENT_STORE.glob("_runs/*.json")
    record = read_json(tmp_path / "_runs" / f"{summary.run_id}.json")
    assert list_key_paths(record) >= list_key_paths(read_json(stored_record_path))

    (stored_data_path,) = CURRENT_STORE.glob("scores/*/*.parquet")
    released_columns = [(column.path, column.logical_type.type) for column in pq.read_metadata(stored_data_path).schema]
    data_paths = list(tmp_path.glob(f"scores/{summary.model_id}/*.parquet"))
    assert data_paths
    for path in data_paths:
        columns = [(column.path, column.logical_type.type) for column in pq.read_metadata(path).schema]
        assert [column for column in columns if column in released_columns] == released_columns
        assert pq.read_schema(path).metadata == {b"defectray_format_version": b"3"}


def test_train_writes_the_released_files_and_keys(trained_model):
    model_directory = Path(trained_model.out)
    assert {path.name for path in model_directory.iterdir()} >= {path.name for path in CURRENT_MODEL.iterdir()}
    assert_has_released_keys(model_directory / "model.json", CURRENT_MODEL / "model.json", 4)


def test_audit_writes_the_released_keys_and_columns(labels_path, tmp_path):
    # The stored report has one issue, so this one needs one too.
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    source_path = Path(labels_path)
    audited_path = source_path.with_name("with-corrupt-image.csv")
    audited_path.write_bytes(source_path.read_bytes() + f"{tmp_path}/corrupt.png,good,,corrupt,,false,,\r\n".encode())
    defectray.audit(audited_path, tmp_path / "audit")
    assert_has_released_keys(tmp_path / "audit/audit.json", OUTPUTS_DIRECTORY / "audit.json", 1)
    assert_same_header(tmp_path / "audit/labels.csv", OUTPUTS_DIRECTORY / "audit-labels.csv")


def test_balance_writes_the_released_keys_and_columns(labels_path, tmp_path):
    defectray.balance(labels_path, tmp_path)
    assert_has_released_keys(tmp_path / "balance.json", OUTPUTS_DIRECTORY / "balance.json", 2)
    assert_same_header(tmp_path / "labels.csv", OUTPUTS_DIRECTORY / "balance-labels.csv")


def test_evaluate_writes_the_released_keys_and_columns(labels_path, tmp_path):
    defectray.evaluate(CURRENT_MODEL, labels_path, tmp_path, against=CURRENT_MODEL)
    assert_has_released_keys(tmp_path / "metrics.json", OUTPUTS_DIRECTORY / "metrics.json", 2)
    released_header = (OUTPUTS_DIRECTORY / "scores.csv").read_text().splitlines()[0]
    assert (tmp_path / "scores.csv").read_text().splitlines()[0] == f"{released_header},decision"
