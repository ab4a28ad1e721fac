"""Count the decisions by capture day, and by source: the station, or else the directory without its dates."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TypedDict

from scipy.special import bdtrc

from defectray.core.decisions import REVIEW
from defectray.result_store import views
from defectray.result_store.database import Database, fetch_rows
from defectray.result_store.layout import PENDING

_MAX_DAYS = 60
_MAX_SOURCES = 20
_MAX_DIRECTORY_DEPTH = 8
_RISE_SIGNIFICANCE = 0.01
# Matches 2026-01-05, 20260105T14, 2026/01/05/14, year=2026/month=01 and 05.01.2026, with both enclosing slashes.
_DATE_DIRECTORY_REGEX = r"/(\w+=)?((19|20)\d\d([-_./T ]?(\w+=)?\d\d){1,5}|\d\d[-_.]\d\d[-_.](19|20)\d\d)/"

COUNT_COLUMNS = f"""
    count(*) AS images, count(*) FILTER (is_defect) AS rejected, count(*) FILTER (decision = '{REVIEW}') AS review,
    count(*) - count(score) AS unscored, count(*) FILTER (status = '{PENDING}') AS pending
"""


class ImageCounts(TypedDict):
    images: int
    rejected: int
    review: int
    unscored: int  # includes `pending`
    pending: int


class DayCounts(ImageCounts):
    day: str | None  # None if the capture time is unknown


class SourceCounts(ImageCounts):
    source: str | None  # "" is the archive's top directory; None sums the sources past `_MAX_SOURCES`


class _SourceDayCounts(SourceCounts, DayCounts):
    pass


_SUM_COLUMNS = ", ".join(f"sum({name})::BIGINT AS {name}" for name in ImageCounts.__annotations__)


@dataclass(frozen=True)
class SourceTrend:
    totals: SourceCounts
    days: list[DayCounts]  # those of `Trends.days` on which the source has a score, newest first

    @property
    def is_rising(self) -> bool:
        """Whether the latest day has a significantly higher reject rate than the earlier days together."""
        if len(self.days) < 2 or not self.days[0]["rejected"]:
            return False
        scored_counts = [day["images"] - day["unscored"] for day in self.days]
        reject_count = sum(day["rejected"] for day in self.days)
        # At a constant rate, each reject falls on the latest day in proportion to that day's images.
        p_value = bdtrc(self.days[0]["rejected"] - 1, reject_count, scored_counts[0] / sum(scored_counts))
        return bool(p_value < _RISE_SIGNIFICANCE)


@dataclass(frozen=True)
class Trends:
    days: list[DayCounts]  # the latest capture days, newest first
    sources: list[SourceTrend]  # most rejects first; every image counts in exactly one


def query_trends(database: Database, table_name: str, archive: str, time_zone: str) -> Trends:
    """Directories are relative to `archive` if they are below it."""
    relative_path = "if(starts_with(path, $prefix), path[length($prefix) + 1 :], path)"
    statement = f"""
        CREATE OR REPLACE TABLE directory_counts AS
        SELECT * REPLACE (
            split(trim(regexp_replace('/' || directory, $date_regex, '/', 'g'), '/'), '/') AS directory
        )
        FROM (
            SELECT station, if(station IS NULL, regexp_replace({relative_path}, '[^/]*$', ''), '') AS directory,
                   timezone($time_zone, {views.CAPTURED_AT_SQL})::DATE::VARCHAR AS day, {COUNT_COLUMNS}
            FROM (SELECT * REPLACE (station::VARCHAR AS station) FROM {table_name}) GROUP BY 1, 2, 3
        )
    """
    database.execute(statement, {"prefix": f"{archive}/", "date_regex": _DATE_DIRECTORY_REGEX, "time_zone": time_zone})
    database.execute(f"""
        CREATE OR REPLACE TABLE source_counts AS
        WITH named AS (SELECT *, {_build_source_sql(_select_depth(database))} AS name FROM directory_counts),
        listed AS (
            SELECT name, name AS source FROM named GROUP BY 1 ORDER BY sum(rejected) DESC, 1 LIMIT {_MAX_SOURCES}
        )
        SELECT source, day, {_SUM_COLUMNS} FROM named LEFT JOIN listed USING (name) GROUP BY 1, 2
    """)
    days_query = f"SELECT day, {_SUM_COLUMNS} FROM source_counts GROUP BY 1 ORDER BY 1 DESC LIMIT {_MAX_DAYS}"
    source_days_query = f"""
        FROM source_counts WHERE images > unscored AND day IN (SELECT day FROM ({days_query})) ORDER BY day DESC
    """
    days_by_source: dict[str | None, list[DayCounts]] = defaultdict(list)
    for row in fetch_rows(database, source_days_query, _SourceDayCounts):
        days_by_source[row["source"]].append(row)
    totals_query = f"""
        FROM (SELECT source, {_SUM_COLUMNS} FROM source_counts GROUP BY 1)
        ORDER BY source IS NULL, rejected DESC, source
    """
    source_totals = fetch_rows(database, totals_query, SourceCounts)
    sources = [SourceTrend(totals, days_by_source[totals["source"]]) for totals in source_totals]
    return Trends(fetch_rows(database, days_query, DayCounts), sources)


def _build_source_sql(depth: int) -> str:
    return f"coalesce(station, array_to_string(directory[:{depth}], '/'), '')"


def _select_depth(database: Database) -> int:
    """Return the greatest directory depth with at most `_MAX_SOURCES` sources, or else the first with several."""
    previous_count = 1
    for depth in range(1, _MAX_DIRECTORY_DEPTH + 1):
        query = f"SELECT count(DISTINCT {_build_source_sql(depth)}) FROM directory_counts"
        source_count = database.execute(query).fetchall()[0][0]
        if source_count > _MAX_SOURCES:
            return depth - 1 if previous_count > 1 else depth
        previous_count = source_count
    return _MAX_DIRECTORY_DEPTH
