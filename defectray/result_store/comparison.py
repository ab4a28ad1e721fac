"""Find the images or parts whose decision differs between two models."""

from dataclasses import dataclass
from typing import Any

from defectray import storage
from defectray.core.decisions import REJECT, REVIEW
from defectray.inference.rules import Rules
from defectray.result_store import views
from defectray.result_store.database import Database, fetch_rows, open_database
from defectray.result_store.integrity import verify_checksums
from defectray.result_store.layout import PENDING, list_data_files
from defectray.result_store.output import export_query, resolve_table_location
from defectray.result_store.path_pattern import PathPattern, parse_path_pattern

# In descending priority.
CHANGES = ("newly_rejected", "newly_unscored", "newly_review", "newly_passed", "newly_scored")
_PREVIEW_ROW_COUNT = 20
_COMMON_COLUMNS = "change, old_label, new_label, old_score, new_score, old_is_defect, new_is_defect, captured_at"
_DECISION_COLUMNS = "old_decision, new_decision, suspected_label, station, rule"

# Two scores are comparable only if they belong to the same version of the file.
_CREATE_PAIRS = f"""
    CREATE VIEW pairs AS
    WITH older AS (SELECT *, {views.CAPTURED_AT_SQL} AS time FROM old_images WHERE status <> '{PENDING}'),
         newer AS (  -- the last two columns are optional in `new_images`
             SELECT *, {views.CAPTURED_AT_SQL} AS time FROM new_images
             UNION ALL BY NAME SELECT NULL::VARCHAR AS rule, NULL::VARCHAR[] AS required_stations WHERE false
         )
    SELECT path, coalesce(newer.part, older.part) AS part, coalesce(newer.time, older.time) AS captured_at,
           older.version = newer.version AND newer.status <> '{PENDING}' AS is_comparable,
           older.version IS NOT NULL AS has_old_row,
           newer.regions, newer.suspected_label, newer.suspected_regions, newer.station, newer.rule,
           newer.required_stations,
           older.decision AS old_decision, older.is_defect AS old_is_defect, older.label AS old_label,
           newer.decision AS new_decision, newer.is_defect AS new_is_defect, newer.label AS new_label,
           older.score AS old_score, newer.score AS new_score
    FROM older FULL JOIN newer USING (path)
"""
_CHANGE_SQL = f"""
    CASE WHEN NOT is_comparable OR is_comparable IS NULL THEN NULL
         WHEN NOT has_changed_image OR old_decision IS NOT DISTINCT FROM new_decision THEN 'unchanged'
         WHEN new_decision IS NULL THEN 'newly_unscored'
         WHEN old_decision IS NULL THEN 'newly_scored'
         WHEN new_decision = '{REJECT}' THEN 'newly_rejected'
         WHEN new_decision = '{REVIEW}' THEN 'newly_review' ELSE 'newly_passed' END
"""


@dataclass(frozen=True)
class CompareSummary:
    out: str | None
    old_model_id: str
    new_model_id: str
    per_part: bool
    changes: dict[str, int]
    unchanged: int
    not_compared: int  # only one of the models has a row for this version of the file
    first_rows: list[dict[str, Any]]  # the columns of `out`, which depend on `per_part` and the path pattern


def compare_models(
    store: storage.Location,
    old_model: storage.Location,
    new_model: storage.Location,
    out: storage.Location | None = None,
    *,
    per_part: bool = False,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
    rules: Rules | None = None,
    station: str | None = None,
) -> CompareSummary:
    """Count the changed decisions, and write them to the .csv or .parquet file `out` if it is set.

    `old_model` and `new_model` are each a model id or a model directory. `rules` replace the stored rules of
    `new_model`, at `station` if that is set.
    """
    results_directory = storage.resolve(store)
    output_file = None if out is None else resolve_table_location(out, results_directory)
    old_selection = views.select_model(results_directory, old_model, per_part)
    new_selection = views.select_model(results_directory, new_model, per_part)
    if rules is not None:
        new_selection = views.override_rules(new_selection, rules, station)
    pattern_override = parse_path_pattern(path_pattern, time_format, time_zone)
    verify_checksums(list_data_files(results_directory))
    with open_database() as database:
        pattern = views.configure_path_pattern(database, pattern_override, new_selection.run, per_part)
        views.load_current_rows(database, results_directory, "old_images", old_selection)
        views.load_current_rows(database, results_directory, "new_images", new_selection)
        views.check_pattern_matches(database, "new_images", pattern)
        create_comparison_view(database, per_part)
        counts = dict(database.execute("SELECT change, count(*) FROM comparison GROUP BY 1").fetchall())
        query = _build_changes_query(pattern, per_part)
        first_rows = fetch_rows(database, f"{query} LIMIT {_PREVIEW_ROW_COUNT}", dict[str, Any])
        if output_file:
            export_query(database, query, output_file)
    return CompareSummary(
        out=output_file,
        old_model_id=old_selection.run.model_id,
        new_model_id=new_selection.run.model_id,
        per_part=per_part,
        changes={change: counts.get(change, 0) for change in CHANGES},
        unchanged=counts.get("unchanged", 0),
        not_compared=counts.get(None, 0),
        first_rows=first_rows,
    )


def create_comparison_view(database: Database, per_part: bool = False) -> None:
    """Create the view `comparison`, with a `change` column, from the tables `old_images` and `new_images`."""
    source = _build_per_part_query() if per_part else "SELECT *, true AS has_changed_image FROM pairs"
    database.execute(_CREATE_PAIRS)
    database.execute(f"CREATE VIEW comparison AS SELECT *, {_CHANGE_SQL} AS change FROM ({source})")


def _build_per_part_query() -> str:
    source = f"({views.build_missing_stations_query('pairs')}) AS pairs"
    severity = views.build_severity_sql("pairs.new_decision", "pairs.new_score")
    new_parts = f"""
        SELECT {views.PART_SQL} AS part, count(*) AS images, min(captured_at) AS captured_at,
               {views.build_part_columns_sql("pairs", "new_")},
               arg_max(path, {severity}) FILTER (pairs.new_score IS NOT NULL) AS worst_path,
               arg_max_null(suspected_label, {severity}) AS suspected_label,
               arg_max_null(station, {severity}) AS station, arg_max_null(rule, {severity}) AS rule,
               bool_or(is_comparable) AS is_comparable,
               bool_or(is_comparable AND pairs.old_decision IS DISTINCT FROM pairs.new_decision) AS has_changed_image
        FROM {source} GROUP BY 1
    """
    # An image without a row of the old model may have been added later, so it does not affect the old decision.
    old_parts = f"""
        SELECT {views.PART_SQL} AS part, {views.build_part_columns_sql("pairs", "old_")}
        FROM {source} WHERE has_old_row GROUP BY 1
    """
    return f"SELECT * FROM ({new_parts}) LEFT JOIN ({old_parts}) USING (part)"


def _build_changes_query(pattern: PathPattern | None, per_part: bool) -> str:
    if per_part:
        columns = f"part, {_COMMON_COLUMNS}, images, worst_path, {_DECISION_COLUMNS}"
    elif pattern and pattern.has_part:
        columns = f"path, {_COMMON_COLUMNS}, regions, part, {_DECISION_COLUMNS}, suspected_regions"
    else:
        columns = f"path, {_COMMON_COLUMNS}, regions, {_DECISION_COLUMNS}, suspected_regions"
    order = f"list_position({list(CHANGES)}, change), new_score DESC, 1"
    return f"SELECT {columns} FROM comparison WHERE change <> 'unchanged' ORDER BY {order}"
