"""Detect a jump in a station's reject rate, relative to its earlier runs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from defectray import storage
from defectray.core.decisions import REJECT
from defectray.core.errors import StorageError
from defectray.monitoring.outcome import StationOutcome
from defectray.result_store import layout

_SIGNIFICANCE_LEVEL = 0.001  # per station and run
_MIN_ODDS_RATIO = 2  # with many images, the normal variation between days is statistically significant too
_MAX_BASELINE_RUNS = 30  # per station
_MAX_RUN_RECORDS = 1000  # bounds the search for a station that has few runs


class RejectCounts(NamedTuple):
    rejected: int
    scored: int


def detect_reject_jumps(results_directory: str, stations: Sequence[StationOutcome]) -> dict[str, str]:
    """Return a message for each station whose reject rate jumped, by station name."""
    candidates = [station for station in stations if station.decisions.get(REJECT)]
    if not candidates:
        return {}
    histories = _read_histories(results_directory, candidates)
    messages = {}
    for station in candidates:
        counts = _count_rejects(station.decisions)
        baseline = compute_baseline(histories[station.name])
        if is_reject_jump(counts, baseline):
            messages[station.name] = (
                f"The reject rate jumped to {_format_rate(counts)}, from {_format_rate(baseline)} in earlier runs."
            )
    return messages


def is_reject_jump(counts: RejectCounts, baseline: RejectCounts) -> bool:
    """Require a minimum odds ratio, and significance in Fisher's exact test (one-sided), which holds for any count."""
    other_count = counts.scored - counts.rejected
    baseline_other_count = baseline.scored - baseline.rejected
    if not counts.rejected or not baseline_other_count:
        return False
    if counts.rejected * baseline_other_count < _MIN_ODDS_RATIO * baseline.rejected * other_count:
        return False
    from scipy.stats import hypergeom  # slow to import, and most runs return earlier

    total = _sum_counts([counts, baseline])
    p_value = hypergeom.sf(counts.rejected - 1, total.scored, total.rejected, counts.scored)
    return bool(p_value < _SIGNIFICANCE_LEVEL)


def compute_baseline(history: Sequence[RejectCounts]) -> RejectCounts:
    """Pool the runs, except those that are jumps relative to the others: one incident must not hide the next."""
    total = _sum_counts(history)
    return _sum_counts(
        counts
        for counts in history
        if not is_reject_jump(counts, RejectCounts(total.rejected - counts.rejected, total.scored - counts.scored))
    )


def _read_histories(results_directory: str, stations: Sequence[StationOutcome]) -> dict[str, list[RejectCounts]]:
    current_run_ids = {station.run_id for station in stations}
    locations_by_station: dict[str, list[str]] = {station.name: [] for station in stations}
    for run in islice(layout.list_runs(results_directory), _MAX_RUN_RECORDS):
        if run.station is None or run.station not in locations_by_station or run.id in current_run_ids:
            continue
        locations_by_station[run.station].append(layout.get_summary_location(results_directory, run))
        if min(map(len, locations_by_station.values())) >= _MAX_BASELINE_RUNS:
            break
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as pool:
        return {
            name: list(pool.map(_read_counts, locations[:_MAX_BASELINE_RUNS]))
            for name, locations in locations_by_station.items()
        }


def _read_counts(summary_location: str) -> RejectCounts:
    """An interrupted run has no summary, and contributes no counts. Neither does a damaged summary."""
    try:
        return _count_rejects(json.loads(storage.read(summary_location))["decisions"])
    except StorageError as error:
        if error.status != "vanished":
            raise
        return RejectCounts(0, 0)
    except ValueError, KeyError, TypeError, RecursionError:
        return RejectCounts(0, 0)


def _count_rejects(decisions: Mapping[str, int]) -> RejectCounts:
    return RejectCounts(decisions[REJECT], sum(decisions.values()))


def _sum_counts(all_counts: Iterable[RejectCounts]) -> RejectCounts:
    counts_list = list(all_counts)
    return RejectCounts(sum(counts.rejected for counts in counts_list), sum(counts.scored for counts in counts_list))


def _format_rate(counts: RejectCounts) -> str:
    return f"{100 * counts.rejected / counts.scored:.3g}% ({counts.rejected:,} of {counts.scored:,})"
