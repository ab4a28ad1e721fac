"""S3 access under each kind of client configuration, policy and failure."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from defectray import InputError, storage
from defectray.core.errors import StorageError, StorageOutageError
from fake_s3 import ERROR_MESSAGE, TEMPORARY_KEY_ID, run_fake_s3, write_certificate

BUCKET = "s3://plant"
SMALL_TABLE = pa.table({"score": [1.0, 2.0]})
LARGE_TABLE = pa.table({name: np.random.default_rng(0).random(100_000) for name in ("score", "unused")})


def write_table(location, table):
    filesystem, path = storage.get_arrow_filesystem(location)
    pq.write_table(table, path, filesystem=filesystem)


def read_table(location):
    filesystem, path = storage.get_arrow_filesystem(location)
    with filesystem.open_input_file(path) as file:
        return pq.ParquetFile(file).read(use_threads=False)


def scan_table(directory, size):
    filesystem, path = storage.get_scan_filesystem(directory)
    return ds.ParquetFileFormat().make_fragment(f"{path}/rows.parquet", filesystem, file_size=size).to_table()


def assert_all_access_paths_work(directory, supports_scans=True):
    storage.write(f"{directory}/image.png", b"pixels")
    assert [storage.read(f"{directory}/image.png") for _ in range(2)] == [b"pixels"] * 2  # the second read is direct
    assert storage.is_file(f"{directory}/image.png")
    assert not storage.is_file(f"{directory}/image")
    assert not storage.is_file(directory)
    storage.require_directory(directory)

    filesystem, path = pickle.loads(pickle.dumps(storage.get_arrow_filesystem(directory)))
    pq.write_table(SMALL_TABLE, f"{path}/rows.parquet", filesystem=filesystem)
    assert read_table(f"{directory}/rows.parquet") == SMALL_TABLE
    entries = list(storage.list_files(directory))
    assert [entry.path for entry in entries] == [f"{directory}/image.png", f"{directory}/rows.parquet"]
    if supports_scans:
        assert scan_table(directory, entries[1].size) == SMALL_TABLE
    else:
        with pytest.raises(InputError, match="without `//`"):
            scan_table(directory, entries[1].size)


def test_private_ca_needs_only_the_ca_bundle(server, monkeypatch, tmp_path):
    certificate_path = tmp_path / "ca.pem"
    write_certificate(certificate_path)
    with run_fake_s3(certificate_path) as tls_server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", tls_server.endpoint)
        with pytest.raises(StorageOutageError, match=r"CERTIFICATE_VERIFY_FAILED.*set AWS_CA_BUNDLE"):
            storage.get_scan_filesystem(f"{BUCKET}/results")

        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate_path))
        assert_all_access_paths_work(f"{BUCKET}/results")


def test_proxy_and_addressing_style_apply_to_every_request(server, monkeypatch, tmp_path, refused_port):
    config_path = tmp_path / "config"
    config_path.write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{refused_port}")
    monkeypatch.setenv("HTTP_PROXY", server.endpoint)

    assert_all_access_paths_work(f"{BUCKET}/results")

    assert {headers["Host"] for headers in server.request_headers} == {f"plant.localhost:{refused_port}"}


def test_role_profile_signs_every_request(server, monkeypatch, tmp_path):
    config_path = tmp_path / "config"
    config_path.write_text(
        "[profile base]\naws_access_key_id = testing\naws_secret_access_key = testing\n"
        "[profile scoring]\nrole_arn = arn:aws:iam::123456789012:role/scoring\nsource_profile = base\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config_path))
    monkeypatch.setenv("AWS_PROFILE", "scoring")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    assert_all_access_paths_work(f"{BUCKET}/results")

    assert all(TEMPORARY_KEY_ID in headers["Authorization"] for headers in server.request_headers)


def test_prefix_scoped_policy_is_sufficient(server):
    server.allowed_prefix = "archive/"

    assert not storage.is_file(f"{BUCKET}/archive")  # before it has any key
    assert_all_access_paths_work(f"{BUCKET}/archive")
    with pytest.raises(StorageError) as error_info:
        storage.read(f"{BUCKET}/archive/missing.png")

    assert error_info.value.status == "vanished"
    assert all(prefix.endswith("/") for prefix in server.listed_prefixes)


def test_denied_keys_are_not_reported_as_missing(server):
    server.allowed_prefix = "archive/"
    server.objects["archive/secret.png"] = b"pixels"
    server.errors_by_key["archive/secret.png"] = (403, "AccessDenied")

    assert storage.is_file(f"{BUCKET}/archive/secret.png")
    for function, key in [(storage.read, "archive/secret.png"), (storage.read, "other"), (storage.is_file, "other")]:
        with pytest.raises(StorageError, match=ERROR_MESSAGE) as error_info:
            function(f"{BUCKET}/{key}")
        assert error_info.value.status == "denied"


def test_directory_bucket_is_listed_only_at_slashes(server):
    archive = "s3://plant--use1-az4--x-s3/archive"
    assert_all_access_paths_work(archive)
    server.objects |= {"archive/day-1/a.png": b"", "archive/day-10.png": b"", "archive/day-2/a.png": b""}

    paths = {entry.path for page in storage.list_recursive(f"{archive}/day-1") for entry in page}

    assert paths == {f"{archive}/day-1/a.png", f"{archive}/day-10.png"}


def test_empty_and_archived_objects_are_files(server):
    server.objects["empty"] = b""
    server.errors_by_key["cold"] = (403, "InvalidObjectState")

    assert storage.is_file(f"{BUCKET}/empty")
    assert storage.is_file(f"{BUCKET}/cold")
    assert not storage.is_file(BUCKET)


@pytest.mark.parametrize("directory", ["/results", "a//results", "a/./results", "a/../results"])
def test_keys_are_not_normalized(server, directory):
    assert_all_access_paths_work(storage.resolve(f"{BUCKET}/{directory}"), supports_scans=False)

    assert set(server.objects) == {f"{directory}/image.png", f"{directory}/rows.parquet"}


@pytest.mark.parametrize("algorithm", ["crc32", "crc32c", "crc64nvme"])
def test_corrupted_bodies_are_retried_and_never_returned(server, algorithm):
    location = f"{BUCKET}/rows.parquet"
    server.checksum_algorithm = algorithm
    write_table(location, SMALL_TABLE)
    content = storage.read(location)  # makes the next reads direct
    server.body_filter = lambda body: body[:20] + bytes([body[20] ^ 1]) + body[21:]

    with pytest.raises(StorageOutageError, match="checksum"):
        storage.read(location)
    with pytest.raises(StorageOutageError, match="checksum"):
        read_table(location)

    corrupted_bodies = iter([bytes(len(content))] * 2)
    server.body_filter = lambda body: next(corrupted_bodies, body)
    assert storage.read(location) == content


def test_truncated_bodies_are_never_returned(server):
    location = f"{BUCKET}/rows.parquet"
    server.checksum_algorithm = None
    write_table(location, LARGE_TABLE)
    storage.read(location)
    server.body_filter = lambda body: body[:-1]

    with pytest.raises(StorageOutageError):
        storage.read(location)
    with pytest.raises(StorageOutageError):
        read_table(location)


def test_large_files_are_read_by_range(server):
    location = f"{BUCKET}/rows.parquet"
    write_table(location, LARGE_TABLE)

    assert read_table(location) == LARGE_TABLE
    assert "Range" in server.request_headers[-1]


@pytest.mark.parametrize(
    ("response", "expected_type", "expected_status"),
    [
        ((403, "AccessDenied"), StorageError, "denied"),
        ((400, "InvalidRequest"), StorageError, "unavailable"),
        ((503, "SlowDown"), StorageOutageError, "unavailable"),
    ],
)
@pytest.mark.parametrize("read_function", [storage.read, read_table])
def test_error_responses_keep_their_message(server, read_function, response, expected_type, expected_status):
    server.objects["rows.parquet"] = b"content"
    server.errors_by_key["rows.parquet"] = response

    with pytest.raises(StorageError, match=f"{response[1]}: {ERROR_MESSAGE}") as error_info:
        read_function(f"{BUCKET}/rows.parquet")

    assert type(error_info.value) is expected_type
    assert error_info.value.status == expected_status


def test_refused_connection_is_an_outage_that_names_its_cause(server, monkeypatch, refused_port):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{refused_port}")

    with pytest.raises(InputError, match=rf"127.0.0.1:{refused_port} for s3://plant/a: .*refused") as error_info:
        storage.is_file(f"{BUCKET}/a")

    restored_error = pickle.loads(pickle.dumps(error_info.value))
    assert type(restored_error) is StorageOutageError
    assert str(restored_error) == str(error_info.value)


def test_invalid_bucket_name_is_not_an_outage(server):
    with pytest.raises(StorageError, match="Invalid bucket name") as error_info:
        storage.is_file("s3://a b/c")

    assert type(error_info.value) is StorageError


def test_date_beyond_year_9999_does_not_fail_the_listing(server):
    server.objects["a.png"] = b"pixels"
    server.last_modified = "30828-09-14T02:48:05.000Z"

    assert [entry.path for entry in storage.list_files(BUCKET)] == [f"{BUCKET}/a.png"]


def test_directories_are_copied_and_deleted_as_ray_train_does(server, tmp_path):
    (tmp_path / "source/nested").mkdir(parents=True)
    (tmp_path / "source/nested/weights.pt").write_bytes(b"weights")
    filesystem, path = storage.get_arrow_filesystem(f"{BUCKET}/checkpoint")

    fs.copy_files(str(tmp_path / "source"), path, destination_filesystem=filesystem)
    fs.copy_files(path, str(tmp_path / "copy"), source_filesystem=filesystem)

    assert (tmp_path / "copy/nested/weights.pt").read_bytes() == b"weights"
    assert [info.base_name for info in filesystem.get_file_info(fs.FileSelector(path))] == ["nested"]
    filesystem.delete_dir(path)
    assert filesystem.get_file_info(path).type == fs.FileType.NotFound


def test_unpickled_filesystem_brings_the_endpoint_to_a_worker(server, monkeypatch):
    pickled_filesystem = pickle.dumps(storage.get_arrow_filesystem(BUCKET)[0])
    monkeypatch.delenv("AWS_ENDPOINT_URL")

    pickle.loads(pickled_filesystem)

    assert os.environ["AWS_ENDPOINT_URL"] == server.endpoint


def test_scans_never_call_into_python(server):
    """Arrow's threads deadlock on the GIL when a scan of a `PyFileSystem` fails or is abandoned."""
    assert isinstance(storage.get_scan_filesystem(BUCKET)[0], fs.S3FileSystem)
