"""Query the data files with DuckDB in bounded memory, while concurrent runs add and merge files."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from defectray import storage
from defectray.core.errors import StorageError, StorageOutageError
from defectray.result_store.integrity import diagnose_data_files
from defectray.result_store.layout import get_model_id, list_data_files
from defectray.result_store.schema import SCHEMA
from defectray.storage.entry import FileEntry

Database = duckdb.DuckDBPyConnection
NEWEST_FIRST = "run_id DESC, scored_at DESC"
_MEMORY_LIMIT_MB_PER_THREAD = 400  # above this, DuckDB spills to a temporary directory
_MAX_ATTEMPTS = 5
_BATCH_SIZE = 32_768
# DuckDB wraps the errors of pyarrow's scanner in the first two types.
_SCAN_ERRORS = (duckdb.InvalidInputException, duckdb.IOException, pa.ArrowException, OSError, StorageError)


@contextmanager
def open_database(threads: int = 2) -> Iterator[Database]:
    with (
        tempfile.TemporaryDirectory() as spill_directory,
        duckdb.connect(
            config={
                "temp_directory": spill_directory,
                "threads": threads,
                "memory_limit": f"{threads * _MEMORY_LIMIT_MB_PER_THREAD}MB",
                "autoinstall_known_extensions": False,
                "python_enable_replacements": False,
            }
        ) as database,
    ):
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield database


def query_data_files[T](
    results_directory: str,
    database: Database,
    run_query: Callable[[], T],
    data_files: list[FileEntry] | None = None,
    row_filter: ds.Expression | None = None,
) -> T:
    """Register the data files as the table `stored_rows`, and call `run_query`.

    Retries with a new listing if compaction removed one of the files in the meantime. Raises `InputError` for a
    damaged file and `StorageError` for an outage.
    """
    if data_files is None:
        data_files = list_data_files(results_directory)
    attempt_count = 0
    while True:
        dataset = _build_dataset(results_directory, data_files)
        database.register("stored_rows", dataset if row_filter is None else dataset.filter(row_filter))
        try:
            return run_query()
        except (duckdb.Error, *_SCAN_ERRORS) as error:
            attempt_count += 1
            queried_paths = {entry.path for entry in data_files}
            data_files = list_data_files(results_directory)
            removed_paths = queried_paths - {entry.path for entry in data_files}
            if removed_paths and attempt_count < _MAX_ATTEMPTS:
                continue
            diagnose_data_files(data_files)
            if not isinstance(error, _SCAN_ERRORS):
                raise
            if attempt_count > 1:  # every file is intact, so the first failure may have been transient
                cause = " ".join(str(error).split())
                raise StorageOutageError(
                    "unavailable", f"Cannot read {results_directory}: {cause}. Retry later."
                ) from error


def read_batches(database: Database, query: str) -> pa.RecordBatchReader:
    return database.sql(query).to_arrow_reader(_BATCH_SIZE)


def fetch_rows[Row](database: Database, query: str, row_type: type[Row]) -> list[Row]:
    """Return the rows of `query` as dicts. `row_type` is the TypedDict of its columns, used only for type checking."""
    return read_batches(database, query).read_all().to_pylist()


def _build_dataset(results_directory: str, data_files: list[FileEntry]) -> ds.Dataset:
    # pyarrow reads the files, because DuckDB would have to download an extension for S3.
    filesystem, base_path = storage.get_scan_filesystem(results_directory)
    file_format = ds.ParquetFileFormat(page_checksum_verification=True)
    fragments = [
        file_format.make_fragment(
            base_path + entry.path.removeprefix(results_directory),
            filesystem,
            partition_expression=ds.field("model_id") == get_model_id(entry),  # lets a query skip other models' files
            file_size=entry.size or None,
        )
        for entry in data_files
    ]
    return ds.FileSystemDataset(fragments, SCHEMA, file_format, filesystem)
