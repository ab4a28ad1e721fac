"""Read INSPECTION.yaml, and load its stations' models and rules. Every error names its key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from defectray import storage
from defectray.commands.inspection_schema import (
    InspectionFile,
    RulesSection,
    read_content,
    read_document,
    validate_document,
)
from defectray.core.errors import InputError, StorageOutageError
from defectray.distributed.scoring.stations import Station
from defectray.inference.artifact import load_package
from defectray.inference.rules import ClassRule, IgnoreMask, Rules
from defectray.reports.rendering import resolve_page_location
from defectray.result_store.archive.selection import Selection
from defectray.result_store.path_pattern import PathPattern, parse_path_pattern, validate_path_pattern

_WEBHOOK_VARIABLE = re.compile(rb"""^[^#\n]*\bwebhook_url_env['"]?\s*:\s*['"]?(\w+)""", re.MULTILINE)


@dataclass(frozen=True)
class Inspection:
    """A validated file. Its locations are absolute."""

    location: str
    document: InspectionFile
    selection: Selection  # the whole archive, less `exclude`
    results_directory: str
    report_directory: str | None
    metrics_file: str | None
    path_pattern: PathPattern | None


def read_inspection(file: storage.Location) -> Inspection:
    """Validate everything that the file itself determines."""
    location = storage.resolve(file)
    document = validate_document(InspectionFile, read_document(location), location)
    directory = storage.get_parent(location)

    def resolve_output(key: str, value: str) -> str:
        with _name_key(location, key):
            return storage.resolve_output(storage.resolve(value, directory))

    with _name_key(location, "archive"):
        archive = storage.resolve(document.archive, directory)
    with _name_key(location, "exclude"):
        selection = Selection(archive, excludes=document.exclude)
    with _name_key(location, "path_pattern"):
        path_pattern = parse_path_pattern(document.path_pattern, document.time_format, document.time_zone)
        validate_path_pattern(path_pattern)
    _validate_stations(location, document, archive)
    return Inspection(
        location,
        document,
        selection,
        results_directory=resolve_output("results", document.results),
        report_directory=resolve_output("report", document.report) if document.report else None,
        metrics_file=resolve_output("metrics", document.metrics) if document.metrics else None,
        path_pattern=path_pattern,
    )


def find_webhook_variable(file: storage.Location) -> str | None:
    """Return the value of `notify.webhook_url_env` from the text of `file`, which may not be valid YAML."""
    try:
        match = _WEBHOOK_VARIABLE.search(read_content(storage.resolve(file)))
    except InputError:
        return None
    return match[1].decode() if match else None


def check_report_directory(inspection: Inspection) -> None:
    if inspection.report_directory:
        with _name_key(inspection.location, "report"):
            resolve_page_location(inspection.report_directory)


def load_stations(inspection: Inspection) -> tuple[list[Station], dict[str, str]]:
    """Return every station, and the error of each broken one by name. Raise the first error if all are broken."""
    location = inspection.location
    sections = inspection.document.stations
    load_model = cache(load_package)
    stations = []
    errors: dict[str, InputError] = {}
    for index, section in enumerate(sections):
        selection = Selection(inspection.selection.archive, globs=section.glob, excludes=inspection.document.exclude)
        model = storage.resolve(section.model, storage.get_parent(location))
        required_stations = tuple(
            other.name for other in sections if other.product == section.product and other.required
        )
        try:
            with _name_key(location, f"stations[{index}].model"):
                package = load_model(model)
            rules = _load_rules(location, f"stations[{index}].rules.", section.rules) if section.rules else None
            if rules:
                with _name_key(location, f"stations[{index}].rules.classes"):
                    rules.check_classes(package.artifact.defect_classes)
        except InputError as error:
            errors[section.name] = error
            stations.append(Station(section.name, selection, model, package=None))
        else:
            stations.append(Station(section.name, selection, model, package, rules, required_stations))
    if len(errors) == len(sections):
        raise errors[sections[0].name]
    return stations, {name: str(error) for name, error in errors.items()}


def read_rules(file: storage.Location | None, station: str | None) -> Rules | None:
    """Read the values of `--rules` and `--station`. `file` is an inspection file, or holds only a `rules` mapping."""
    if file is None:
        if station is not None:
            raise InputError("--station selects rules. Pass --rules too.")
        return None
    location = storage.resolve(file)
    document = read_document(location)
    if not (isinstance(document, dict) and "stations" in document):
        return _load_rules(location, "", validate_document(RulesSection, document, location))

    sections = validate_document(InspectionFile, document, location).stations
    names = [section.name for section in sections]
    if station is None and len(names) == 1:
        station = names[0]
    if station is None or station not in names:
        raise InputError(f"Pass one of the stations of {location} as --station: {', '.join(names)}.")
    index = names.index(station)
    return _load_rules(location, f"stations[{index}].rules.", sections[index].rules or RulesSection())


def _validate_stations(location: str, document: InspectionFile, archive: str) -> None:
    for index, section in enumerate(document.stations):
        earlier_sections = document.stations[:index]
        with _name_key(location, f"stations[{index}].name"):
            if any(other.name == section.name for other in earlier_sections):
                raise InputError(f"Two stations are named '{section.name}'. Rename one.")
        with _name_key(location, f"stations[{index}].glob"):
            if not section.glob:
                raise InputError("The list is empty. Use '**' to match every file.")
            Selection(archive, globs=section.glob)
            if any(set(other.glob) & set(section.glob) for other in earlier_sections):
                raise InputError("An earlier station has the same glob. Each image must match exactly one station.")
        with _name_key(location, f"stations[{index}].model"):
            storage.resolve(section.model, storage.get_parent(location))


def _load_rules(location: str, key_prefix: str, section: RulesSection) -> Rules:
    ignore_mask = None
    if section.ignore_mask:
        with _name_key(location, f"{key_prefix}ignore_mask"):
            ignore_mask = IgnoreMask(storage.read(storage.resolve(section.ignore_mask, storage.get_parent(location))))
            ignore_mask.validate()
    classes = {
        name: ClassRule(rule.min_area, rule.threshold, rule.review_threshold, rule.decision)
        for name, rule in section.classes.items()
    }
    return Rules(ignore_mask, section.min_area, classes)


@contextmanager
def _name_key(location: str, key: str) -> Iterator[None]:
    """Prefix the message of an `InputError` with the file and the key."""
    try:
        yield
    except StorageOutageError as error:
        raise StorageOutageError(error.status, f"{location}: {key}: {error}") from None
    except InputError as error:
        raise InputError(f"{location}: {key}: {error}") from None
