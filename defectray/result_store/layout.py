"""Read and write the files of a results directory.

scores/<model id>/*.parquet    data files
_runs/<run id>.json            run records
_summaries/<run id>.json       summaries of finished runs
_masks/<sha256>                the ignore masks of the runs' rules
_mounts.json                   the mount points that runs have found inside a local archive
_move.json                     the journal of an unfinished move of the archive
"""

import io
import json
import math
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from defectray import storage
from defectray.core.errors import InputError, StorageError
from defectray.imaging.decoder_versions import DECODER_VERSION
from defectray.result_store import integrity
from defectray.result_store.schema import FORMAT_VERSION, RUN_ID_TIME_FORMAT, SCHEMA, RunRecord
from defectray.storage.entry import FileEntry

# Values of the `status` column. All others come from `UnreadableError.status`.
OK = "ok"
DELETED = "deleted"
FAILED = "failed"
# These two are derived on reading, and never stored.
PENDING = "pending"
AMBIGUOUS = "ambiguous"
INPUT_CHECK_STATUSES = (OK, "out_of_range")  # those that depend on the model's input check

MERGED_PREFIX = "merged"  # the name prefix of data files written by compaction
_ROW_GROUP_SIZE = 32_768  # the minimum number of rows that a query on a key range reads
_FIRST_FORMAT_WITH_CHECKSUMS = 3


def get_run_location(results_directory: str, run: RunRecord) -> str:
    return storage.join(results_directory, "_runs", f"{run.id}.json")


def get_summary_location(results_directory: str, run: RunRecord) -> str:
    return storage.join(results_directory, "_summaries", f"{run.id}.json")


def get_mask_location(results_directory: str, digest: str) -> str:
    return storage.join(results_directory, "_masks", digest)


def get_move_journal_location(results_directory: str) -> str:
    return storage.join(results_directory, "_move.json")


def get_mount_list_location(results_directory: str) -> str:
    return storage.join(results_directory, "_mounts.json")


def get_scores_directory(results_directory: str) -> str:
    return storage.join(results_directory, "scores")


def get_model_id(data_file: FileEntry) -> str:
    return data_file.path.split("/")[-2]


def create_run_id(results_directory: str) -> str:
    """Create an id that sorts after all recorded runs despite clock skew, because the highest id wins on reading."""
    start_time = datetime.now(UTC)
    if last_run := get_last_run(results_directory):
        start_time = max(start_time, last_run.started_at + timedelta(microseconds=1))
    return f"{start_time:{RUN_ID_TIME_FORMAT}}-{uuid.uuid4().hex[:6]}"


def record_run(results_directory: str, run: RunRecord) -> None:
    record = run.to_record()
    content = json.dumps({**record, "checksum": _compute_record_checksum(record)}, indent=1).encode()
    storage.write(get_run_location(results_directory, run), content, durable=True)


def list_runs(results_directory: str) -> Iterator[RunRecord]:
    """Yield the recorded runs, newest first."""
    entries = _list_visible_files(storage.join(results_directory, "_runs"), ".json")
    return _map_lazily(lambda entry: _read_run(results_directory, entry.path), sorted(entries, reverse=True))


def read_outcomes(results_directory: str, runs: Iterable[RunRecord]) -> Iterator[tuple[RunRecord, bool]]:
    """Yield each run, and whether it has a summary without errors."""
    return _map_lazily(lambda run: (run, _has_succeeded(get_summary_location(results_directory, run))), runs)


def get_last_run(results_directory: str, model_id: str | None = None) -> RunRecord | None:
    """Return the newest run of `model_id`, or of any model if it is None."""
    for run in list_runs(results_directory):
        if model_id is None or run.model_id == model_id:
            return run
    return None


def write_rows(results_directory: str, run: RunRecord, model_id: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows`, which have the keys of `ResultRow`, to a new data file.

    Overwrites each row's `model_id` and `run_id`, and sets the missing keys that describe how it was scored.
    """
    scored_at = max(datetime.now(UTC), run.started_at)  # this node's clock may be behind the driver's
    defaults = {"scored_at": scored_at, "decoder_version": DECODER_VERSION, "input_check_id": run.input_check_id}
    complete_rows = [{**defaults, **row, "model_id": model_id, "run_id": run.id} for row in rows]
    write_data_file(results_directory, model_id, run.id, pa.Table.from_pylist(complete_rows, SCHEMA))


def write_data_file(results_directory: str, model_id: str, name_prefix: str, table: pa.Table) -> str:
    """Return the location of the new file."""
    buffer = io.BytesIO()
    pq.write_table(table, buffer, row_group_size=_ROW_GROUP_SIZE, compression="zstd", write_page_checksum=True)
    content = buffer.getvalue()
    file_name = integrity.build_file_name(f"{name_prefix}-{uuid.uuid4().hex}", content)
    location = storage.join(get_scores_directory(results_directory), model_id, file_name)
    storage.write(location, content, durable=True)
    return location


def replace_data_files(results_directory: str, data_files: Sequence[FileEntry], table: pa.Table) -> str:
    """Write `table`, verify the new file, and only then remove `data_files`, which belong to one model."""
    location = write_data_file(results_directory, get_model_id(data_files[0]), MERGED_PREFIX, table)
    if integrity.read_verified_content(location) is not None:
        with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as pool:
            list(pool.map(storage.remove_files, [[entry.path] for entry in data_files]))
    return location


def list_data_files(results_directory: str, model_id: str | None = None) -> list[FileEntry]:
    """List the data files of `model_id`, or of all models if it is None.

    A listing is not atomic: during compaction it can miss both a merged file and the files that it replaces. It is
    therefore repeated until two consecutive listings contain the same merged files.
    """
    directory = get_scores_directory(results_directory)
    if model_id:
        directory = storage.join(directory, model_id)
    data_files = _list_visible_files(directory, ".parquet")
    while True:
        next_listing = _list_visible_files(directory, ".parquet")
        if _get_merged_paths(next_listing) == _get_merged_paths(data_files):
            return sorted(data_files)
        data_files = next_listing


def _read_run(results_directory: str, location: str) -> RunRecord:
    content = storage.read(location)
    try:
        record = json.loads(content)
        format_version = record["format_version"]
        if format_version > FORMAT_VERSION:
            raise InputError(f"{results_directory} has results format {format_version}. Upgrade defectray to open it.")
        has_checksum = "checksum" in record or format_version >= _FIRST_FORMAT_WITH_CHECKSUMS
        if has_checksum and record.pop("checksum") != _compute_record_checksum(record):
            raise ValueError("checksum mismatch")
        run = RunRecord.from_record(record)
        if math.isnan(run.threshold):
            raise ValueError("no score exceeds a NaN threshold")
    except ValueError, KeyError, TypeError, RecursionError:
        raise InputError(
            f"{location} is not a valid run record: it is damaged or was edited. "
            f"Restore it from a backup, or move it out of {results_directory} and run `defectray score` again."
        ) from None
    return run


def _compute_record_checksum(record: Mapping[str, object]) -> str:
    return integrity.compute_checksum(json.dumps(record, sort_keys=True).encode())


def _has_succeeded(summary_location: str) -> bool:
    try:
        return not json.loads(storage.read(summary_location))["errors"]
    except StorageError as error:
        if error.status != "vanished":
            raise
        return False
    except ValueError, KeyError, TypeError, RecursionError:
        return False  # a damaged summary is no evidence of success


def _map_lazily[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map concurrently, in order. The first batch has one item, because most callers stop there."""
    iterator = iter(items)
    yield from map(function, islice(iterator, 1))
    while batch := list(islice(iterator, storage.MAX_CONNECTIONS)):
        with ThreadPoolExecutor(len(batch)) as pool:
            futures = [pool.submit(function, item) for item in batch]
        yield from (future.result() for future in futures)


def _get_merged_paths(data_files: list[FileEntry]) -> set[str]:
    return {entry.path for entry in data_files if posixpath.basename(entry.path).startswith(MERGED_PREFIX)}


def _list_visible_files(directory: str, suffix: str) -> list[FileEntry]:
    return [
        entry
        for entry in storage.list_files(directory)
        if entry.path.endswith(suffix) and not posixpath.basename(entry.path).startswith(".")
    ]
