"""Query the aggregates and example rows of the scoring report. Their size is independent of the archive's."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TypedDict

import duckdb
from pyarrow.dataset import field

from defectray.core.decisions import PASS, REVIEW, Decision
from defectray.core.errors import InputError
from defectray.core.regions import Region
from defectray.result_store import views
from defectray.result_store.comparison import CHANGES, create_comparison_view
from defectray.result_store.database import Database, fetch_rows, open_database
from defectray.result_store.integrity import verify_checksums
from defectray.result_store.layout import PENDING, list_data_files
from defectray.result_store.path_pattern import PathPattern
from defectray.result_store.report_trends import COUNT_COLUMNS, ImageCounts, Trends, query_trends

_HISTOGRAM_BIN_COUNT = 40
_MAX_HISTOGRAMS = 12
_MAX_FAILURES = 50
_MAX_WORST_IMAGES = 300  # over all classes
_MAX_REFERENCES = 48  # over all stations

# `regions` and `detail` are large, so they are loaded only for the displayed rows.
_NARROW_COLUMNS = """
    path, status, score, decision, is_defect, label, model_id, threshold, review_threshold, station, run_id,
    captured_at, time_in_path, part
"""
_COMPARISON_COLUMNS = f"{_NARROW_COLUMNS}, version, NULL AS regions, NULL AS suspected_label, NULL AS suspected_regions"
_IMAGE_ROW_COLUMNS = """
    path, status, detail, score, decision, is_defect, label, regions, suspected_label, suspected_regions,
    model_id, threshold, station, rule, run_id, part
"""
_IS_FAILURE = f"score IS NULL AND status <> '{PENDING}'"
_IS_FROM_LAST_RUN = "coalesce(list_contains(getvariable('last_run_ids'), run_id), false)"
_LAST_RUN_FIRST = f"{_IS_FROM_LAST_RUN} DESC"  # so that each run's report shows new images


class LabelCount(TypedDict):
    label: str
    images: int
    last_run_images: int


class HistogramBin(TypedDict):
    low: float  # exclusive
    high: float
    images: int
    rejected: bool


class _ScoreRange(TypedDict):
    station: str | None
    model_id: str
    threshold: float
    review_threshold: float
    min_score: float
    max_score: float


class Histogram(_ScoreRange):
    bins: list[HistogramBin]


class ReferenceRow(TypedDict):
    path: str
    model_id: str
    station: str | None


class ImageRow(TypedDict):
    path: str
    status: str
    detail: str | None
    score: float | None
    decision: Decision | None
    is_defect: bool | None
    label: str | None
    regions: list[Region] | None
    suspected_label: str | None
    suspected_regions: list[Region] | None
    model_id: str
    threshold: float
    station: str | None
    rule: str | None
    run_id: str
    part: str | None


class ChangeRow(TypedDict):
    path: str
    old_label: str | None
    old_decision: Decision | None


class GalleryRow(ImageRow):
    sections: list[str]
    change: ChangeRow | None


@dataclass(frozen=True)
class ReportData:
    """Every count is from the current rows, so that all of them use the same thresholds and rules."""

    totals: ImageCounts
    last_run_totals: ImageCounts
    last_run_failures: dict[str, int]  # by status
    labels: list[LabelCount]  # of rejected images, the most frequent first
    time_zone: str  # of the capture days
    trends: Trends
    histograms: list[Histogram]  # one per station, model and threshold
    failures: list[ImageRow]  # images without a score that are not pending, those of the last run first
    changes: dict[str, int]
    gallery: list[GalleryRow]
    references: list[ReferenceRow]  # a sample of the images that passed


def query_report_data(
    results_directory: str,
    selection: views.ModelSelection,
    old_selection: views.ModelSelection | None,
    pattern_override: PathPattern | None,
    images_per_group: int,
    time_zone: str | None = None,
) -> ReportData:
    """`images_per_group` limits the gallery rows per class, per side of the threshold and per type of change.

    `time_zone` is that of the capture days, and defaults to the path pattern's.
    """
    verify_checksums(list_data_files(results_directory))
    with open_database() as database:
        if time_zone:
            _check_time_zone(database, time_zone)
        pattern = views.configure_path_pattern(database, pattern_override, selection.run, per_part=False)
        columns = _COMPARISON_COLUMNS if old_selection else _NARROW_COLUMNS
        views.load_current_rows(database, results_directory, "new_images", selection, columns)
        views.check_pattern_matches(database, "new_images", pattern)
        database.execute("SET VARIABLE last_run_ids = ?", [[run.id for run in selection.last_runs]])
        time_zone = time_zone or (pattern.time_zone if pattern else "UTC")

        change_counts: dict[str, int] = {}
        change_by_path: dict[str, ChangeRow] = {}
        if old_selection:
            views.load_current_rows(database, results_directory, "old_images", old_selection, _COMPARISON_COLUMNS)
            change_counts, change_by_path = _query_changes(database, images_per_group)

        label_counts = _count_by_label(database)
        paths_by_section = {
            "review": _select_review_paths(database, images_per_group),
            "worst": _select_worst_paths(database, images_per_group, class_count=len(label_counts)),
            "borderline": _select_borderline_paths(database, images_per_group),
            "changed": list(change_by_path),
        }
        failed_paths = _fetch_paths(database, _build_top_rows_query(_IS_FAILURE, "path", _MAX_FAILURES))
        displayed_paths = chain(failed_paths, *paths_by_section.values())
        row_by_path = _load_image_rows(database, results_directory, selection, displayed_paths)

        totals_query = f"SELECT {COUNT_COLUMNS} FROM new_images"
        failures_query = f"""
            SELECT status, count(*) FROM new_images WHERE {_IS_FAILURE} AND {_IS_FROM_LAST_RUN} GROUP BY 1 ORDER BY 1
        """
        return ReportData(
            totals=fetch_rows(database, totals_query, ImageCounts)[0],
            last_run_totals=fetch_rows(database, f"{totals_query} WHERE {_IS_FROM_LAST_RUN}", ImageCounts)[0],
            last_run_failures=dict(database.execute(failures_query).fetchall()),
            labels=label_counts,
            time_zone=time_zone,
            trends=query_trends(database, "new_images", selection.run.archive, time_zone),
            histograms=_compute_histograms(database),
            failures=[row_by_path[path] for path in failed_paths if path in row_by_path],
            changes=change_counts,
            gallery=_build_gallery(paths_by_section, row_by_path, change_by_path),
            references=_select_references(database),
        )


def _check_time_zone(database: Database, time_zone: str) -> None:
    try:
        database.execute("SELECT timezone(?, now()) IS NULL", [time_zone]).fetchall()
    except duckdb.Error:
        raise InputError(f"--time-zone cannot be {time_zone}. Pass an IANA name, such as Europe/Berlin.") from None


def _count_by_label(database: Database) -> list[LabelCount]:
    query = f"""
        SELECT label, count(*) AS images, count(*) FILTER ({_IS_FROM_LAST_RUN}) AS last_run_images
        FROM new_images WHERE is_defect GROUP BY 1 ORDER BY 2 DESC, 1
    """
    return fetch_rows(database, query, LabelCount)


def _compute_histograms(database: Database) -> list[Histogram]:
    query = f"""
        SELECT station::VARCHAR AS station, model_id, threshold::DOUBLE AS threshold,
               max(review_threshold)::DOUBLE AS review_threshold, min(score) AS min_score, max(score) AS max_score
        FROM new_images WHERE score IS NOT NULL GROUP BY 1, 2, 3 ORDER BY 1, count(*) DESC, 2, 3 LIMIT {_MAX_HISTOGRAMS}
    """
    score_ranges = fetch_rows(database, query, _ScoreRange)
    return [{**score_range, "bins": _compute_bins(database, score_range)} for score_range in score_ranges]


def _compute_bins(database: Database, score_range: _ScoreRange) -> list[HistogramBin]:
    """The threshold is a bin edge, so that no bin has scores on both sides of it."""
    source = """
        new_images WHERE score IS NOT NULL AND model_id = $model_id AND threshold::DOUBLE = $threshold
        AND station::VARCHAR IS NOT DISTINCT FROM $station
    """
    threshold = score_range["threshold"]
    parameters = {"model_id": score_range["model_id"], "threshold": threshold, "station": score_range["station"]}
    extent = max(score_range["max_score"], threshold) - min(score_range["min_score"], threshold)
    bin_width = extent / _HISTOGRAM_BIN_COUNT or 1.0
    # Bin 0 ends at the threshold. Bins 0 and 1 are always included.
    query = f"SELECT ceil((score - $threshold) / $bin_width)::INT, count(*) FROM {source} GROUP BY 1"
    count_by_bin = dict(database.execute(query, parameters | {"bin_width": bin_width}).fetchall())
    return [
        HistogramBin(
            low=threshold + (bin_index - 1) * bin_width,
            high=threshold + bin_index * bin_width,
            images=count_by_bin.get(bin_index, 0),
            rejected=bin_index > 0,
        )
        for bin_index in range(min(*count_by_bin, 0), max(*count_by_bin, 1) + 1)
    ]


def _query_changes(database: Database, rows_per_change: int) -> tuple[dict[str, int], dict[str, ChangeRow]]:
    """Return the count of each type of change, and its rows with the largest score differences, keyed by path."""
    create_comparison_view(database)
    database.execute("""
        CREATE TABLE changed AS
        SELECT path, change, old_label, old_decision, abs(new_score - old_score) AS score_difference
        FROM comparison WHERE change <> 'unchanged'
    """)
    counts = dict(database.execute("SELECT change, count(*) FROM changed GROUP BY 1").fetchall())
    change_by_path = {}
    for change in CHANGES:
        query = f"""
            SELECT path, old_label, old_decision FROM changed WHERE change = '{change}'
            ORDER BY score_difference DESC, path LIMIT {rows_per_change}
        """
        for row in fetch_rows(database, query, ChangeRow):
            change_by_path[row["path"]] = row
    return {change: counts.get(change, 0) for change in CHANGES}, change_by_path


def _select_review_paths(database: Database, max_count: int) -> list[str]:
    """Select the highest scores in review, from each station in turn."""
    order = f"ORDER BY {_LAST_RUN_FIRST}, score - threshold DESC, path"
    query = f"""
        SELECT path FROM new_images WHERE decision = '{REVIEW}'
        ORDER BY row_number() OVER (PARTITION BY station {order}), station LIMIT {max_count}
    """
    return _fetch_paths(database, query)


def _select_references(database: Database) -> list[ReferenceRow]:
    """Sample the images that passed without a rule, from each station and model in turn. Prefer the last run."""
    query = f"""
        SELECT path, model_id, station FROM (
            SELECT model_id, station, unnest(paths) AS path, generate_subscripts(paths, 1) AS rank FROM (
                SELECT model_id, station::VARCHAR AS station,
                       arg_max(path, hash(path) // 2 + if({_IS_FROM_LAST_RUN}, 1::UBIGINT << 63, 0), {_MAX_REFERENCES})
                           AS paths
                FROM new_images WHERE decision = '{PASS}' AND score <= review_threshold GROUP BY 1, 2
            )
        ) ORDER BY rank, path LIMIT {_MAX_REFERENCES}
    """
    return fetch_rows(database, query, ReferenceRow)


def _select_worst_paths(database: Database, max_per_class: int, class_count: int) -> list[str]:
    """Select the highest-scoring rejected images of each class."""
    class_quota = max(_MAX_WORST_IMAGES // max(class_count, 1), 1)
    order = f"ORDER BY {_LAST_RUN_FIRST}, score DESC, path"
    query = f"""
        SELECT path FROM new_images WHERE is_defect
        QUALIFY row_number() OVER (PARTITION BY label {order}) <= {min(max_per_class, class_quota)} {order}
    """
    return _fetch_paths(database, query)


def _select_borderline_paths(database: Database, max_per_side: int) -> list[str]:
    """Select the images closest to the threshold, on each side of it."""
    rejected = _build_top_rows_query("is_defect", "abs(score - threshold)", max_per_side)
    passed = _build_top_rows_query("NOT is_defect", "abs(score - threshold)", max_per_side)
    return _fetch_paths(database, f"SELECT path FROM (({rejected}) UNION ALL ({passed})) ORDER BY score DESC, path")


def _build_top_rows_query(condition: str, order: str, limit: int) -> str:
    return f"""
        SELECT path, score FROM new_images WHERE {condition} ORDER BY {_LAST_RUN_FIRST}, {order}, path LIMIT {limit}
    """


def _fetch_paths(database: Database, query: str) -> list[str]:
    """Return the first column of `query`."""
    return [row[0] for row in database.execute(query).fetchall()]


def _load_image_rows(
    database: Database, results_directory: str, selection: views.ModelSelection, paths: Iterable[str]
) -> dict[str, ImageRow]:
    """Return the current rows of `paths`, except those that a concurrent run has marked as deleted."""
    row_filter = field("path").isin(sorted({"", *paths}))  # "" keeps the type string if `paths` is empty
    views.load_current_rows(database, results_directory, "displayed", selection, _IMAGE_ROW_COLUMNS, row_filter)
    return {row["path"]: row for row in fetch_rows(database, "FROM displayed", ImageRow)}


def _build_gallery(
    paths_by_section: dict[str, list[str]], row_by_path: dict[str, ImageRow], change_by_path: dict[str, ChangeRow]
) -> list[GalleryRow]:
    """Return one row per image, even if the image is in several sections."""
    gallery: dict[str, GalleryRow] = {}
    for section, paths in paths_by_section.items():
        for path in paths:
            if path not in row_by_path:
                continue
            if path not in gallery:
                gallery[path] = {**row_by_path[path], "sections": [], "change": change_by_path.get(path)}
            gallery[path]["sections"].append(section)
    return list(gallery.values())
