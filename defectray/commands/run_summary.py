"""The summary of `run`: those of its stations, and the findings that belong to no single station."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from defectray.commands.score_summary import DryRun, ScoreSummary, print_dry_run, print_score_summary

if TYPE_CHECKING:
    from defectray.distributed.scoring.pending import ListingCounts


@dataclass(frozen=True)
class _Findings:
    broken_stations: dict[str, str]  # the error of each station that could not start
    unmatched: int  # images that match no station
    unmatched_examples: list[str]
    ambiguous: int  # images that match several stations
    ambiguous_examples: list[str]
    warnings: list[str]  # including those of the stations
    errors: list[str]  # including those of the stations; the command exits 1 if there are any


@dataclass(frozen=True)
class RunSummary(_Findings):
    stations: dict[str, ScoreSummary]
    out: str
    run_id: str  # the common prefix of the stations' run ids
    report: str | None
    seconds: float


@dataclass(frozen=True)
class RunDryRun(_Findings):
    """What `run` would do."""

    stations: dict[str, DryRun]


def format_routing_warnings(listing: ListingCounts) -> list[str]:
    if not listing.unmatched.count:
        return []
    return [
        f"{listing.unmatched.count:,} images match no station and are not scored, such as "
        f"{listing.unmatched.examples[0]}. Add a station for them, or add them to `exclude`."
    ]


def format_routing_errors(listing: ListingCounts) -> list[str]:
    if not listing.ambiguous.count:
        return []
    return [
        f"{listing.ambiguous.count:,} images match several stations and have no decision, such as "
        f"{listing.ambiguous.examples[0]}. Narrow the stations' globs."
    ]


def format_station_messages(messages_by_station: Mapping[str, list[str]]) -> list[str]:
    return [f"Station {name}: {message}" for name, messages in messages_by_station.items() for message in messages]


def print_run_summary(summary: RunSummary | RunDryRun) -> None:
    for name, station in summary.stations.items():
        print(f"Station {name}, model {station.model_id}:")
        if isinstance(station, DryRun):
            print_dry_run(station)
        else:
            print_score_summary(station)
    if isinstance(summary, RunSummary) and summary.report:
        print(f"Report: {summary.report}")
