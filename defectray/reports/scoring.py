"""The scoring report, which `report` writes from a results directory."""

import json
from dataclasses import dataclass
from typing import TypedDict

from defectray import storage
from defectray.core.errors import InputError, check_minimum
from defectray.reports.rendering import resolve_page_location, write_page
from defectray.reports.review_gallery import build_review_gallery, load_artifacts
from defectray.result_store import layout, views
from defectray.result_store.path_pattern import parse_path_pattern
from defectray.result_store.report_data import query_report_data
from defectray.result_store.schema import RunRecord

_MAX_IMAGES_PER_GROUP = 500


@dataclass(frozen=True)
class ReportSummary:
    out: str  # the location of index.html
    model_id: str
    images: int  # in the results
    pictures: int  # in the gallery


class _RunSummary(TypedDict):
    """The keys of a stored run summary that the template reads. Its counts may be at another threshold."""

    seconds: float | None
    drift: dict[str, dict[str, float | bool]]
    warnings: list[str]
    errors: list[str]


def write_scoring_report(
    store: storage.Location,
    out: storage.Location,
    *,
    model: storage.Location | None = None,
    against: storage.Location | None = None,
    images: int = 20,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
) -> ReportSummary:
    """Write `index.html` in the directory `out`. `model` and `against` are each a model id or a model directory."""
    check_minimum("--images", images, 1)
    if images > _MAX_IMAGES_PER_GROUP:
        raise InputError(
            f"--images cannot be {images}. The maximum is {_MAX_IMAGES_PER_GROUP}; `results` lists every image."
        )
    results_directory = storage.resolve(store)
    page_location = resolve_page_location(out)
    selection = views.select_model(results_directory, model)
    run = selection.run
    old_selection = (
        views.select_model(results_directory, against)
        if against
        else views.select_previous_models(results_directory, selection)
    )
    # Without --path-pattern, --time-zone sets only the zone of the capture days.
    pattern_override = parse_path_pattern(path_pattern, time_format, time_zone if path_pattern else None)
    report_data = query_report_data(results_directory, selection, old_selection, pattern_override, images, time_zone)

    artifacts = load_artifacts(selection, (row["model_id"] for row in report_data.gallery), model)
    rejected_classes = [row["label"] for row in report_data.labels]
    review = build_review_gallery(
        results_directory, run, artifacts, report_data.gallery, report_data.references, rejected_classes
    )
    write_page(
        page_location,
        "scoring.html",
        run=run,
        last_runs=[
            (last_run, _load_run_summary(results_directory, last_run)) for last_run in selection.last_runs[::-1]
        ],
        old_model_ids=sorted({old_run.model_id for old_run in old_selection.runs}) if old_selection else [],
        report_data=report_data,
        review=review,
    )
    return ReportSummary(page_location, run.model_id, images=report_data.totals["images"], pictures=len(review.cards))


def _load_run_summary(results_directory: str, run: RunRecord) -> _RunSummary:
    """Read the stored summary. If the run has not finished or the file is invalid, return one with only that error."""
    location = layout.get_summary_location(results_directory, run)
    error_message = "This run has no summary: it was interrupted, or is still running."
    if storage.is_file(location):
        content = storage.read(location)
        try:
            return json.loads(content)
        except ValueError, RecursionError:
            error_message = f"{location} is not valid JSON, so this run's warnings and drift are unknown."
    return {"seconds": None, "drift": {}, "warnings": [], "errors": [error_message]}
