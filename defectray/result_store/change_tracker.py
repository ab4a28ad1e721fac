"""Compare the listing of one key range with the stored rows for that range."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from pyarrow.dataset import field

from defectray.imaging.decoder_versions import (
    DECODER_CORRECTIONS,
    DECODER_VERSION,
    FIRST_FRAME_CORRECTION,
    DecoderCorrection,
)
from defectray.result_store.archive.routing import NO_RUN, Router
from defectray.result_store.database import NEWEST_FIRST, Database, query_data_files, read_batches
from defectray.result_store.frame_check import check_single_frames
from defectray.result_store.layout import DELETED, INPUT_CHECK_STATUSES, OK, write_data_file, write_rows
from defectray.result_store.schema import SCHEMA, ResultRow, RunRecord
from defectray.result_store.scopes import build_coverage_sql, build_literal_sql
from defectray.storage.entry import FileEntry

# Of the scored rows without a `decoder_version`, those of format version 1 have no image statistics.
_DECODER_VERSION_SQL = f"coalesce(decoder_version, if(status = '{OK}' AND brightness IS NULL, 1, 2))"


def _build_correction_sql(correction: DecoderCorrection) -> str:
    has_extension = " OR ".join(f"lower(path[-{len(suffix)}:]) = '{suffix}'" for suffix in correction.extensions)
    return f"""({_DECODER_VERSION_SQL} < {correction.version} AND list_contains({list(correction.statuses)}, status)
                AND ({has_extension}))"""


_IS_AFFECTED_BY_CORRECTION_SQL = " OR ".join(map(_build_correction_sql, DECODER_CORRECTIONS))
# A row is final if that version of its file does not have to be fetched again. See `_define_input_check_macro`.
_CREATE_HISTORY = f"""
    CREATE OR REPLACE TABLE history AS
    SELECT model_id, path, version, run_id, scored_at, status = '{DELETED}' AS is_deleted,
           {_build_correction_sql(FIRST_FRAME_CORRECTION)} AS is_first_frame_only,
           CASE WHEN is_deleted OR NOT isfinite(score) OR {_IS_AFFECTED_BY_CORRECTION_SQL} THEN false
                WHEN status IN {INPUT_CHECK_STATUSES}
                     AND has_stale_input_check(path, model_id, coalesce(input_check_id, '')) THEN false
                ELSE status = '{OK}' OR list_contains($run_ids, run_id) OR NOT (retry OR $retry_broken) END AS is_final
    FROM stored_rows
"""
_CREATE_UNCHECKED = """
    CREATE TABLE unchecked AS
    SELECT DISTINCT model_id, path, version, NULL::BOOLEAN AS is_single_frame
    FROM (FROM history WHERE is_final AND is_first_frame_only AND model_id IN $model_ids)
    ANTI JOIN (FROM history WHERE is_final AND NOT is_first_frame_only) USING (model_id, path, version)
"""
_SELECT_UNCHECKED = "SELECT entry_index FROM page SEMI JOIN unchecked USING (model_id, path, version) ORDER BY 1"
_RECORD_FRAME_CHECKS = """
    UPDATE unchecked SET is_single_frame = checked.is_single_frame
    FROM (FROM page JOIN frame_checks USING (entry_index)) AS checked
    WHERE unchecked.model_id = checked.model_id AND unchecked.path = checked.path
      AND unchecked.version = checked.version;
    UPDATE history SET is_final = false FROM unchecked
    WHERE NOT is_single_frame AND history.model_id = unchecked.model_id AND history.path = unchecked.path
      AND history.version = unchecked.version
"""
# The copies keep their run and time, so they change no query. Their decoder version prevents another check.
_CREATE_CHECKED_ROWS = f"""
    CREATE OR REPLACE TABLE checked_rows AS
    SELECT * REPLACE ({DECODER_VERSION} AS decoder_version)
    FROM stored_rows SEMI JOIN (FROM unchecked WHERE is_single_frame) USING (model_id, path, version)
    WHERE status = '{OK}'
    QUALIFY row_number() OVER (PARTITION BY model_id, path ORDER BY {NEWEST_FIRST}) = 1
"""
_SELECT_PENDING = """
    SELECT entry_index, CASE bool_or(previous.version = pending.version)
                        WHEN true THEN 'retried' WHEN false THEN 'changed' ELSE 'new' END
    FROM (
        FROM (FROM page WHERE model_id IS NOT NULL)
        ANTI JOIN (FROM history WHERE is_final AND model_id IN $model_ids) USING (model_id, path, version)
    ) AS pending
    LEFT JOIN (FROM history WHERE model_id IN $model_ids) AS previous USING (model_id, path)
    GROUP BY entry_index ORDER BY entry_index
"""
# `candidate_paths` excludes the common case, a path with only final rows of the listed version, from the window.
# Readers take a file's state from the newest row of any model, so a row is also outdated if a newer one is wrong.
# The WHERE clause skips the rows of concurrent runs, which may have listed a later state of the archive.
_CREATE_OUTDATED = f"""
    CREATE TABLE outdated AS
    WITH candidate_paths AS (
        SELECT path FROM history ANTI JOIN listed USING (path, version)
        UNION SELECT path FROM history WHERE NOT is_final
    ), newest AS (
        FROM history SEMI JOIN candidate_paths USING (path)
        QUALIFY row_number() OVER (PARTITION BY model_id, path ORDER BY {NEWEST_FIRST}) = 1
    ), compared AS (
        SELECT newest.*, listed.version AS listed_version,
               max(run_id) FILTER (is_deleted OR listed.version <> newest.version) OVER (PARTITION BY path)
                   AS newest_wrong_run_id
        FROM newest LEFT JOIN listed USING (path)
    )
    FROM compared
    WHERE run_id < $run_id AND scored_at < $started_at
      AND (listed_version IS DISTINCT FROM version OR NOT is_final OR run_id < newest_wrong_run_id)
"""
_SELECT_MISSING = f"""
    SELECT model_id, path, version, '{DELETED}' AS status, false AS retry
    FROM outdated WHERE listed_version IS NULL AND NOT is_deleted ORDER BY path
"""
_CREATE_RESTORED_KEYS = """
    CREATE TABLE restored_keys AS
    SELECT model_id, path, version, run_id, scored_at FROM history
    SEMI JOIN (SELECT model_id, path, listed_version AS version FROM outdated) USING (model_id, path, version)
    WHERE is_final
"""
_CREATE_RESTORED_ROWS = f"""
    CREATE OR REPLACE TABLE restored_rows AS
    FROM stored_rows SEMI JOIN restored_keys USING (model_id, path, run_id, scored_at)
    QUALIFY row_number() OVER (PARTITION BY model_id, path ORDER BY {NEWEST_FIRST}) = 1
"""


class ChangeTracker:
    """Finds the new, changed, deleted and restored files with `start <= path < end`.

    Deletions and restorations are recorded for every model, so that each model's current rows match the archive.
    """

    def __init__(
        self,
        database: Database,
        results_directory: str,
        runs: Sequence[RunRecord],
        router: Router,
        data_files: list[FileEntry],
        start: str,
        end: str,
        retry_broken: bool,
    ) -> None:
        """`runs` have one start time and ascending ids. `router` gives each path's index into them."""
        self._database = database
        self._results_directory = results_directory
        self._runs = runs
        self._router = router
        self._data_files = data_files
        self._range_filter = (field("path") >= start) & (field("path") < end)
        _define_input_check_macro(database, runs)
        self._execute_on_stored_rows(
            _CREATE_HISTORY, {"run_ids": [run.id for run in runs], "retry_broken": retry_broken}
        )
        self._model_ids = [run.model_id for run in runs]
        self._unchecked_count = database.execute(_CREATE_UNCHECKED, {"model_ids": self._model_ids}).fetchall()[0][0]
        self._has_checked_rows = False
        database.execute("CREATE TABLE listed (path VARCHAR, version VARCHAR)")

    def find_pending(
        self, entries: Sequence[FileEntry], stored_paths: Sequence[str], run_indices: np.ndarray
    ) -> list[tuple[int, str]]:
        """Record these files as listed. Return the index of each one to fetch, with `new`, `changed` or `retried`."""
        columns = {
            "path": pa.array(stored_paths, pa.string()),
            "version": pa.array([entry.version for entry in entries], pa.string()),
            "model_id": pa.array(self._model_ids).take(pa.array(run_indices, mask=run_indices == NO_RUN)),
            "entry_index": pa.array(np.arange(len(stored_paths))),
        }
        self._database.register("page", pa.table(columns))
        self._database.execute("INSERT INTO listed SELECT path, version FROM page")
        if self._unchecked_count:
            self._check_frames(entries)
        return self._database.execute(_SELECT_PENDING, {"model_ids": self._model_ids}).fetchall()

    def record_frame_checks(self) -> None:
        """Store which files `find_pending` found to have one frame, so that no later run reads their headers."""
        if not self._has_checked_rows:
            return
        self._execute_on_stored_rows(_CREATE_CHECKED_ROWS)
        for model_id in set(self._model_ids):
            query = f"FROM checked_rows WHERE model_id = {build_literal_sql(model_id)} ORDER BY path"
            for batch in read_batches(self._database, query):
                table = pa.Table.from_batches([batch]).cast(SCHEMA)
                write_data_file(self._results_directory, model_id, self._runs[0].id, table)

    def record_deletions_and_restorations(
        self, confirm_deletion: Callable[[str], bool], write: bool
    ) -> tuple[Counter[int], Counter[int]]:
        """Record deleted and restored files after the whole range is listed. With `write` false, only count them.

        A missing file counts as deleted only if `confirm_deletion(path)`. A file is restored if it is back at a version
        that has a final row. Returns the deleted counts and the restored counts by run index, for each run's model.
        """
        first_run = self._runs[0]
        self._database.execute(_CREATE_OUTDATED, {"run_id": first_run.id, "started_at": first_run.started_at})
        deleted_counts = self._record_deletions(confirm_deletion, write)
        restored_counts = self._record_restorations(write)
        return deleted_counts, restored_counts

    def _check_frames(self, entries: Sequence[FileEntry]) -> None:
        """Make the rows of the current page stale that cover only the first of several frames."""
        indices = [index for (index,) in self._database.execute(_SELECT_UNCHECKED).fetchall()]
        if not indices:
            return
        results = check_single_frames([entries[index] for index in indices])
        columns = {"entry_index": pa.array(indices), "is_single_frame": pa.array(results, pa.bool_())}
        self._database.register("frame_checks", pa.table(columns))
        self._database.execute(_RECORD_FRAME_CHECKS)
        self._has_checked_rows |= any(results)

    def _record_deletions(self, confirm_deletion: Callable[[str], bool], write: bool) -> Counter[int]:
        deleted_counts: Counter[int] = Counter()
        for batch in read_batches(self._database, _SELECT_MISSING):
            tombstones = [
                (run_index, row)
                for run_index, row in self._route_rows(batch.to_pylist())
                if confirm_deletion(row["path"])
            ]
            deleted_counts += self._append_rows(tombstones, write)
        return deleted_counts

    def _record_restorations(self, write: bool) -> Counter[int]:
        restored_counts: Counter[int] = Counter()
        if self._database.execute(_CREATE_RESTORED_KEYS).fetchone() == (0,):
            return restored_counts
        self._execute_on_stored_rows(_CREATE_RESTORED_ROWS)
        for batch in read_batches(self._database, "FROM restored_rows ORDER BY path"):
            restored_counts += self._append_rows(self._route_rows(batch.to_pylist()), write)
        return restored_counts

    def _route_rows(self, rows: list[ResultRow]) -> list[tuple[int, ResultRow]]:
        """Return each row that a run covers, with that run's index."""
        run_indices = self._router.route_paths([row["path"] for row in rows]).run_indices.tolist()
        return [(run_index, row) for run_index, row in zip(run_indices, rows, strict=True) if run_index != NO_RUN]

    def _append_rows(self, routed_rows: list[tuple[int, ResultRow]], write: bool) -> Counter[int]:
        """Write one data file per run and model if `write` is set. Return each run's row count for its own model."""
        groups: defaultdict[tuple[int, str], list[ResultRow]] = defaultdict(list)
        for run_index, row in routed_rows:
            groups[run_index, row["model_id"]].append(row)
        row_counts: Counter[int] = Counter()
        for (run_index, model_id), rows in groups.items():
            if write:
                write_rows(self._results_directory, self._runs[run_index], model_id, rows)
            if model_id == self._runs[run_index].model_id:
                row_counts[run_index] = len(rows)
        return row_counts

    def _execute_on_stored_rows(self, statement: str, parameters: dict[str, object] | None = None) -> None:
        query_data_files(
            self._results_directory,
            self._database,
            lambda: self._database.execute(statement, parameters),
            self._data_files,
            self._range_filter,
        )


def _define_input_check_macro(database: Database, runs: Sequence[RunRecord]) -> None:
    """Define whether a row is of the model of its path's run, but of another input check."""
    cases = " ".join(
        f"WHEN model_id = {build_literal_sql(run.model_id)} AND check_id <> {build_literal_sql(run.input_check_id)} "
        f"AND {build_coverage_sql([run]) if len(runs) > 1 else 'true'} THEN true"
        for run in runs
    )
    database.execute(f"CREATE MACRO has_stale_input_check(path, model_id, check_id) AS CASE {cases} ELSE false END")
