"""Run a fit stage as a map-reduce over the training images on Ray Data."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch

from defectray.core.progress import Progress
from defectray.data.sampling import limit_total_cost
from defectray.distributed import executor
from defectray.imaging.preprocess import Preprocessing
from defectray.training.config import TrainingConfig
from defectray.training.examples import Example
from defectray.training.preparation import ExampleLoader, TrainingRow
from defectray.training.stages import FitStage, OutOfFoldScores

_BATCH_SIZE = 24  # independent of the worker count, so that the result is too
_MAX_BATCHES_IN_FLIGHT = 512  # bounds the summaries that wait for an earlier one
_ACTORS_PER_GPU = 4  # each decodes its own images

type _Input = TrainingRow | Example
type _IndexedBatch = tuple[int, list[_Input]]


def run_fit_stage[Summary](
    stage: FitStage[Any, Summary],
    config: TrainingConfig,
    preprocessing: Preprocessing,
    rows: list[TrainingRow],
    synthetic_examples: list[Example],
    use_gpu: bool,
) -> OutOfFoldScores:
    """Update `stage.model` in place."""
    real_rows = [row for row in rows if not row.sample.synthetic and (row.sample.is_good or not stage.good_images_only)]
    kept = set(limit_total_cost([row.sample for row in real_rows], stage.max_images or len(rows), lambda sample: 1))
    inputs: list[_Input] = [row for row in real_rows if row.sample in kept]
    if stage.max_synthetic_examples:  # a stride, since they are ordered by class
        inputs += synthetic_examples[:: len(synthetic_examples) // stage.max_synthetic_examples + 1]
    summary = reduce(
        stage.merge, _summarize_in_order(stage, config, preprocessing, inputs, use_gpu and stage.supports_gpu)
    )
    with torch.no_grad():
        return stage.finalize(summary)


def _summarize_in_order[Summary](
    stage: FitStage[Any, Summary],
    config: TrainingConfig,
    preprocessing: Preprocessing,
    inputs: list[_Input],
    use_gpu: bool,
) -> Iterator[Summary]:
    stage_class = type(stage)
    weights_ref = executor.put_object(stage.model.serialize_weights())
    loader = ExampleLoader(config.classes, preprocessing)

    def load_example(item: _Input) -> Example:
        return item if isinstance(item, Example) else loader(item)

    def create_batch_function() -> executor.BatchFunction[_IndexedBatch, tuple[int, Summary]]:
        torch.set_num_threads(1)
        model = config.create_model(preprocessing).load_weights(executor.get_object(weights_ref))
        worker_stage = stage_class(model.to("cuda" if use_gpu else "cpu").channels_last().eval().requires_grad_(False))
        return lambda batch: [(batch[0], worker_stage.summarize([load_example(item) for item in batch[1]]))]

    batches = list(enumerate(inputs[start : start + _BATCH_SIZE] for start in range(0, len(inputs), _BATCH_SIZE)))
    progress = Progress(stage.description, "images", len(inputs))
    completed: dict[int, Summary] = {}
    next_index = 0
    for start in range(0, len(batches), _MAX_BATCHES_IN_FLIGHT):
        dataset = executor.create_dataset(batches[start : start + _MAX_BATCHES_IN_FLIGHT])
        if use_gpu:
            summaries = executor.map_on_actors(dataset, create_batch_function, "GPU", _ACTORS_PER_GPU)
        else:
            summaries = executor.map_on_reused_workers(dataset, create_batch_function)
        for index, summary in executor.iterate_results(summaries):
            completed[index] = summary
            progress.advance(len(batches[index][1]))
            while next_index in completed:
                yield completed.pop(next_index)
                next_index += 1
