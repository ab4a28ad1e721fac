"""Verify data files, and distinguish a damaged file from a storage outage.

A data file's name ends with the CRC-32 of its content, which covers the Parquet metadata that page checksums do not.
"""

import re
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from defectray import storage
from defectray.core.errors import InputError, StorageError
from defectray.storage.entry import FileEntry

_CHECKSUM_IN_NAME = re.compile(r"-crc([0-9a-f]{8})\.parquet$")  # absent before format version 3
_MAX_READ_ATTEMPTS = 2  # a single mismatch may be a transfer error
_THREAD_COUNT = 4  # each thread holds one file in memory


def compute_checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def build_file_name(stem: str, content: bytes) -> str:
    return f"{stem}-crc{compute_checksum(content)}.parquet"


def read_data_file(location: str) -> pa.Table | None:
    """Read and validate a whole data file. Return None if a concurrent compaction has removed it."""
    content = read_verified_content(location)
    if content is None:
        return None
    # `content` is in memory, so no error here comes from the storage backend.
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        table.validate(full=True)
    except pa.ArrowException, OSError, ValueError:
        raise _build_damage_error(location, "it is not a valid Parquet file") from None
    return table


def read_verified_content(location: str) -> bytes | None:
    """Raise `InputError` on a checksum mismatch. Return None if a concurrent compaction has removed the file."""
    match = _CHECKSUM_IN_NAME.search(location)
    for _ in range(_MAX_READ_ATTEMPTS):
        try:
            content = storage.read(location)
        except StorageError as error:
            if error.status != "vanished":
                raise
            return None
        if match is None or compute_checksum(content) == match[1]:
            return content
    raise _build_damage_error(location, "its content does not match the checksum in its name")


def verify_checksums(data_files: Iterable[FileEntry]) -> None:
    """Raise `InputError` for the first file with a checksum mismatch."""
    locations = [entry.path for entry in data_files if _CHECKSUM_IN_NAME.search(entry.path)]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(lambda location: read_verified_content(location) is None, locations))


def diagnose_data_files(data_files: Iterable[FileEntry]) -> None:
    """Raise `StorageError` if a file cannot be fetched, or `InputError` if it is damaged."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(lambda entry: read_data_file(entry.path) is None, data_files))


def _build_damage_error(location: str, cause: str) -> InputError:
    return InputError(
        f"{location} is damaged: {cause}. Restore it from a backup, or move it out of the results directory "
        "and run `defectray score`, which scores its images again."
    )
