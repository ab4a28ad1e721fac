"""Compute a run's metrics from its stored rows, so that an image scored twice after a worker failure counts once."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyarrow.dataset import field

from defectray.core.decisions import PASS, REJECT, REVIEW
from defectray.core.labels import GOOD
from defectray.evaluation.drift import DRIFT_METRICS, Medians
from defectray.inference.rules import Rules
from defectray.result_store.database import Database, open_database, query_data_files
from defectray.result_store.decisions import MODEL_DECISION_SQL, build_decisions_query
from defectray.result_store.layout import AMBIGUOUS, DELETED
from defectray.result_store.schema import RunRecord
from defectray.result_store.scopes import build_literal_sql, build_match_sql, build_path_regex
from defectray.result_store.stored_rules import load_rules

_QUANTILES = {"p1": 0.01, "p5": 0.05, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p95": 0.95, "p99": 0.99}
_MAX_SAMPLE_ROWS = 1_000_000

_FROM_PROCESSED = f"FROM run_rows WHERE status <> '{DELETED}' AND NOT is_restored"
_FROM_SCORED = f"{_FROM_PROCESSED} AND isfinite(score)"
_COUNT_BY_STATUS = f"SELECT status, count(*) {_FROM_PROCESSED} GROUP BY 1 ORDER BY 1"
_COUNT_BY_DECISION = f"SELECT decision, count(*) {_FROM_SCORED} GROUP BY 1"
_COUNT_BY_LABEL = f"""
    SELECT if(decision = '{REJECT}', defect_label, '{GOOD}'), count(*) {_FROM_SCORED} GROUP BY 1 ORDER BY 1
"""
_COUNT_DELETED_AND_RESTORED = f"""
    SELECT count(*) FILTER (status = '{DELETED}'), count(*) FILTER (is_restored) FROM run_rows
"""
_SAMPLE_CLAUSE = f"USING SAMPLE reservoir({_MAX_SAMPLE_ROWS} ROWS) REPEATABLE (0)"
_SELECT_QUANTILES = f"""
    SELECT min(score), quantile_cont(score, {list(_QUANTILES.values())}), max(score)
    FROM (SELECT score {_FROM_SCORED}) {_SAMPLE_CLAUSE}
"""
# Drift compares with the model's baselines, so it ignores the rules.
_SELECT_MEDIANS = f"""
    SELECT count(*), {", ".join(f"median({name})" for name in DRIFT_METRICS)}
    FROM (SELECT * {_FROM_SCORED} AND list_contains(?, model_decision)) {_SAMPLE_CLAUSE}
"""
_DECISIONS = [PASS, REVIEW, REJECT]


@dataclass(frozen=True)
class RunMetrics:
    statuses: dict[str, int]
    labels: dict[str, int]
    deleted: int
    restored: int
    score_quantiles: dict[str, float]
    decisions: dict[str, int]
    passed_medians: Medians
    scored_medians: Medians


def compute_run_metrics(results_directory: str, runs: Sequence[RunRecord]) -> list[RunMetrics]:
    """`runs` are the stations of one job. They share one database and one scan, which cost more than their queries."""
    is_of_runs = field("model_id").isin([run.model_id for run in runs]) & field("run_id").isin([run.id for run in runs])
    with open_database() as database:
        statement = _build_job_rows_statement(database, results_directory, runs)
        query_data_files(
            results_directory,
            database,
            lambda: database.execute(statement, {"started_at": runs[0].started_at}),
            row_filter=is_of_runs,
        )
        return [_query_run_metrics(database, index) for index in range(len(runs))]


def _build_job_rows_statement(database: Database, results_directory: str, runs: Sequence[RunRecord]) -> str:
    rules: list[Rules] = []
    settings = []
    ambiguity_cases = []
    for index, run in enumerate(runs):
        review_threshold = run.threshold if run.review_threshold is None else run.review_threshold
        values: list[str | float] = [run.id, run.model_id, run.threshold, review_threshold]
        literals = map(build_literal_sql, values)
        settings.append(f"({index}, {len(rules) if run.rules else 'NULL::INTEGER'}, {', '.join(literals)})")
        if run.rules:
            rules.append(load_rules(results_directory, run.rules))
        if run.other_stations_regex:
            is_other_match = build_match_sql(build_path_regex(run.archive, run.other_stations_regex))
            ambiguity_cases.append(f"WHEN run_index = {index} THEN {is_other_match}")
    is_ambiguous = f"CASE WHEN status = '{DELETED}' THEN false {' '.join(ambiguity_cases)} ELSE false END"
    source = f"""
        SELECT * REPLACE (
                   if(is_ambiguous, '{AMBIGUOUS}', status) AS status,
                   if(is_ambiguous OR NOT isfinite(score), NULL, score) AS score
               )
        FROM (
            SELECT *, {is_ambiguous} AS is_ambiguous
            FROM stored_rows JOIN (VALUES {", ".join(settings)})
                AS settings(run_index, rules_index, run_id, model_id, threshold, review_threshold)
                USING (run_id, model_id)
            QUALIFY row_number() OVER (PARTITION BY run_index, path ORDER BY scored_at DESC) = 1
        )
    """
    # A restored row keeps the `scored_at` of the earlier run that scored it.
    return f"""
        CREATE OR REPLACE TABLE job_rows AS
        SELECT run_index, status, defect_label, scored_at < $started_at AS is_restored, {", ".join(DRIFT_METRICS)},
               decision, {MODEL_DECISION_SQL} AS model_decision
        FROM ({build_decisions_query(database, source, rules)})
    """


def _query_run_metrics(database: Database, run_index: int) -> RunMetrics:
    database.execute(f"CREATE OR REPLACE VIEW run_rows AS FROM job_rows WHERE run_index = {run_index}")
    decision_counts = dict(database.execute(_COUNT_BY_DECISION).fetchall())
    deleted_count, restored_count = database.execute(_COUNT_DELETED_AND_RESTORED).fetchall()[0]
    return RunMetrics(
        statuses=dict(database.execute(_COUNT_BY_STATUS).fetchall()),
        labels=dict(database.execute(_COUNT_BY_LABEL).fetchall()),
        deleted=deleted_count,
        restored=restored_count,
        score_quantiles=_query_score_quantiles(database) if decision_counts else {},
        decisions={decision: decision_counts.get(decision, 0) for decision in _DECISIONS},
        passed_medians=_query_medians(database, [PASS]),
        scored_medians=_query_medians(database, _DECISIONS),
    )


def _query_score_quantiles(database: Database) -> dict[str, float]:
    min_score, quantiles, max_score = database.execute(_SELECT_QUANTILES).fetchall()[0]
    return {"min": min_score, **dict(zip(_QUANTILES, quantiles, strict=True)), "max": max_score}


def _query_medians(database: Database, decisions: list[str]) -> Medians:
    image_count, *medians = database.execute(_SELECT_MEDIANS, [decisions]).fetchall()[0]
    return Medians(dict(zip(DRIFT_METRICS, medians, strict=True)), image_count)
