"""The `audit` job: scan and split a dataset, and write `audit.json` and a label table of the usable images."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NotRequired

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.progress import Progress
from defectray.data.accounting import AssumptionRecord, UnusedFileRecord, describe_issue_kind
from defectray.data.audit_statistics import AuditStatistics, compute_audit_statistics
from defectray.data.dataset import TABLE_NAME, read_dataset
from defectray.data.loading import build_file_name, convert_to_table_row, fits_table_row
from defectray.data.metadata import get_digests
from defectray.data.parsed_dataset import ParsedDataset, ReadOptions
from defectray.data.readers.table import write_table
from defectray.data.sample import Sample, ValidationIssueRecord
from defectray.data.splits import split_by_part
from defectray.distributed import executor
from defectray.distributed.jobs.dataset_scan import DatasetScan, scan_dataset
from defectray.distributed.session import ray_session, require_shared_location

_FORMAT_VERSION = 1
_REPORT_FILE = "audit.json"
_GENERATED_DIRECTORY = "audit-files"  # for the masks and images that the table refers to
_MAX_SAMPLES_PER_BATCH = 256


class AuditReport(AuditStatistics):
    """The content of `audit.json`."""

    format_version: int
    format: str  # of the dataset
    good_labels: list[str]  # the data's own names of the defect-free class
    assumptions: list[AssumptionRecord]
    used_files: int
    unused_files: list[UnusedFileRecord]
    skipped_files: int  # the unused files that were not decoded
    problems: list[ValidationIssueRecord]  # errors first
    table: str | None  # the label table's location, if one was written
    table_sha256: NotRequired[str]  # lets a later audit detect that the table was edited


def run_audit(
    data: storage.Location, read_options: ReadOptions, output_directory: str | None, seed: int
) -> AuditReport:
    """Audit `data`. Nothing is written if `output_directory` is None."""
    dataset = read_dataset(data, read_options)
    if output_directory:
        _require_safe_overwrite(output_directory, storage.resolve(data), dataset.samples)

    with ray_session():
        scan = scan_dataset(dataset)
        samples = split_by_part(scan.samples, get_digests(scan.metadata), seed)
        issues = sorted(scan.issues, key=lambda issue: not issue.is_error)
        skipped_count = len(dataset.accounting.list_unused_files())
        _exclude_unreadable_files(dataset, scan)
        report: AuditReport = {
            "format_version": _FORMAT_VERSION,
            "format": dataset.format,
            **compute_audit_statistics(samples, scan.metadata, scan.near_duplicates),
            "good_labels": sorted(dataset.accounting.good_labels),
            "assumptions": dataset.accounting.list_assumptions(),
            "used_files": len(dataset.accounting.used_files),
            "unused_files": dataset.accounting.list_unused_files(),
            "skipped_files": skipped_count,
            "problems": [issue.to_record() for issue in issues],
            "table": None,
        }
        if output_directory:
            table_location = storage.join(output_directory, TABLE_NAME)
            write_table(table_location, _convert_to_table_rows(samples, output_directory))
            report["table"] = table_location
            report["table_sha256"] = _compute_file_digest(table_location)
            storage.write(storage.join(output_directory, _REPORT_FILE), json.dumps(report, indent=1).encode())
    return report


def _exclude_unreadable_files(dataset: ParsedDataset, scan: DatasetScan) -> None:
    kind_by_path = {issue.path: issue.kind for issue in scan.issues}
    readable_files = {location for sample in scan.samples for location in sample.files}
    for sample in dataset.samples:
        if sample.image not in scan.metadata:
            for location in set(sample.files) - readable_files:
                dataset.accounting.exclude_file(location, describe_issue_kind(kind_by_path[sample.image]))


def _compute_file_digest(location: str) -> str:
    return hashlib.sha256(storage.read(location)).hexdigest()


def _require_safe_overwrite(output_directory: str, data_location: str, samples: list[Sample]) -> None:
    """Allow an earlier audit's output to be overwritten, unless it is this audit's input or its table was edited."""
    if storage.is_file(output_directory):
        raise InputError(f"--out must be a directory, but {output_directory} is a file.")

    table_location = storage.join(output_directory, TABLE_NAME)
    generated_prefix = storage.join(output_directory, _GENERATED_DIRECTORY, "")
    reads_generated_files = any(
        sample.image.startswith(generated_prefix) or sample.mask.startswith(generated_prefix) for sample in samples
    )
    if data_location in (output_directory, table_location) or reads_generated_files:
        raise InputError(f"{output_directory} holds the input data. Choose another directory for --out.")

    if not storage.is_file(table_location):
        return
    report_location = storage.join(output_directory, _REPORT_FILE)
    table_digest = _compute_file_digest(table_location).encode()
    if not storage.is_file(report_location) or table_digest not in storage.read(report_location):
        raise InputError(
            f"{table_location} has been edited, or was not written by `audit`. Choose another directory for --out."
        )


def _convert_to_table_rows(samples: list[Sample], output_directory: str) -> list[Sample]:
    """Write shapes as mask files and embedded images as image files, because a table can only refer to files."""
    rows = list(samples)
    indexed_samples = [(index, sample) for index, sample in enumerate(samples) if not fits_table_row(sample)]
    if not indexed_samples:
        return rows

    generated_directory = storage.join(output_directory, _GENERATED_DIRECTORY)
    marker_location = storage.join(generated_directory, "README.txt")
    storage.write(marker_location, b"Written by `defectray audit` for its labels.csv.\n")

    def convert_batch(batch: Sequence[tuple[int, Sample]]) -> Iterator[dict[int, Sample]]:
        require_shared_location(marker_location)
        yield {index: _convert_sample(sample, index, generated_directory) for index, sample in batch}

    progress = Progress("Writing masks", "images", len(indexed_samples))
    batches = executor.create_dataset(executor.split_into_batches(indexed_samples, _MAX_SAMPLES_PER_BATCH))
    for converted_rows in executor.iterate_results(executor.map_on_tasks(batches, convert_batch)):
        for index, row in converted_rows.items():
            rows[index] = row
        progress.advance(len(converted_rows))
    return rows


def _convert_sample(sample: Sample, index: int, generated_directory: str) -> Sample:
    """Write the files of one sample, and return its row. Generated paths in the row are relative to the table."""
    file_name = build_file_name(sample.label, index, PurePosixPath(sample.image).stem)
    row = convert_to_table_row(sample, generated_directory, file_name, copy_image=False)
    if row.image != sample.image:
        row = replace(row, image=f"{_GENERATED_DIRECTORY}/{row.image}")
    if row.mask:
        row = replace(row, mask=f"{_GENERATED_DIRECTORY}/{row.mask}")
    return row
