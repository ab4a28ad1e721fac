"""`info`: describe a model, or a results directory and its live models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.calibrate import ModelSummary, print_model_summary
from defectray.commands.formatting import format_counts
from defectray.commands.json_output import record_result
from defectray.core.errors import InputError
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.inference.model_info import ModelInfo
    from defectray.result_store.inventory import LiveModel, ResultsInfo, RunInfo
    from defectray.storage import Location

_MAX_PRINTED_FILTERS = 3
_TIME_FORMAT = "%Y-%m-%d %H:%M UTC"


def info(location: Location) -> ModelInfo | ResultsInfo:
    """Describe the model or the results in the directory `location`. The field `kind` tells which it is."""
    from defectray import storage
    from defectray.inference.artifact import MANIFEST_FILE
    from defectray.inference.model_info import read_model_info

    configure_logging()
    directory = storage.resolve(location)
    if storage.is_file(storage.join(directory, MANIFEST_FILE)):
        return read_model_info(directory)

    from defectray.result_store import layout
    from defectray.result_store.inventory import read_results_info

    storage.require_directory(directory)
    if layout.get_last_run(directory) is None:
        raise InputError(
            f"{directory} holds neither a model nor results. Pass the output directory of `train`, `score` or `run`."
        )
    return read_results_info(directory)


def run_command(
    location: Annotated[
        str, typer.Argument(metavar="MODEL|RESULTS", description="A model directory or a results directory.")
    ],
) -> None:
    """Describe a model, or list the live models of a results directory."""
    description = info(location)
    record_result(description)
    if description.kind == "model":
        _print_model_info(description)
    else:
        _print_results_info(description)


def _print_model_info(model: ModelInfo) -> None:
    print_model_summary(ModelSummary(model.location, model.model_id, model.calibration, model.test_metrics))
    print(f"Classes: {', '.join(model.classes)}")
    print(f"Architecture: {model.architecture} ({_format_settings(model.settings)})")
    color_mode = "gray" if model.channels == 1 else "color"
    print(f"Input: {color_mode}, downscaled to at most {model.max_pixels:,} pixels")
    if model.region_of_interest:
        print(f"Region of interest: {model.region_of_interest}")
    print(f"Product check: {'yes' if model.has_product_check else 'no; `defectray calibrate` adds one'}")
    for name, counts in model.splits.items():
        print(f"Split {name}: {counts['images']:,} images of {counts['parts']:,} parts")
    options = {name: value for name, value in model.training_options.items() if name not in ("model", "settings")}
    print(f"Training options: {_format_settings(options)}")
    version = model.versions.get("defectray", "unknown")
    print(f"Created: {model.created_at or 'unknown'}, by version {version}, in model format {model.format_version}")


def _print_results_info(results: ResultsInfo) -> None:
    print(f"Results {results.location}: {results.images:,} images, in results format {results.format_version}")
    print(f"Last run: {_format_run(results.last_run)}")
    for live_model in results.live:
        _print_live_model(live_model)
    live_model_ids = {live_model.model_id for live_model in results.live}
    for history in results.models:
        if history.model_id not in live_model_ids:
            last_start_time = history.last_started_at.strftime(_TIME_FORMAT)
            print(f"Not live: model {history.model_id} ({history.model}), last run {last_start_time}")


def _print_live_model(live_model: LiveModel) -> None:
    scope = live_model.archive if live_model.station is None else f"station {live_model.station}"
    print(f"Live for {scope}: model {live_model.model_id} ({live_model.model})")
    descriptions = [
        ", ".join(f"{name} {pattern}" for name, patterns in filters.items() for pattern in patterns) or "all images"
        for filters in live_model.filters
    ]
    if len(descriptions) > _MAX_PRINTED_FILTERS:
        descriptions[_MAX_PRINTED_FILTERS:] = [f"{len(descriptions) - _MAX_PRINTED_FILTERS:,} more"]
    print(f"  Filters: {'; '.join(descriptions)}")
    print(f"  Threshold {live_model.threshold:.3f}, review threshold {live_model.review_threshold:.3f}")
    print(f"  Decisions: {format_counts(live_model.decisions)}")
    print(f"  Statuses: {format_counts(live_model.statuses)}")
    print(f"  Last run: {_format_run(live_model.last_run)}")


def _format_run(run: RunInfo) -> str:
    return f"{run.started_at:{_TIME_FORMAT}}, outcome: {run.state}"


def _format_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
