"""Describe a results directory: which model is live for which images."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from defectray import storage
from defectray.core.decisions import PASS, REJECT, REVIEW
from defectray.result_store import layout, scopes, views
from defectray.result_store.database import open_database
from defectray.result_store.schema import RunRecord

type RunState = Literal["succeeded", "failed", "unfinished", "unknown"]

_FIRST_FORMAT_WITH_SUMMARIES = 2


@dataclass(frozen=True)
class RunInfo:
    run_id: str
    started_at: datetime
    state: RunState  # `unfinished` if interrupted or still running; `unknown` in format 1


@dataclass(frozen=True)
class LiveModel:
    """A model and its thresholds, and the current images that they decide."""

    station: str | None
    archive: str
    filters: list[dict[str, list[str]]]  # `prefix`, `glob` and `exclude` of each run that assigned images to it
    model_id: str
    model: str  # its location at the time of `last_run`
    threshold: float
    review_threshold: float
    statuses: dict[str, int]
    decisions: dict[str, int]
    last_run: RunInfo


@dataclass(frozen=True)
class ModelHistory:
    model_id: str
    model: str
    runs: int
    last_started_at: datetime


@dataclass(frozen=True)
class ResultsInfo:
    location: str
    format_version: int  # the highest of any run
    images: int
    last_run: RunInfo
    live: list[LiveModel]
    models: list[ModelHistory]  # every model that has a run, most recent first
    kind: Literal["results"] = "results"


@dataclass(frozen=True)
class _ImageCount:
    run: RunRecord
    status: str
    decision: str | None
    count: int


def read_results_info(results_directory: str) -> ResultsInfo:
    selection = views.select_model(results_directory, None)
    runs = list(layout.list_runs(results_directory))
    image_counts = _count_images(results_directory, selection)
    counts_by_deployment: dict[tuple[object, ...], list[_ImageCount]] = {}
    for image_count in image_counts:
        run = image_count.run
        deployment = (run.station, run.archive, run.model_id, run.threshold, run.review_threshold)
        counts_by_deployment.setdefault(deployment, []).append(image_count)
    live_models = [_build_live_model(results_directory, counts) for counts in counts_by_deployment.values()]

    runs_by_model_id: dict[str, list[RunRecord]] = {}
    for run in runs:
        runs_by_model_id.setdefault(run.model_id, []).append(run)
    return ResultsInfo(
        location=results_directory,
        format_version=max(run.format_version for run in runs),
        images=sum(image_count.count for image_count in image_counts),
        last_run=_read_run_info(results_directory, runs[0]),
        live=sorted(live_models, key=lambda live_model: live_model.station or ""),
        models=[
            ModelHistory(model_id, model_runs[0].model, len(model_runs), model_runs[0].started_at)
            for model_id, model_runs in runs_by_model_id.items()
        ],
    )


def _count_images(results_directory: str, selection: views.ModelSelection) -> list[_ImageCount]:
    """Count the current rows by run, newest first. Run records alone do not show that newer runs cover an older one."""
    runs = [*selection.runs, selection.run]  # the last element applies to a path that no run covers
    run_index_sql = scopes.build_run_index_sql(runs, [run.id for run in runs])
    with open_database() as database:
        views.configure_path_pattern(database, None, selection.run, per_part=False)
        views.load_current_rows(database, results_directory, "images", selection, "path, status, decision")
        query = f"SELECT {run_index_sql} AS run_index, status, decision, count(*) FROM images GROUP BY ALL ORDER BY ALL"
        rows = database.execute(query).fetchall()
    return [_ImageCount(runs[run_index - 1], status, decision, count) for run_index, status, decision, count in rows]


def _build_live_model(results_directory: str, image_counts: list[_ImageCount]) -> LiveModel:
    statuses: Counter[str] = Counter()
    decisions: dict[str, int] = {PASS: 0, REVIEW: 0, REJECT: 0}
    for image_count in image_counts:
        statuses[image_count.status] += image_count.count
        if image_count.decision:
            decisions[image_count.decision] += image_count.count
    runs = list({image_count.run.id: image_count.run for image_count in image_counts}.values())
    last_run = runs[0]
    return LiveModel(
        station=last_run.station,
        archive=last_run.archive,
        filters=[_get_filters(run) for run in runs],
        model_id=last_run.model_id,
        model=last_run.model,
        threshold=last_run.threshold,
        review_threshold=last_run.threshold if last_run.review_threshold is None else last_run.review_threshold,
        statuses=dict(sorted(statuses.items())),
        decisions=decisions,
        last_run=_read_run_info(results_directory, last_run),
    )


def _get_filters(run: RunRecord) -> dict[str, list[str]]:
    if run.selection is None:
        return {"prefix": [], "glob": [], "exclude": []}
    return {"prefix": run.selection["prefixes"], "glob": run.selection["globs"], "exclude": run.selection["excludes"]}


def _read_run_info(results_directory: str, run: RunRecord) -> RunInfo:
    state: RunState
    if run.format_version < _FIRST_FORMAT_WITH_SUMMARIES:
        state = "unknown"
    elif not storage.is_file(layout.get_summary_location(results_directory, run)):
        state = "unfinished"
    else:
        _, has_succeeded = next(layout.read_outcomes(results_directory, [run]))
        state = "succeeded" if has_succeeded else "failed"
    return RunInfo(run.id, run.started_at, state)
