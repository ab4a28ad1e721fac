"""Export the current results, with one row per image or per part."""

from dataclasses import dataclass

from defectray import storage
from defectray.core.decisions import REJECT, REVIEW
from defectray.core.progress import log
from defectray.result_store import layout, views
from defectray.result_store.database import open_database
from defectray.result_store.integrity import verify_checksums
from defectray.result_store.layout import PENDING
from defectray.result_store.output import export_query, resolve_table_location
from defectray.result_store.path_pattern import PathPattern, parse_path_pattern
from defectray.result_store.schema import RunRecord

_SEVERITY_SQL = views.build_severity_sql("images.decision", "images.score")
_SELECT_PER_PART = f"""
    SELECT part, images, defective_images, unscored_images, score, is_defect, label,
           if(score IS NULL, NULL, worst.path) AS worst_path, captured_at, worst.model_id, worst.threshold, decision,
           worst.suspected_label, review_images, pending_images, worst.station, worst.rule, missing_stations
    FROM (
        SELECT {views.PART_SQL} AS part, count(*) AS images, {views.build_part_columns_sql("images")},
               count(*) FILTER (images.decision = '{REJECT}') AS defective_images,
               count(*) FILTER (images.decision = '{REVIEW}') AS review_images,
               count(*) FILTER (images.score IS NULL) AS unscored_images,
               count(*) FILTER (status = '{PENDING}') AS pending_images,
               min({views.CAPTURED_AT_SQL}) AS captured_at,
               arg_max(struct_pack(path, model_id, threshold, suspected_label, station, rule), {_SEVERITY_SQL})
                   AS worst,
               max(missing_stations) AS missing_stations
        FROM ({views.build_missing_stations_query("images")}) AS images GROUP BY 1
    )
"""
_COUNT_IMAGES = f"SELECT count(*), count(*) FILTER (status = '{PENDING}') FROM images"
_COUNT_COLUMNS = f"""
    count(*), count(*) FILTER (is_defect), count(*) FILTER (decision = '{REVIEW}'), count(*) - count(is_defect)
"""
_FIRST_FORMAT_WITH_SUMMARIES = 2


@dataclass(frozen=True)
class ResultsSummary:
    """`defective`, `review` and `unscored` count output rows: parts if `per_part` was set, and otherwise images."""

    out: str
    model_id: str  # of the newest run
    images: int
    defective: int
    unscored: int
    parts: int | None = None
    review: int = 0
    pending: int = 0  # images that their current model has not scored yet; they count as unscored


def write_current_results(
    store: storage.Location,
    out: storage.Location,
    *,
    model: storage.Location | None = None,
    per_part: bool = False,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
) -> ResultsSummary:
    """Write one current row per image, or per part, to the .csv or .parquet file `out`.

    `model` is a model id or a model directory, and defaults to the model of the newest run that covered each path.
    """
    results_directory = storage.resolve(store)
    output_file = resolve_table_location(out, results_directory)
    selection = views.select_model(results_directory, model, per_part)
    pattern_override = parse_path_pattern(path_pattern, time_format, time_zone)
    verify_checksums(layout.list_data_files(results_directory))
    with open_database() as database:
        pattern = views.configure_path_pattern(database, pattern_override, selection.run, per_part)
        views.load_current_rows(database, results_directory, "images", selection)
        views.check_pattern_matches(database, "images", pattern)
        query = _SELECT_PER_PART if per_part else _build_per_image_query(pattern)
        export_query(database, f"{query} ORDER BY 1", output_file)
        counts = database.execute(f"SELECT {_COUNT_COLUMNS} FROM ({query})").fetchall()[0]
        image_count, pending_count = database.execute(_COUNT_IMAGES).fetchall()[0]
    row_count, defective_count, review_count, unscored_count = counts
    _warn_if_unfinished(results_directory, selection.run)
    return ResultsSummary(
        out=output_file,
        model_id=selection.run.model_id,
        images=image_count,
        defective=defective_count,
        unscored=unscored_count,
        parts=row_count if per_part else None,
        review=review_count,
        pending=pending_count,
    )


def _warn_if_unfinished(results_directory: str, run: RunRecord) -> None:
    has_summaries = run.format_version >= _FIRST_FORMAT_WITH_SUMMARIES
    if has_summaries and not storage.is_file(layout.get_summary_location(results_directory, run)):
        log.warning(
            f"The last run, {run.id}, was interrupted or is still running. "
            "New and overwritten files that it has not reached are not in the results yet."
        )


def _build_per_image_query(pattern: PathPattern | None) -> str:
    excluded_columns = "run_id, version, time_in_path, required_stations"
    if not (pattern and pattern.has_part):
        excluded_columns += ", part"
    return f"SELECT * EXCLUDE ({excluded_columns}) REPLACE ({views.CAPTURED_AT_SQL} AS captured_at) FROM images"
