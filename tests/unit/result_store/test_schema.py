"""The stored form of run records, and the agreement between the Parquet schema and its row type."""

import json

import pytest

from defectray import storage
from defectray.core.errors import InputError
from defectray.imaging.statistics import STATISTIC_NAMES
from defectray.result_store import layout
from defectray.result_store.path_pattern import PathPattern
from defectray.result_store.schema import FORMAT_VERSION, SCHEMA, ResultRow, RunRecord

RUN_ID = "20270102T153956220955-46a048"
FORMAT_1_RECORD = {
    "id": RUN_ID,
    "model_id": "25e444a037b4ecbc",
    "model": "s3://plant/model",
    "threshold": 0.5,
    "archive": "s3://plant/archive",
    "format_version": 1,
}


FORMAT_3_DEFAULTS = {
    "review_threshold": None,
    "input_check_id": "",
    "selection": None,
    "station": None,
    "inspection_id": None,
    "rules": None,
    "required_stations": [],
    "other_stations_regex": None,
}


def write_record(results, record):
    storage.write(f"{results}/_runs/{RUN_ID}.json", json.dumps(record).encode())


def test_row_type_has_the_schema_columns():
    assert list(ResultRow.__annotations__) == SCHEMA.names


def test_schema_has_a_column_for_every_image_statistic():
    assert set(STATISTIC_NAMES) <= set(SCHEMA.names)


def test_run_record_round_trips_with_its_stored_keys(tmp_path):
    results = str(tmp_path)
    pattern = PathPattern("(?P<date>.*)", "%d.%m.%y", "Europe/Berlin")
    run = RunRecord(RUN_ID, "25e444a037b4ecbc", "s3://plant/model", 0.5, "s3://plant/archive", pattern.to_record())

    layout.record_run(results, run)

    record = json.loads(storage.read(f"{results}/_runs/{RUN_ID}.json"))
    assert len(record.pop("checksum")) == 8
    assert record == FORMAT_1_RECORD | FORMAT_3_DEFAULTS | {
        "path_pattern": {"expression": "(?P<date>.*)", "time_format": "%d.%m.%y", "time_zone": "Europe/Berlin"},
        "format_version": 3,
    }
    loaded_run = layout.get_last_run(results)
    assert loaded_run == run
    assert PathPattern.from_record(loaded_run.path_pattern) == pattern


def test_format_1_run_record_has_no_path_pattern(tmp_path):
    write_record(tmp_path, FORMAT_1_RECORD)

    run = layout.get_last_run(str(tmp_path))

    assert run.to_record() == FORMAT_1_RECORD | FORMAT_3_DEFAULTS | {"path_pattern": None}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (FORMAT_1_RECORD | {"format_version": FORMAT_VERSION + 1}, "Upgrade defectray"),
        ({"format_version": FORMAT_VERSION}, "not a valid run record"),
        (FORMAT_1_RECORD | {"threshold": float("nan")}, "not a valid run record"),
        ([], "not a valid run record"),
    ],
)
def test_unreadable_run_record_raises_input_error(tmp_path, record, message):
    write_record(tmp_path, record)

    with pytest.raises(InputError, match=message):
        layout.get_last_run(str(tmp_path))
