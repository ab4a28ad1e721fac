"""SQL that assigns each path to the newest run that covered it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from defectray import storage
from defectray.result_store.schema import RunRecord
from defectray.storage.entry import escape_path

_SURROGATE = re.compile("[\udc80-\udcff]")  # a byte of a file name that is not valid UTF-8


def find_current_runs(runs: Iterable[RunRecord]) -> list[RunRecord]:
    """Keep the first of `runs`, which are newest first, for each combination of archive and selection."""
    run_by_scope: dict[tuple[str, str | None], RunRecord] = {}
    for run in runs:
        run_by_scope.setdefault(_build_regexes(run), run)
    return list(run_by_scope.values())


def build_coverage_sql(runs: Iterable[RunRecord]) -> str:
    """Return a condition that is true if any of `runs` covers the column `path`."""
    includes_by_exclude: defaultdict[str | None, list[str]] = defaultdict(list)
    for run in runs:
        include_regex, exclude_regex = _build_regexes(run)
        includes_by_exclude[exclude_regex].append(include_regex)
    conditions = []
    for exclude_regex, include_regexes in includes_by_exclude.items():
        condition = build_match_sql("|".join(include_regexes))
        if exclude_regex:
            condition += f" AND NOT {build_match_sql(exclude_regex)}"
        conditions.append(condition)
    return f"({' OR '.join(conditions)})"


def build_run_index_sql(runs: Sequence[RunRecord], settings: Sequence[Hashable], first_index: int = 1) -> str:
    """Return the SQL index, from 1, of the `settings` of the first run that covers `path`, or else of the last run.

    The expression is a binary search, because a nightly `--prefix` per day adds hundreds of runs a year.
    """
    if len(set(settings)) == 1:
        return str(first_index)
    middle = len(runs) // 2
    first_half = build_run_index_sql(runs[:middle], settings[:middle], first_index)
    second_half = build_run_index_sql(runs[middle:], settings[middle:], first_index + middle)
    return f"CASE WHEN {build_coverage_sql(runs[:middle])} THEN {first_half} ELSE {second_half} END"


def build_literal_sql(value: str | float | tuple[str, ...] | None) -> str:
    if value is None:
        return "NULL::VARCHAR"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, tuple):
        return f"[{', '.join(map(build_literal_sql, value))}]::VARCHAR[]"
    return f"'{float(value)!r}'::DOUBLE"


def build_path_regex(archive: str, relative_regex: str) -> str:
    """Return the regular expression for the stored, absolute form of the paths that `relative_regex` matches."""
    prefix = re.escape(escape_path(storage.join(archive, "")))
    escaped_regex = _SURROGATE.sub(lambda match: re.escape(escape_path(match[0])), relative_regex)
    return f"{prefix}(?:{escaped_regex})"


def build_match_sql(regex: str) -> str:
    return f"regexp_full_match(path, {build_literal_sql(regex)}, 's')"


def _build_regexes(run: RunRecord) -> tuple[str, str | None]:
    """Return the regular expressions for the absolute paths that `run` includes and excludes."""
    if run.selection is None:
        return build_path_regex(run.archive, ".*"), None
    include_regex = build_path_regex(run.archive, run.selection["include_regex"])
    exclude_regex = run.selection["exclude_regex"]
    return include_regex, exclude_regex and build_path_regex(run.archive, exclude_regex)
