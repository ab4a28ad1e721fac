"""Merge small data files into large ones that are sorted by path.

A merged file is written and verified before its source files are removed, and readers deduplicate rows. A merge
therefore loses no data if it is killed or races with another merge.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from defectray import storage
from defectray.result_store import integrity, layout
from defectray.result_store.schema import SCHEMA
from defectray.storage.entry import FileEntry
from defectray.storage.local import TEMPORARY_SUFFIX

_TARGET_FILE_BYTES = 16 << 20
_SMALL_FILE_BYTES = _TARGET_FILE_BYTES // 4
_MAX_SMALL_FILES_PER_MODEL = 8
_MAX_RUN_DURATION = timedelta(days=1)


def plan_merges(data_files: list[FileEntry]) -> list[list[FileEntry]]:
    """Return groups of small data files to merge. The files of a group belong to one model."""
    groups = []
    for _, model_files in groupby(sorted(data_files), layout.get_model_id):
        small_files = [entry for entry in model_files if entry.size < _SMALL_FILE_BYTES]
        if len(small_files) > _MAX_SMALL_FILES_PER_MODEL:
            # Files written at about the same time contain adjacent paths.
            small_files.sort(key=lambda entry: entry.modified)
            groups += _group_by_size(small_files)
    return [group for group in groups if len(group) > 1]


def merge_data_files(results_directory: str, data_files: list[FileEntry]) -> None:
    """Replace `data_files`, which belong to one model, with a single file."""
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as pool:
        tables = pool.map(integrity.read_data_file, [entry.path for entry in data_files])
        table_by_file = {entry: table for entry, table in zip(data_files, tables, strict=True) if table is not None}
    if len(table_by_file) < 2:
        return
    # The empty table upgrades older formats to the current columns and metadata.
    merged = pa.concat_tables([SCHEMA.empty_table(), *table_by_file.values()], promote_options="default")
    layout.replace_data_files(results_directory, list(table_by_file), _deduplicate_rows(merged))


def remove_abandoned_files(results_directory: str) -> None:
    """Remove the temporary files that killed workers leave on a local filesystem."""
    if storage.is_s3(results_directory):
        return
    cutoff_time = time.time() - _MAX_RUN_DURATION.total_seconds()
    entries = storage.list_files(layout.get_scores_directory(results_directory))
    storage.remove_files(
        [entry.path for entry in entries if entry.path.endswith(TEMPORARY_SUFFIX) and entry.modified < cutoff_time]
    )


def _group_by_size(data_files: list[FileEntry]) -> list[list[FileEntry]]:
    """Split `data_files` into consecutive groups of about `_TARGET_FILE_BYTES` each."""
    groups: list[list[FileEntry]] = []
    remaining_bytes = 0
    for entry in data_files:
        if remaining_bytes <= 0:
            groups.append([])
            remaining_bytes = _TARGET_FILE_BYTES
        groups[-1].append(entry)
        remaining_bytes -= entry.size
    return groups


def _deduplicate_rows(table: pa.Table) -> pa.Table:
    """Sort by path, and keep only the newest of consecutive rows with equal `path`, `version` and `status`.

    A file that is `denied` in every run thus keeps one row. Recent rows of other runs are kept, because those runs may
    still count them for their summaries.
    """
    if not table.num_rows:
        return table
    newest_first = [(name, "descending") for name in ("run_id", "scored_at", "decoder_version")]
    order = pc.sort_indices(table, [("path", "ascending"), *newest_first])

    def differs_from_previous(column_name: str) -> pa.ChunkedArray:
        column = table[column_name].take(order)
        return pc.not_equal(column[1:], column[:-1])

    # These masks cover every row but the first, which is always kept.
    scored_at = table["scored_at"].take(order)[1:]
    is_recent = pc.greater(scored_at, pa.scalar(datetime.now(UTC) - _MAX_RUN_DURATION))
    keep_mask = pc.and_(differs_from_previous("run_id"), is_recent)
    for column_name in ("path", "version", "status"):
        keep_mask = pc.or_(keep_mask, differs_from_previous(column_name))
    return table.take(order.filter(pa.chunked_array([[True], *keep_mask.chunks], pa.bool_())))
