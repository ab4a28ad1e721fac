"""Extract the part id and the capture time from an image's path."""

import re
from dataclasses import dataclass
from typing import Self

import duckdb

from defectray.core.errors import InputError
from defectray.result_store.database import Database, open_database
from defectray.result_store.schema import StoredPathPattern

_TIME_GROUPS = ("date", "time")
_SUPPORTED_GROUPS = {"part", *_TIME_GROUPS}
# Matches an escape, a character class, or the opening of a capturing group. Group 1 is that group's name, if any.
_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\((?:\?P?<(\w+)>|(?!\?))")
_TIME_FORMAT_BY_DIGIT_COUNT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_EXAMPLE_EXPRESSION = r"(?P<date>\d{8})/(?P<part>[^_/]+)_(?P<time>\d{6})"


@dataclass(frozen=True)
class PathPattern:
    """The values of --path-pattern, --time-format and --time-zone."""

    expression: str
    time_format: str | None = None
    time_zone: str = "UTC"

    @property
    def group_indices(self) -> dict[str, int]:
        """The 1-based index of each named capturing group."""
        openings = [token for token in _REGEX_TOKEN.finditer(self.expression) if token[0].startswith("(")]
        return {opening[1]: index for index, opening in enumerate(openings, start=1) if opening[1]}

    @property
    def has_part(self) -> bool:
        return "part" in self.group_indices

    @property
    def has_time(self) -> bool:
        return any(name in self.group_indices for name in _TIME_GROUPS)

    def to_record(self) -> StoredPathPattern:
        return {"expression": self.expression, "time_format": self.time_format, "time_zone": self.time_zone}

    @classmethod
    def from_record(cls, record: StoredPathPattern) -> Self:
        return cls(expression=record["expression"], time_format=record["time_format"], time_zone=record["time_zone"])


def parse_path_pattern(expression: str | None, time_format: str | None, time_zone: str | None) -> PathPattern | None:
    if expression is None:
        if time_format or time_zone:
            raise InputError("--time-format and --time-zone apply to a time in the path. Pass --path-pattern too.")
        return None
    return PathPattern(expression, time_format, time_zone or "UTC")


def validate_path_pattern(pattern: PathPattern | None) -> None:
    """Raise `InputError` now for a pattern that DuckDB would refuse when the results are queried."""
    if pattern:
        with open_database() as database:
            define_path_macros(database, pattern)


def define_path_macros(database: Database, pattern: PathPattern | None) -> None:
    """Validate `pattern`, and define the SQL macros `extract_part(path)` and `extract_time(path)`.

    Each macro returns null if the pattern has no such group or does not match the path.
    """
    part_sql = "NULL::VARCHAR"
    time_sql = "NULL::TIMESTAMPTZ"
    time_zone = "UTC"
    if pattern:
        _check_group_names(pattern)
        # Bound as variables, so that user input is never interpolated into SQL.
        database.execute("SET VARIABLE expression = ?::VARCHAR", [pattern.expression])
        database.execute("SET VARIABLE time_format = ?::VARCHAR", [pattern.time_format])
        database.execute("SET VARIABLE time_zone = ?::VARCHAR", [pattern.time_zone])
        time_zone = pattern.time_zone
        if pattern.has_part:
            part_sql = f"nullif({_build_group_sql(pattern, 'part')}, '')"
        if pattern.has_time:
            time_sql = _build_time_sql(pattern)
    try:
        database.execute(f"CREATE MACRO extract_part(path) AS {part_sql}")
        database.execute(f"CREATE MACRO extract_time(path) AS {time_sql}")
        # DuckDB reports an invalid expression, format or zone only when it evaluates them.
        database.execute("SELECT extract_part(path), extract_time(path) IS NULL FROM (VALUES ('x')) t(path)").fetchall()
        database.execute("SELECT timezone(?, now()) IS NULL", [time_zone]).fetchall()
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].partition("Error: ")[2]
        raise InputError(f"Cannot use --path-pattern, --time-format or --time-zone: {cause}") from None


def _check_group_names(pattern: PathPattern) -> None:
    names = list(pattern.group_indices)
    if not names or not _SUPPORTED_GROUPS.issuperset(names):
        raise InputError(
            f"--path-pattern must name its groups part, date or time, as in '{_EXAMPLE_EXPRESSION}'. "
            f"Its named groups are: {', '.join(names) or 'none'}."
        )


def _build_group_sql(pattern: PathPattern, group_name: str) -> str:
    return f"regexp_extract(path, getvariable('expression'), {pattern.group_indices[group_name]})"


def _build_time_sql(pattern: PathPattern) -> str:
    groups = [_build_group_sql(pattern, name) for name in _TIME_GROUPS if name in pattern.group_indices]
    text = " || ' ' || ".join(groups)
    if pattern.time_format:
        parsed_time = f"try_strptime({text}, getvariable('time_format'))"
        if "%z" in pattern.time_format.lower():
            return parsed_time
        return f"timezone(getvariable('time_zone'), {parsed_time})"

    digits = f"regexp_replace({text}, '[^0-9]', '', 'g')"
    cases = " ".join(
        f"WHEN {digit_count} THEN try_strptime({digits}[:14], '{time_format}')"
        for digit_count, time_format in _TIME_FORMAT_BY_DIGIT_COUNT.items()
    )
    local_time = f"CASE least(length({digits}), 14) {cases} END"
    # Digits in another order, such as day first, can parse as a valid date with an implausible year.
    plausible_time = f"CASE WHEN year({local_time}) BETWEEN 1990 AND 2099 THEN {local_time} END"
    return f"timezone(getvariable('time_zone'), {plausible_time})"
