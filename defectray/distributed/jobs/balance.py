"""The `balance` job: equalize the class counts of the training split, and write the result as a new dataset."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypedDict

from defectray import storage
from defectray.core.progress import Progress
from defectray.data.dataset import TABLE_NAME, UNFINISHED_MARKER
from defectray.data.loading import load_pixels_and_mask
from defectray.data.metadata import ImageMetadata, compute_white_level
from defectray.data.parsed_dataset import ParsedDataset
from defectray.data.readers.table import parse_row, serialize_sample, write_table
from defectray.data.sample import Sample, expand_by_class
from defectray.data.sampling import limit_per_class, shuffle_samples
from defectray.distributed import executor
from defectray.distributed.jobs.dataset_scan import scan_valid_dataset, split_and_log_sizes
from defectray.distributed.jobs.synthesis import describe_source_images
from defectray.distributed.session import ray_session, require_shared_location
from defectray.imaging.decode import encode_png
from defectray.synthesis import balance_record
from defectray.synthesis.contact_sheet import arrange_strips, render_strip
from defectray.synthesis.dataset_writer import COPY_METHOD, DatasetWriter
from defectray.synthesis.generator import DefectGenerator
from defectray.synthesis.outcomes import BlendCounts, Failure, Outcome, count_outcomes, log_blend_counts
from defectray.synthesis.planning import SynthesisRequest, build_requests, pair_requests, plan_balanced_counts
from defectray.synthesis.sources import SourceImage

SHEET_NAME = "contact-sheet.png"

_SHEET_IMAGES_PER_CLASS = 4
_BATCH_SIZE = 64


class _WrittenRow(TypedDict):
    """The schema of a checkpoint's entries."""

    index: int  # in the output table
    row: dict[str, str]
    failure: str | None  # a `Failure` value


@dataclass(frozen=True)
class _BalancePlan:
    output_directory: str
    real_rows: list[Sample]  # the first rows of the output table
    added_counts: dict[str, int]  # by label
    train_samples: list[Sample]  # one per class in each training image
    source_images: list[SourceImage]  # one per training sample, or empty if the method does not synthesize
    seed: int

    @cached_property
    def items(self) -> list[Sample | tuple[SynthesisRequest, ...]]:
        """The units of work. The index of a real row is also its index in the output table."""
        return [*self.real_rows, *pair_requests(self.added_counts)]

    @cached_property
    def row_indices(self) -> dict[SynthesisRequest, int]:
        requests = build_requests(self.added_counts)
        return {request: index for index, request in enumerate(requests, len(self.real_rows))}

    def build_generator(self) -> DefectGenerator | None:
        if not self.source_images:
            return None
        return DefectGenerator(
            self.source_images, lambda index: load_pixels_and_mask(self.train_samples[index]), self.seed
        )


def run_balance(dataset: ParsedDataset, output_directory: str, method: str, per_class: int | None, seed: int) -> None:
    """Write the balanced dataset, or resume an interrupted run with the same data and options."""
    balance_record.check_output_directory(output_directory)
    table_location = storage.join(output_directory, TABLE_NAME)
    with ray_session():
        samples, metadata = scan_valid_dataset(dataset)
        samples = shuffle_samples(split_and_log_sizes(samples, metadata, seed), metadata, seed)
        record = balance_record.build_record(samples, metadata, method, per_class, seed)
        balance_record.check_stored_record(output_directory, record)
        if not storage.is_file(table_location):
            balance_record.write_record(output_directory, record)
            storage.write(storage.join(output_directory, UNFINISHED_MARKER, "started"), b"")
            plan = _build_plan(samples, metadata, output_directory, method, per_class, seed)
            written_rows = _write_rows(plan)
            rows = [parse_row(written_row["row"]) for written_row in written_rows]
            _write_contact_sheet(plan, rows, compute_white_level(metadata.values()))
            record["blends"] = _count_blends(plan, written_rows)
            log_blend_counts(record["blends"])
            balance_record.write_record(output_directory, record)
            write_table(table_location, rows)
    storage.remove_directory(storage.join(output_directory, UNFINISHED_MARKER))


def _build_plan(
    samples: list[Sample],
    metadata: dict[str, ImageMetadata],
    output_directory: str,
    method: str,
    per_class: int | None,
    seed: int,
) -> _BalancePlan:
    train_rows = [sample for sample in samples if sample.split == "train"]
    held_out_rows = [sample for sample in samples if sample.split != "train"]
    if method == "undersample":
        return _BalancePlan(
            output_directory, [*limit_per_class(train_rows, per_class), *held_out_rows], {}, [], [], seed
        )

    uses_synthesis = method == "poisson"
    train_samples = expand_by_class(train_rows)
    source_images = describe_source_images(train_samples, metadata) if uses_synthesis else []
    counts = plan_balanced_counts(train_samples, per_class, add_negatives=uses_synthesis)
    return _BalancePlan(output_directory, [*train_rows, *held_out_rows], counts, train_samples, source_images, seed)


def _write_rows(plan: _BalancePlan) -> list[_WrittenRow]:
    """Write the files of all rows on Ray Data, and return the rows in table order."""

    def build_batch_function() -> Callable[[int], Iterator[list[_WrittenRow]]]:
        writer = DatasetWriter(plan.output_directory, plan.train_samples, plan.build_generator())
        return partial(_write_batch, plan, writer)

    start_indices = range(0, len(plan.items), _BATCH_SIZE)
    progress = Progress("Writing", "images", len(plan.real_rows) + len(plan.row_indices))
    # Each worker builds the function once, so that its generator's image cache persists across batches.
    results = executor.map_on_reused_workers(executor.create_dataset(start_indices), build_batch_function)
    written_rows = []
    for batch in executor.iterate_results(results):
        written_rows += batch
        progress.advance(len(batch))
    return sorted(written_rows, key=lambda written_row: written_row["index"])


def _write_batch(plan: _BalancePlan, writer: DatasetWriter, start_index: int) -> Iterator[list[_WrittenRow]]:
    """Write one batch and then a checkpoint with its rows. A resumed run skips batches that have a checkpoint."""
    require_shared_location(storage.join(plan.output_directory, balance_record.RECORD_NAME))
    checkpoint = storage.join(plan.output_directory, UNFINISHED_MARKER, f"batch-{start_index}.json")
    if storage.is_file(checkpoint):
        yield balance_record.read_json_file(checkpoint)
        return
    items = enumerate(plan.items[start_index : start_index + _BATCH_SIZE], start_index)
    written_rows = [row for index, item in items for row in _write_item(plan, writer, index, item)]
    storage.write(checkpoint, json.dumps(written_rows).encode())
    yield written_rows


def _write_item(
    plan: _BalancePlan, writer: DatasetWriter, index: int, item: Sample | tuple[SynthesisRequest, ...]
) -> Iterator[_WrittenRow]:
    if isinstance(item, Sample):
        yield {"index": index, "row": serialize_sample(writer.copy_sample(item, index)), "failure": None}
        return
    for request, (row, failure) in zip(item, writer.write_group(item, plan.row_indices), strict=True):
        yield {"index": plan.row_indices[request], "row": serialize_sample(row), "failure": failure}


def _count_blends(plan: _BalancePlan, written_rows: list[_WrittenRow]) -> dict[str, BlendCounts]:
    if not plan.source_images:
        return {}
    outcomes = []
    for request, index in plan.row_indices.items():
        failure = written_rows[index]["failure"]
        outcomes.append(Outcome(request.label, Failure(failure) if failure else None))
    return count_outcomes(outcomes)


def _write_contact_sheet(plan: _BalancePlan, rows: list[Sample], white_level: int) -> None:
    """Regenerate the first images of each class, so that the sheet is an unbiased sample."""
    generator = plan.build_generator()
    if generator is None:
        return
    synthetic_counts = Counter(row.label for row in rows if row.synthetic and row.extra["method"] != COPY_METHOD)
    counts = {label: min(count, _SHEET_IMAGES_PER_CLASS) for label, count in synthetic_counts.items()}
    strips = [render_strip(image, white_level) for image in generator.generate_images(counts)]
    if strips:
        storage.write(storage.join(plan.output_directory, SHEET_NAME), encode_png(arrange_strips(strips)))
