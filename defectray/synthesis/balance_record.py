"""The schema of `balance.json`, which identifies the run that wrote a directory and counts its blends."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Final, NotRequired, TypedDict

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.hashing import compute_fingerprint
from defectray.data.metadata import ImageMetadata, get_content_key
from defectray.data.sample import Sample
from defectray.synthesis.outcomes import BlendCounts

FORMAT_VERSION = 2
RECORD_NAME = "balance.json"

_RUN_KEYS: Final = ("method", "per_class", "seed", "data")


class BalanceRecord(TypedDict):
    format_version: int
    method: str
    per_class: int | None
    seed: int
    data: str  # fingerprint of the input samples, independent of their locations
    blends: NotRequired[dict[str, BlendCounts]]  # by label; absent in version 1 and before all images are written


def build_record(
    samples: Sequence[Sample], metadata: Mapping[str, ImageMetadata], method: str, per_class: int | None, seed: int
) -> BalanceRecord:
    content_keys = [get_content_key(sample, metadata[sample.image]) for sample in samples]
    return {
        "format_version": FORMAT_VERSION,
        "method": method,
        "per_class": per_class,
        "seed": seed,
        "data": compute_fingerprint(content_keys),
    }


def write_record(output_directory: str, record: BalanceRecord) -> None:
    storage.write(storage.join(output_directory, RECORD_NAME), json.dumps(record, indent=1).encode())


def read_json_file(location: str) -> Any:
    """Parse the record or a checkpoint. Raise `InputError` if it is not valid JSON."""
    data = storage.read(location)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON ({error}). Set --out to a new or empty directory.") from None


def read_blend_counts(output_directory: str) -> dict[str, BlendCounts]:
    record: BalanceRecord = read_json_file(storage.join(output_directory, RECORD_NAME))
    return record.get("blends", {})


def check_output_directory(output_directory: str) -> None:
    """Raise `InputError` if `output_directory` has files but no record."""
    has_record = storage.is_file(storage.join(output_directory, RECORD_NAME))
    if not has_record and next(storage.list_files(output_directory), None):
        raise _build_not_empty_error(output_directory)


def check_stored_record(output_directory: str, expected: BalanceRecord) -> None:
    """Raise `InputError` if `output_directory` has the record of a run with other data or options."""
    location = storage.join(output_directory, RECORD_NAME)
    if not storage.is_file(location):
        return
    stored = read_json_file(location)
    is_supported = isinstance(stored, dict) and stored.get("format_version") in range(1, FORMAT_VERSION + 1)
    if not is_supported or any(stored.get(key) != expected[key] for key in _RUN_KEYS):
        raise _build_not_empty_error(output_directory)


def _build_not_empty_error(output_directory: str) -> InputError:
    return InputError(f"{output_directory} already holds other files. Set --out to a new or empty directory.")
