"""The S3 backend's retries, client cache and direct reads."""

import multiprocessing

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from defectray import storage
from defectray.core.errors import StorageError
from defectray.storage import s3
from defectray.storage.s3_client import get_client
from faulty_s3 import run_faulty_s3_proxy

CHILD_TIMEOUT_SECONDS = 300


def test_requests_are_retried_after_throttling_and_dropped_connections(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_INITIAL_BACKOFF_SECONDS", 0.01)
    with run_faulty_s3_proxy(fault_rate=0.25) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        for index in range(12):
            location = f"{bucket}/flaky/{index}"
            content = bytes([index]) * 5000
            storage.write(location, content)
            assert storage.read(location) == content
            assert len(list(storage.list_files(f"{bucket}/flaky"))) == index + 1

        proxy.error_responses["flaky/0"] = (503, "SlowDown")
        with pytest.raises(StorageError) as error_info:
            storage.read(f"{bucket}/flaky/0")

    assert error_info.value.status == "unavailable"
    assert proxy.fault_counts.total() >= 3


@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_forked_process_creates_a_separate_client(bucket):
    location = f"{bucket}/forked/file"
    storage.write(location, b"content")
    assert storage.read(location) == b"content"
    parent_client = get_client()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def read_in_child():
        sender.send({"content": storage.read(location), "reuses_client": get_client() is parent_client})

    child = context.Process(target=read_in_child)
    child.start()
    try:
        assert receiver.poll(CHILD_TIMEOUT_SECONDS), f"No result from the child; its exit code is {child.exitcode}"
        assert receiver.recv() == {"content": b"content", "reuses_client": False}
    finally:
        child.kill()
        child.join()

    assert get_client() is parent_client
    assert storage.read(location) == b"content"


def test_direct_reader_handles_special_characters_in_keys(bucket):
    names = ["plain.png", "a b+c.png", "50%20.png", "größe/图.png", "q?x=1#y&z.png", "~(1)'.png"]
    for name in names:
        storage.write(f"{bucket}/direct/{name}", name.encode())
    storage.read(f"{bucket}/direct/plain.png")  # records the bucket's route
    reader = get_client().direct_reader
    bucket_name = bucket.removeprefix("s3://")

    assert [reader.read(bucket_name, f"direct/{name}").decode() for name in names] == names
    assert reader.read(bucket_name, "direct/missing.png") is None


def test_is_file_distinguishes_objects_from_prefixes(bucket):
    storage.write(f"{bucket}/probed/day/a.png", b"pixels")
    storage.write(f"{bucket}/probed/empty", b"")
    keys = ["probed", "probed/day", "probed/day/a", "probed/day/a.png", "probed/day/a.png/b", "probed/empty"]

    assert [key for key in keys if storage.is_file(f"{bucket}/{key}")] == ["probed/day/a.png", "probed/empty"]
    with pytest.raises(StorageError, match="bucket"):
        storage.is_file(f"{bucket}-missing/a.png")


def test_both_arrow_filesystems_read_byte_ranges(bucket):
    table = pa.table({"index": range(300_000)})
    filesystem, path = storage.get_arrow_filesystem(f"{bucket}/ranged/rows.parquet")
    pq.write_table(table, path, filesystem=filesystem, compression=None)
    scan_filesystem, directory = storage.get_scan_filesystem(f"{bucket}/ranged")

    with filesystem.open_input_file(path) as file:
        assert file.size() > 2 << 20
        assert pq.read_metadata(file).num_rows == table.num_rows
    assert ds.dataset(f"{directory}/rows.parquet", filesystem=scan_filesystem).to_table() == table
