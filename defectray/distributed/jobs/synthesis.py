"""Run source selection and the synthesis of training examples on Ray Data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import Sample
from defectray.distributed import executor
from defectray.distributed.executor import BatchRef
from defectray.distributed.jobs.dataset_scan import map_samples
from defectray.distributed.train.example_store import load_examples, run_example_stage
from defectray.synthesis.generator import DefectGenerator, SyntheticImage
from defectray.synthesis.outcomes import Outcome, count_outcomes, log_blend_counts
from defectray.synthesis.planning import SynthesisRequest, build_requests, pair_requests, plan_training_counts
from defectray.synthesis.sources import SourceImage, describe_samples
from defectray.training.examples import GOOD_CLASS, WINDOW_SIZE, Example, crop_window, make_example
from defectray.training.preparation import ExampleLoader

_MAX_BATCH_SIZE = 1200  # each batch segments the workpiece of its backgrounds again
# Larger source images are cropped to a window, so that blending time is independent of image size.
_MAX_UNCROPPED_PIXELS = 1024**2
_SOURCE_WINDOW_SIZE = 640


_RequestGroup = dict[SynthesisRequest, int]  # a group from `pair_requests`, with each request's row index


class _SynthesizedBatch(list[Example]):
    """A list of examples, as the training stages read it, that also has the outcome of each request."""

    outcomes: list[Outcome]


def describe_source_images(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> list[SourceImage]:
    """Run `describe_samples` with its thresholding distributed over the cluster."""
    return describe_samples(samples, metadata, partial(map_samples, "Locating defects that have no mask"))


def synthesize_examples(
    real_example_refs: list[BatchRef[list[Example]]],
    source_images: list[SourceImage],
    defect_counts: dict[str, int],
    loader: ExampleLoader,
    seed: int,
) -> list[BatchRef[list[Example]]]:
    """Synthesize up to `defect_counts[label]` examples of each class, plus negatives, and log the outcomes.

    `source_images` describes the first examples in `real_example_refs`, in order.
    """
    for label in sorted({image.label for image in source_images} - {GOOD, *defect_counts}):
        log.warning(f"Blends of {label}: none, because no defect of this class is localized. Add masks or boxes.")
    counts = plan_training_counts(defect_counts, add_negatives=GOOD in loader.classes)
    row_indices = {request: index for index, request in enumerate(build_requests(counts))}
    groups = [{request: row_indices[request] for request in group} for group in pair_requests(counts)]
    if not groups:
        return []

    def synthesize_batch(batch: Sequence[_RequestGroup]) -> Iterator[list[Example]]:
        synthesizer = _ExampleSynthesizer(load_examples(real_example_refs), loader, seed)
        yield synthesizer.generate_examples(source_images, batch)

    example_refs = run_example_stage("Synthesizing", groups, synthesize_batch, _MAX_BATCH_SIZE)
    log_blend_counts(count_outcomes(executor.run_task(_fetch_outcomes, example_refs)))
    return example_refs


def _fetch_outcomes(example_refs: list[BatchRef[list[Example]]]) -> list[Outcome]:
    batches = executor.fetch_batches(example_refs)
    return [outcome for batch in batches for outcome in cast("_SynthesizedBatch", batch).outcomes]


class _ExampleSynthesizer:
    """Adapts `DefectGenerator` to read and return preprocessed examples."""

    def __init__(self, real_examples: list[Example], loader: ExampleLoader, seed: int) -> None:
        self._real_examples = real_examples
        self._loader = loader
        self._seed = seed

    def generate_examples(self, source_images: list[SourceImage], groups: Sequence[_RequestGroup]) -> _SynthesizedBatch:
        resized_images = [
            replace(image, area=self._get_source_area(example))
            for image, example in zip(source_images, self._real_examples, strict=False)
        ]
        generator = DefectGenerator(resized_images, self._load_source, self._seed)
        batch = _SynthesizedBatch()
        batch.outcomes = []
        for group in groups:
            for (request, row_index), result in zip(group.items(), generator.generate_group(list(group)), strict=True):
                if isinstance(result, SyntheticImage):
                    batch.append(self._build_example(result, row_index))
                batch.outcomes.append(Outcome(request.label, None if isinstance(result, SyntheticImage) else result))
        return batch

    def _needs_window(self, example: Example) -> bool:
        is_trained_on_crops = example.is_localized and not self._loader.preprocessing.shape
        return is_trained_on_crops and example.pixels[..., 0].size > _MAX_UNCROPPED_PIXELS

    def _get_source_area(self, example: Example) -> int:
        return _SOURCE_WINDOW_SIZE**2 if self._needs_window(example) else example.pixels[..., 0].size

    def _load_source(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        example = self._real_examples[index]
        if self._needs_window(example):
            example = crop_window(example, _SOURCE_WINDOW_SIZE, np.random.default_rng([self._seed, index]))
        mask = None if example.class_index == GOOD_CLASS else example.mask
        return example.pixels, None if mask is None else mask.view(bool)

    def _build_example(self, image: SyntheticImage, row_index: int) -> Example:
        class_index = self._loader.get_class_index(image.label)
        preprocessing = self._loader.preprocessing
        if preprocessing.shape:
            example = make_example(preprocessing(image.pixels), class_index, None, synthetic=True)
        else:
            # Only the window around the defect is kept, since the rest duplicates a real training image.
            example = make_example(image.pixels, class_index, image.mask, synthetic=True)
            example = crop_window(example, WINDOW_SIZE, np.random.default_rng([self._seed, row_index]))
        source = self._real_examples[image.source_index]
        background = self._real_examples[image.background_index]
        return replace(
            example,
            brightness=background.brightness if self._needs_window(background) else example.brightness,
            row_index=row_index,
            part=background.part,
            source_part=source.part,
        )
