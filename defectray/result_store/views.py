"""Select the model and thresholds that apply to each path, and load the current rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pyarrow.dataset import Expression

from defectray import storage
from defectray.core.decisions import PASS, REJECT, REVIEW
from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.inference.artifact import MANIFEST_FILE, load_package
from defectray.inference.rules import Rules
from defectray.result_store import layout, scopes
from defectray.result_store.current_rows import RunSettings, build_current_rows_query
from defectray.result_store.database import Database, query_data_files
from defectray.result_store.path_pattern import PathPattern, define_path_macros
from defectray.result_store.schema import RunRecord
from defectray.result_store.stored_rules import load_rules

CAPTURED_AT_SQL = "coalesce(time_in_path, captured_at)"
PART_SQL = "coalesce(part, path)"  # an image without a part id counts as a separate part


@dataclass(frozen=True)
class ModelSelection:
    """The runs whose models and thresholds are applied to the stored rows."""

    runs: list[RunRecord]  # the newest run of each archive and selection, newest first
    is_single_model: bool  # the user chose a model, so the paths that `runs` do not cover are left out
    rule_overrides: Mapping[str, Rules] = field(default_factory=dict)  # by run id, in place of the stored rules

    @property
    def run(self) -> RunRecord:
        return self.runs[0]

    @property
    def last_runs(self) -> list[RunRecord]:
        """`run`, and the runs of the other stations that started with it."""
        if self.run.inspection_id is None:
            return [self.run]
        return [run for run in self.runs if run.inspection_id == self.run.inspection_id]

    @property
    def threshold(self) -> float:
        return self.run.threshold

    @property
    def review_threshold(self) -> float:
        return _get_review_threshold(self.run)


def build_part_columns_sql(table_name: str, prefix: str = "") -> str:
    """Return the aggregates `decision`, `is_defect`, `label` and `score` of a part, from its images' columns.

    The input and output columns all start with `prefix`. A part passes only if every image has passed, and
    the column `missing_stations` from `build_missing_stations_query` is null.
    """
    decision = f"{table_name}.{prefix}decision"
    score = f"{table_name}.{prefix}score"
    is_rejected = f"bool_or({decision} = '{REJECT}')"
    is_scored = f"count({decision}) = count(*) AND count({table_name}.missing_stations) = 0"
    worst_label = f"arg_max({table_name}.{prefix}label, {score}) FILTER ({decision} = '{REJECT}')"
    return f"""
        max({score}) AS {prefix}score,
        CASE WHEN {is_rejected} THEN true WHEN {is_scored} THEN false END AS {prefix}is_defect,
        CASE WHEN {is_rejected} THEN {worst_label} WHEN {is_scored} THEN '{GOOD}' END AS {prefix}label,
        CASE WHEN {is_rejected} THEN '{REJECT}' WHEN bool_or({decision} = '{REVIEW}') THEN '{REVIEW}'
             WHEN {is_scored} THEN '{PASS}' END AS {prefix}decision
    """


def build_missing_stations_query(table_name: str) -> str:
    """Return `table_name` with the column `missing_stations`: the required stations without an image of its part."""
    return f"""
        SELECT * EXCLUDE (part_key) FROM {table_name} LEFT JOIN (
            SELECT part_key, string_agg(station, ', ' ORDER BY station) AS missing_stations
            FROM (
                SELECT {PART_SQL} AS part_key, unnest(required_stations) AS station FROM {table_name}
                EXCEPT SELECT {PART_SQL}, station FROM {table_name} WHERE len(required_stations) > 0
            ) GROUP BY 1
        ) ON {PART_SQL} = part_key
    """


def build_severity_sql(decision_column: str, score_column: str) -> str:
    """Return a sort key for the images of a part. The decision comes first, because their models may differ."""
    return f"(coalesce(list_position({[PASS, REVIEW, REJECT]}, {decision_column}), 0), coalesce({score_column}, 0))"


def select_model(results_directory: str, model: storage.Location | None, per_part: bool = False) -> ModelSelection:
    """Resolve `model`: a model directory, a model id, or None for the model of the newest run that covered each path.

    A model directory supplies its calibrated thresholds. A model id takes those of the model's newest run.
    With `per_part`, the other stations that see the same parts are included, with their current models.
    """
    storage.require_directory(results_directory)
    runs = list(layout.list_runs(results_directory))
    if not runs:
        raise InputError(f"{results_directory} holds no results. Pass the output directory of `defectray score`.")
    if storage.is_file(layout.get_move_journal_location(results_directory)):
        raise InputError(
            f"The rows in {results_directory} are being moved to the archive's new location. "
            "Wait for `defectray score`, or run it again if it was interrupted."
        )
    if model is None:
        return ModelSelection(scopes.find_current_runs(runs), is_single_model=False)

    if storage.is_file(storage.join(storage.resolve(model), MANIFEST_FILE)):
        package = load_package(model)
        calibration = package.calibration
        model_runs = [
            replace(run, threshold=calibration.threshold, review_threshold=calibration.review_threshold)
            for run in runs
            if run.model_id == package.artifact.id
        ]
        message = f"{results_directory} contains no scores of the model {model}. Run `defectray score` with it first."
    else:
        model_runs = [run for run in runs if run.model_id == os.fspath(model)]
        message = (
            f"{model} is not a model directory, nor the id of a model in {results_directory}. Check the path or id."
        )
    if not model_runs:
        raise InputError(message)
    selected_runs = [_copy_calibration(run, model_runs[0]) for run in scopes.find_current_runs(model_runs)]
    if per_part:
        selected_runs += _find_related_runs(scopes.find_current_runs(runs), selected_runs)
    return ModelSelection(selected_runs, is_single_model=True)


def select_previous_models(results_directory: str, selection: ModelSelection) -> ModelSelection | None:
    """Select the model that each station had before its current one. Return None if no station has had another."""
    if selection.run.station is None:
        earlier_runs = (run for run in layout.list_runs(results_directory) if run.id < selection.run.id)
        model_id = next((run.model_id for run in earlier_runs if run.model_id != selection.run.model_id), None)
        return None if model_id is None else select_model(results_directory, model_id)

    all_runs = list(layout.list_runs(results_directory))
    previous_runs = []
    for run in selection.last_runs:
        earlier_runs = (other for other in all_runs if other.station == run.station and other.id < run.id)
        previous_runs.append(next((other for other in earlier_runs if other.model_id != run.model_id), run))
    return None if previous_runs == selection.last_runs else ModelSelection(previous_runs, is_single_model=True)


def override_rules(selection: ModelSelection, rules: Rules, station: str | None) -> ModelSelection:
    """Apply `rules` in place of the stored rules: to `station`, or else to every run of the selected model."""
    model_runs = [run for run in selection.runs if run.model_id == selection.run.model_id]
    overrides = {run.id: rules for run in model_runs if station in (None, run.station)}
    if not overrides:
        raise InputError(
            f"The model {selection.run.model_id} has not scored a station '{station}'. Check --station and the model."
        )
    return replace(selection, rule_overrides=overrides)


def configure_path_pattern(
    database: Database, override: PathPattern | None, run: RunRecord, per_part: bool
) -> PathPattern | None:
    """Define the path macros from `override`, or else from the pattern stored with `run`. Return the pattern used."""
    pattern = override
    if pattern is None and run.path_pattern:
        pattern = PathPattern.from_record(run.path_pattern)
    define_path_macros(database, pattern)
    if per_part and not (pattern and pattern.has_part):
        raise InputError("--per-part needs a --path-pattern with a group (?P<part>...), here or on `score`.")
    return pattern


def load_current_rows(
    database: Database,
    results_directory: str,
    table_name: str,
    selection: ModelSelection,
    columns: str = "*",
    row_filter: Expression | None = None,
) -> None:
    """Create `table_name` with one row for each image that is not deleted. Requires the path macros."""
    # The last element applies to a path that no run covers.
    runs = [*selection.runs, _remove_station(selection.run)]
    rules: list[Rules] = []
    settings = []
    for run in selection.runs:
        run_rules = selection.rule_overrides.get(run.id)
        if run_rules is None and run.rules:
            run_rules = load_rules(results_directory, run.rules)
        if run_rules is not None and run_rules not in rules:
            rules.append(run_rules)
        settings.append(_build_settings(run, None if run_rules is None else rules.index(run_rules)))
    settings.append(_build_settings(runs[-1], rules_index=None))
    is_known_sql = scopes.build_coverage_sql(selection.runs) if selection.is_single_model else "true"
    query = build_current_rows_query(
        database, settings, rules, scopes.build_run_index_sql(runs, settings), is_known_sql
    )
    statement = f"CREATE OR REPLACE TABLE {table_name} AS SELECT {columns} FROM ({query})"
    query_data_files(results_directory, database, lambda: database.execute(statement), row_filter=row_filter)


def check_pattern_matches(database: Database, table_name: str, pattern: PathPattern | None) -> None:
    """Raise `InputError` if `pattern` matches no path in `table_name`, and warn if it matches only some."""
    if pattern and pattern.has_part:
        _check_extracted_column(
            database,
            table_name,
            column_name="part",
            value_name="part",
            fallback="each counts as a separate part",
            fix="Check the pattern",
        )
    if pattern and pattern.has_time:
        _check_extracted_column(
            database,
            table_name,
            column_name="time_in_path",
            value_name="time",
            fallback="their modification times are used",
            fix="Check the pattern, and pass --time-format unless the year comes first",
        )


def _get_review_threshold(run: RunRecord) -> float:
    return run.threshold if run.review_threshold is None else run.review_threshold


def _build_settings(run: RunRecord, rules_index: int | None) -> RunSettings:
    return RunSettings(
        model_id=run.model_id,
        input_check_id=run.input_check_id,
        threshold=run.threshold,
        review_threshold=_get_review_threshold(run),
        station=run.station,
        required_stations=run.required_stations,
        other_stations_regex=run.other_stations_regex
        and scopes.build_path_regex(run.archive, run.other_stations_regex),
        rules_index=rules_index,
    )


def _remove_station(run: RunRecord) -> RunRecord:
    return replace(run, station=None, required_stations=(), other_stations_regex=None)


def _copy_calibration(run: RunRecord, newest_run: RunRecord) -> RunRecord:
    """Stations keep their own calibration, because they may use differently calibrated copies of one model."""
    if run.station is not None:
        return run
    return replace(
        run,
        threshold=newest_run.threshold,
        review_threshold=newest_run.review_threshold,
        input_check_id=newest_run.input_check_id,
    )


def _find_related_runs(current_runs: list[RunRecord], selected_runs: list[RunRecord]) -> list[RunRecord]:
    """Return the current runs of the other stations that contribute views to the parts of `selected_runs`."""
    selected_stations = {run.station for run in selected_runs}
    required_stations = {name for run in selected_runs for name in run.required_stations}
    return [
        run
        for run in current_runs
        if run.station not in selected_stations and required_stations.intersection(run.required_stations)
    ]


def _check_extracted_column(
    database: Database, table_name: str, *, column_name: str, value_name: str, fallback: str, fix: str
) -> None:
    query = f"SELECT count(*), count({column_name}), min(path) FILTER ({column_name} IS NULL) FROM {table_name}"
    image_count, match_count, example_path = database.execute(query).fetchall()[0]
    if image_count and not match_count:
        raise InputError(f"--path-pattern finds no {value_name} in any path, such as {example_path}. {fix}.")
    if match_count < image_count:
        log.warning(
            f"--path-pattern finds no {value_name} in {image_count - match_count:,} paths, so {fallback}. "
            f"Example: {example_path}"
        )
