"""Count the failures of earlier runs that still stand, so that a repeated run does not report success."""

from collections.abc import Iterable, Sequence
from itertools import tee
from typing import NamedTuple

from pyarrow.dataset import field

from defectray.result_store import layout
from defectray.result_store.database import open_database, query_data_files
from defectray.result_store.layout import DELETED, OK
from defectray.result_store.schema import RunRecord
from defectray.result_store.scopes import build_coverage_sql


class FailureCount(NamedTuple):
    run_id: str
    failure_count: int
    processed_count: int


def count_standing_failures(results_directory: str, runs: Sequence[RunRecord]) -> list[list[FailureCount]]:
    """For each of `runs`, count the failures of each unresolved earlier run that it covers and that have no score."""
    histories = tee(layout.list_runs(results_directory), len(runs))  # reads each record once
    return [
        _count_failures(results_directory, run, _list_unresolved_run_ids(results_directory, run, history))
        for run, history in zip(runs, histories, strict=True)
    ]


def _count_failures(results_directory: str, run: RunRecord, run_ids: list[str]) -> list[FailureCount]:
    if not run_ids:
        return []
    query = f"""
        WITH history AS (
            SELECT path, run_id, status, arg_max(status, (run_id, scored_at)) OVER (PARTITION BY path) AS newest_status
            FROM stored_rows
        )
        SELECT run_id,
               count(DISTINCT path) FILTER (
                   status <> '{OK}' AND newest_status NOT IN ('{OK}', '{DELETED}') AND {build_coverage_sql([run])}
               ),
               count(DISTINCT path)
        FROM history WHERE list_contains(?, run_id) AND status <> '{DELETED}' GROUP BY 1 ORDER BY 1
    """
    with open_database() as database:
        rows = query_data_files(
            results_directory,
            database,
            lambda: database.execute(query, [run_ids]).fetchall(),
            row_filter=(field("model_id") == run.model_id) & (field("run_id") >= min(run_ids)),
        )
    return [FailureCount(*row) for row in rows]


def _list_unresolved_run_ids(results_directory: str, run: RunRecord, history: Iterable[RunRecord]) -> list[str]:
    """Return the model's failed or interrupted runs since the last successful one that covered the paths of `run`."""
    first_id = run.inspection_id or run.id  # sorts before the runs of all its stations
    earlier_runs = (other for other in history if other.model_id == run.model_id and other.id < first_id)
    run_ids = []
    for other, has_succeeded in layout.read_outcomes(results_directory, earlier_runs):
        if not has_succeeded:
            run_ids.append(other.id)
        elif other.archive == run.archive and other.selection in (None, run.selection):
            break
    return run_ids
