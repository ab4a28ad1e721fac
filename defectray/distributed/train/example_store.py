"""Training examples in Ray's object store."""

import math
from collections.abc import Mapping, Sequence

from defectray.core.progress import Progress
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import Sample
from defectray.data.sampling import limit_total_cost
from defectray.distributed import executor
from defectray.imaging.preprocess import Preprocessing
from defectray.training.examples import Example
from defectray.training.preparation import ExampleLoader, TrainingRow

MAX_EXAMPLE_BYTES = 2 << 30

type ExampleRefs = list[executor.BatchRef[list[Example]]]


def prepare_examples(rows: list[TrainingRow], loader: ExampleLoader) -> ExampleRefs:
    return run_example_stage("Preparing", rows, lambda batch: [[loader(row) for row in batch]], 64)


def load_examples(example_refs: ExampleRefs) -> list[Example]:
    """Return the examples in row order. Their pixels are mapped from the object store, and not copied."""
    examples = (example for batch in executor.fetch_batches(example_refs) for example in batch)
    return sorted(examples, key=lambda example: example.row_index)


def run_example_stage[Item](
    description: str,
    items: Sequence[Item],
    create_examples: executor.BatchFunction[Sequence[Item], list[Example]],
    max_batch_size: int,
) -> ExampleRefs:
    batches = executor.split_into_batches(items, max_batch_size)
    dataset = executor.map_on_tasks(executor.create_dataset(batches), create_examples)
    progress = Progress(description, "images", len(items))
    example_refs = []
    for example_ref in executor.iterate_object_refs(dataset):
        example_refs.append(example_ref)
        progress.advance(min(len(batches[0]), len(items) - progress.completed_count))
    return example_refs


def limit_rows_to_memory(
    rows: list[TrainingRow], metadata: Mapping[str, ImageMetadata], preprocessing: Preprocessing
) -> list[TrainingRow]:
    """Subsample the largest classes until the preprocessed images fit in MAX_EXAMPLE_BYTES."""

    def count_bytes(sample: Sample) -> int:
        shape = preprocessing.get_output_shape(metadata[sample.image].height, metadata[sample.image].width)
        return math.prod(shape) * preprocessing.channels

    kept = set(limit_total_cost([row.sample for row in rows], MAX_EXAMPLE_BYTES, count_bytes))
    return [row for row in rows if row.sample in kept]
