"""The query that turns the stored history into one current row per file, with its decision."""

from collections.abc import Sequence
from typing import NamedTuple

from defectray.core.decisions import REJECT, REVIEW
from defectray.core.labels import GOOD
from defectray.inference.rules import Rules
from defectray.result_store.database import NEWEST_FIRST, Database
from defectray.result_store.decisions import build_decisions_query
from defectray.result_store.layout import AMBIGUOUS, DELETED, FAILED, INPUT_CHECK_STATUSES, PENDING
from defectray.result_store.scopes import build_literal_sql, build_match_sql

_PENDING_DETAIL = "the current model has not scored this file yet"
_AMBIGUOUS_DETAIL = "the globs of several stations match this file"
_NON_FINITE_DETAIL = "the stored score is NaN or infinite"


class RunSettings(NamedTuple):
    """What a run makes current for the paths that it covers."""

    model_id: str
    input_check_id: str
    threshold: float
    review_threshold: float
    station: str | None
    required_stations: tuple[str, ...]
    other_stations_regex: str | None  # for absolute paths
    rules_index: int | None


def build_current_rows_query(
    database: Database, settings: Sequence[RunSettings], rules: Sequence[Rules], settings_index: str, is_known_sql: str
) -> str:
    """Return a query on `stored_rows` that requires the path macros.

    `settings_index` is the SQL index into `settings` for a path. A file for which only other models have a row is
    included if it satisfies `is_known_sql`.
    """

    def build_setting_sql(name: str, index_sql: str = "settings_index") -> str:
        values = [getattr(run_settings, name) for run_settings in settings]
        if len(set(values)) == 1:
            return build_literal_sql(values[0])  # a constant lets DuckDB skip the data files of other models
        literals = ["NULL" if value is None else build_literal_sql(value) for value in values]
        return f"[{', '.join(literals)}][{index_sql}]"

    model_id = build_setting_sql("model_id", settings_index)
    newest_per_path = f"QUALIFY row_number() OVER (PARTITION BY path ORDER BY {NEWEST_FIRST}) = 1"
    scores = f"""
        WITH own AS (FROM stored_rows WHERE model_id = {model_id} {newest_per_path}),
        other AS (
            SELECT path, version AS other_version, status AS other_status, captured_at AS other_captured_at,
                   run_id AS other_run_id
            FROM stored_rows WHERE model_id <> {model_id} {newest_per_path}
        ), files AS (
            -- The newest row of any model has the last known state of the file.
            SELECT *, run_id IS NULL OR coalesce(other_run_id > run_id, false) AS is_other_newer,
                   is_other_newer
                       AND (run_id IS NULL OR status = '{DELETED}' OR version <> other_version) AS is_missing,
                   is_missing OR status IN {INPUT_CHECK_STATUSES}
                       AND coalesce(input_check_id, '') <> {build_setting_sql("input_check_id")} AS is_pending,
                   coalesce(NOT isfinite(score), false) AS is_non_finite,
                   {_build_ambiguity_sql(settings)} AS is_ambiguous
            FROM (SELECT *, {settings_index} AS settings_index FROM own FULL JOIN other USING (path))
            WHERE if(is_other_newer, other_status, status) <> '{DELETED}' AND (run_id IS NOT NULL OR {is_known_sql})
        )
        SELECT path, likeliest_defect, omitted_score, score_map, {build_setting_sql("model_id")} AS model_id,
               {build_setting_sql("station")} AS station, {build_setting_sql("threshold")} AS threshold,
               {build_setting_sql("review_threshold")} AS review_threshold,
               {build_setting_sql("required_stations")} AS required_stations,
               {build_setting_sql("rules_index")}::INTEGER AS rules_index,
               CASE WHEN is_ambiguous THEN '{AMBIGUOUS}' WHEN is_pending THEN '{PENDING}'
                    WHEN is_non_finite THEN '{FAILED}' ELSE status END AS status,
               CASE WHEN is_ambiguous THEN '{_AMBIGUOUS_DETAIL}' WHEN is_pending THEN '{_PENDING_DETAIL}'
                    WHEN is_non_finite THEN '{_NON_FINITE_DETAIL}' ELSE detail END AS detail,
               if(is_ambiguous OR is_pending OR is_non_finite, NULL, COLUMNS(['score', 'candidates'])) AS '\\0',
               if(is_pending, NULL, COLUMNS(['runtime', 'scored_at', 'width', 'height', 'run_id'])) AS '\\0',
               if(is_missing, other_captured_at, captured_at) AS captured_at,
               if(is_missing, other_version, version) AS version
        FROM files
    """
    return f"""
        SELECT path, status, score, decision = '{REJECT}' AS is_defect,
               CASE WHEN decision = '{REJECT}' THEN defect_label WHEN score IS NOT NULL THEN '{GOOD}' END AS label,
               if(decision = '{REJECT}', deciding_regions, deciding_regions[:0]) AS regions,
               model_id, runtime, captured_at, scored_at, threshold, width, height, detail, extract_part(path) AS part,
               decision, if(decision = '{REVIEW}', defect_label, NULL) AS suspected_label,
               if(decision = '{REVIEW}', deciding_regions, deciding_regions[:0]) AS suspected_regions,
               review_threshold, station, rule, run_id, version, extract_time(path) AS time_in_path, required_stations
        FROM ({build_decisions_query(database, scores, rules)})
    """


def _build_ambiguity_sql(settings: Sequence[RunSettings]) -> str:
    """Return whether another station of the path's run also matches the path."""
    cases = [
        f"WHEN {index} THEN {build_match_sql(run_settings.other_stations_regex)}"
        for index, run_settings in enumerate(settings, start=1)
        if run_settings.other_stations_regex
    ]
    return f"CASE settings_index {' '.join(cases)} ELSE false END" if cases else "false"
