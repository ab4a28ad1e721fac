"""The stations of a scoring job, and their run records. `score` has one station, without a name."""

from collections.abc import Sequence
from dataclasses import dataclass

from defectray.inference.artifact import ModelPackage
from defectray.inference.rules import Rules
from defectray.result_store.archive.routing import Router
from defectray.result_store.archive.selection import Selection
from defectray.result_store.path_pattern import PathPattern
from defectray.result_store.schema import RunRecord
from defectray.result_store.scopes import build_path_regex
from defectray.result_store.stored_rules import serialize_rules


@dataclass(frozen=True)
class Station:
    name: str | None
    selection: Selection
    model: str  # the model directory
    package: ModelPackage | None  # None if the station is broken: it gets no run, and its rows stay as they are
    rules: Rules | None = None
    required_stations: tuple[str, ...] = ()


def plan_runs(
    stations: Sequence[Station], archive: str, job_id: str, path_pattern: PathPattern | None
) -> tuple[list[RunRecord], Router]:
    """Return a record for each station that is not broken, by ascending id, and the router of their files."""
    selections = [station.selection.resolve_links(archive).to_record() for station in stations]
    include_regexes = [selection["include_regex"] if selection else ".*" for selection in selections]
    runs = []
    run_regexes = []
    broken_station_regexes = []
    for index, station in enumerate(stations):
        path_regex = build_path_regex(archive, include_regexes[index])
        if station.package is None:
            broken_station_regexes.append(path_regex)
            continue
        run_regexes.append(path_regex)
        run = RunRecord(
            id=job_id if station.name is None else f"{job_id}-{index:03}",
            model_id=station.package.artifact.id,
            model=station.model,
            threshold=station.package.calibration.threshold,
            archive=archive,
            path_pattern=path_pattern.to_record() if path_pattern else None,
            review_threshold=station.package.calibration.review_threshold,
            input_check_id=station.package.artifact.input_check_id,
            selection=selections[index],
            station=station.name,
            inspection_id=None if station.name is None else job_id,
            rules=serialize_rules(station.rules) if station.rules else None,
            required_stations=station.required_stations,
            other_stations_regex="|".join(include_regexes[:index] + include_regexes[index + 1 :]) or None,
        )
        runs.append(run)
    # The listing of `score` is already restricted to its only station.
    return runs, Router() if stations[0].name is None else Router(run_regexes, broken_station_regexes)
