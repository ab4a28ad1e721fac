"""Damaged files are named, and an outage is not reported as damage."""

import random
from pathlib import Path

import pytest

from defectray import storage
from defectray.core.errors import InputError, StorageOutageError
from defectray.result_store import compaction, layout
from defectray.result_store.database import open_database, query_data_files
from store_helpers import make_row, read_current_rows, write_run


@pytest.fixture
def results(tmp_path):
    results_directory = str(tmp_path / "results")
    for run_index in range(2):
        write_run(results_directory, "model", [make_row(f"/archive/{run_index}.png", 1.0)])
    return results_directory


def flip_bit(content, bit_index):
    damaged_content = bytearray(content)
    damaged_content[bit_index // 8] ^= 1 << bit_index % 8
    return bytes(damaged_content)


def test_flipped_bit_in_a_data_file_is_detected(results, tmp_path):
    data_files = layout.list_data_files(results)
    path = Path(data_files[0].path)
    content = path.read_bytes()
    for bit_index in random.Random(0).sample(range(8 * len(content)), 20):
        path.write_bytes(flip_bit(content, bit_index))

        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            read_current_rows(results, tmp_path)
        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            compaction.merge_data_files(results, data_files)
        assert len(layout.list_data_files(results)) == 2


def test_scan_verifies_page_checksums(results):
    path = Path(layout.list_data_files(results)[0].path)
    content = path.read_bytes()
    path.write_bytes(flip_bit(content, 8 * content.index(b"/archive/")))

    with open_database() as database, pytest.raises(InputError, match=f"{path.name} is damaged"):
        query_data_files(results, database, lambda: database.execute("SELECT path FROM stored_rows").fetchall())


def test_sources_are_kept_if_the_merged_file_is_written_wrongly(results, monkeypatch):
    data_files = layout.list_data_files(results)
    write = storage.write
    monkeypatch.setattr(storage, "write", lambda location, content, **_: write(location, flip_bit(content, 99)))

    with pytest.raises(InputError, match=r"merged.* is damaged"):
        compaction.merge_data_files(results, data_files)

    assert set(data_files) <= set(layout.list_data_files(results))


@pytest.mark.parametrize(
    "damage",
    [lambda text: text.replace('"threshold": 0.0', '"threshold": 4.0'), lambda _: "[" * 1_000_000],
    ids=["flipped bit", "deep nesting"],
)
def test_damaged_run_record_is_named(results, tmp_path, damage):
    path = Path(layout.get_run_location(results, layout.get_last_run(results)))
    path.write_text(damage(path.read_text()))

    with pytest.raises(InputError, match=f"{path.name} is not a valid run record"):
        read_current_rows(results, tmp_path)


def test_scan_error_on_intact_files_is_an_outage(results):
    def fail_to_connect():
        raise OSError("Could not open Parquet input source: connection refused")

    with open_database() as database, pytest.raises(StorageOutageError, match="connection refused") as error:
        query_data_files(results, database, fail_to_connect)

    assert "damaged" not in str(error.value)
