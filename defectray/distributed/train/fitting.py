"""Fit a model: prepare and synthesize examples on Ray Data, then run each stage of its recipe."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.hashing import compute_fingerprint
from defectray.core.progress import log
from defectray.data.metadata import ImageMetadata, choose_image_size, get_digests
from defectray.data.sample import Sample
from defectray.distributed import executor
from defectray.distributed.jobs.inherited_splits import find_initial_folds
from defectray.distributed.jobs.synthesis import describe_source_images, synthesize_examples
from defectray.distributed.resources import WorkerConfig
from defectray.distributed.train.example_store import (
    MAX_EXAMPLE_BYTES,
    ExampleRefs,
    limit_rows_to_memory,
    load_examples,
    prepare_examples,
)
from defectray.distributed.train.fit_stages import run_fit_stage
from defectray.distributed.train.torch_trainer import run_torch_trainer
from defectray.distributed.train.worker_loop import GradientJob, compute_group_size, run_worker_loop
from defectray.exporters.network import export_network
from defectray.imaging.preprocess import Preprocessing
from defectray.imaging.statistics import compute_statistics
from defectray.inference.artifact import ModelArtifact, ModelPackage
from defectray.inference.input_range import compute_input_range
from defectray.models.base import DefectModel
from defectray.models.encoders import load_pretrained_encoders
from defectray.synthesis.sources import get_source_labels
from defectray.training.config import TrainingConfig, choose_preprocessing
from defectray.training.cross_validation import CrossValidatedModel, get_inference_model
from defectray.training.methods.cross_fitting import select_calibration_scores
from defectray.training.preparation import ExampleLoader, TrainingRow, index_rows
from defectray.training.recipes import TRAINING_SPECS
from defectray.training.stages import GradientMethod, OutOfFoldScores
from defectray.training.trainer import CHECKPOINT_VERSION, Checkpoint, read_checkpoint
from defectray.training.warm_start import keep_initial_folds, load_initial_weights

_MIN_CPU_BATCH_SIZE = 8  # per worker
_GPU_BATCH_SIZE_FACTOR = 4
_SYNTHETIC_IMAGES_PER_STEP = 1.25
_MAX_SYNTHETIC_IMAGES = 8000
_MAX_INPUT_RANGE_IMAGES = 1000  # for a recipe without a gradient stage, which needs the examples for nothing else
_LOSS_CURVE_POINTS = 100


@dataclass(frozen=True)
class TrainingRun:
    """Where and on what a model is fitted."""

    fingerprint: str  # of the data and the configuration; a run with the same one resumes
    marker_location: str  # an existing file in the checkpoint directory
    workers: WorkerConfig


@dataclass(frozen=True)
class FitResult:
    artifact: ModelArtifact
    out_of_fold_scores: dict[Sample, float]  # of good training images
    loss_curve: list[tuple[int, float]]  # the last step and the mean loss of each interval
    workers: WorkerConfig  # those that finished
    fold_weights: bytes  # empty without fold networks
    held_out_samples: list[list[Sample]]  # for each fold network


def fit_artifact(
    samples: list[Sample],
    metadata: dict[str, ImageMetadata],
    config: TrainingConfig,
    pretrained_weights: Mapping[str, bytes],
    run: TrainingRun,
    initial: ModelPackage | None = None,
) -> FitResult:
    """Start from the weights of `initial` if it is given, else from `pretrained_weights`."""
    sample_metadata = [metadata[sample.image] for sample in samples]
    preprocessing = initial.artifact.preprocessing if initial else choose_preprocessing(config, sample_metadata)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        model = config.create_model(preprocessing)
    if initial:
        load_initial_weights(model, config.classes, initial)
    else:
        load_pretrained_encoders(model, pretrained_weights)

    rows = index_rows(samples, get_digests(metadata))
    if initial and config.fold_count:
        rows = keep_initial_folds(rows, find_initial_folds(samples, metadata, initial), config.fold_count)
    _check_good_part_count(rows, config)
    stored_rows = limit_rows_to_memory(
        rows if config.steps else rows[:_MAX_INPUT_RANGE_IMAGES], metadata, preprocessing
    )
    if config.steps and len(stored_rows) < len(rows):
        log.warning(f"Training on {len(stored_rows):,} of {len(rows):,} images, to fit {MAX_EXAMPLE_BYTES >> 30} GiB.")
    real_refs = prepare_examples(stored_rows, ExampleLoader(config.classes, preprocessing))
    # With a copy on the driver, the examples survive a lost node. Recomputing them needs the CPUs that training holds.
    real_examples = load_examples(real_refs)
    input_range = compute_input_range([compute_statistics(example.pixels) for example in real_examples])

    synthetic_refs = _synthesize(stored_rows, real_refs, metadata, config, preprocessing)
    synthetic_examples = load_examples(synthetic_refs)

    scores: OutOfFoldScores = {}
    loss_curve = []
    for stage_class in config.stages:
        if issubclass(stage_class, GradientMethod):
            job = GradientJob(
                config=config,
                preprocessing=preprocessing,
                method_class=stage_class,
                member_batch_size=_choose_member_batch_size(config, run.workers),
                initial_weights=executor.put_object(model.serialize_weights()),
                real_examples=real_refs,
                synthetic_examples=synthetic_refs,
                marker_location=run.marker_location,
            )
            losses, workers = _run_gradient_stage(model, job, run)
            loss_curve = _summarize_losses(losses)
            run = replace(run, workers=workers)
        elif stage_class.applies_to(model):
            stage = stage_class(model.eval())
            scores |= run_fit_stage(stage, config, preprocessing, rows, synthetic_examples, run.workers.use_gpu)

    fold_weights = model.serialize_fold_weights() if isinstance(model, CrossValidatedModel) else b""
    held_out_samples = [
        [row.sample for row in rows if not row.sample.synthetic and row.part % config.fold_count == fold]
        for fold in range(config.fold_count)
    ]
    model = get_inference_model(model)
    artifact = ModelArtifact(
        architecture=config.architecture,
        settings=config.settings.to_record(),
        classes=config.classes,
        preprocessing=preprocessing,
        weights=model.serialize_weights(),
        onnx_model=export_network(model.eval()),
        input_range=input_range,
        reduced_decoding=True,  # as in `ExampleLoader`
    )
    calibration_scores = select_calibration_scores(scores, rows)
    return FitResult(artifact, calibration_scores, loss_curve, run.workers, fold_weights, held_out_samples)


def _check_good_part_count(rows: list[TrainingRow], config: TrainingConfig) -> None:
    good_part_count = len({row.part for row in rows if row.sample.is_good and not row.sample.synthetic})
    name, count = ("folds", config.fold_count) if config.fold_count else ("members", config.settings.member_count)
    if 0 < good_part_count < count:
        raise InputError(
            f"The setting {name} is {count}, but each needs a good training part of its own and there are "
            f"{good_part_count}. Add parts, or lower it."
        )


def _choose_member_batch_size(config: TrainingConfig, workers: WorkerConfig) -> int:
    group_size = compute_group_size(workers.count, config.network_count)
    if workers.use_gpu and config.recipe_name != "paper":
        return group_size * config.batch_size * _GPU_BATCH_SIZE_FACTOR
    return group_size * max(config.batch_size // group_size, min(config.batch_size, _MIN_CPU_BATCH_SIZE))


def _run_gradient_stage(model: DefectModel, job: GradientJob, run: TrainingRun) -> tuple[np.ndarray, WorkerConfig]:
    """Update `model` in place. Return the mean loss of each step, and the workers that finished."""
    members = model.get_members()
    device_name = "GPU" if run.workers.use_gpu else "CPU"
    log.info(f"Starting {device_name} workers: {run.workers.count}, for {len(members)} networks")

    def read_checkpoints(directory: str) -> list[Checkpoint]:
        return [read_checkpoint(directory, index) for index in range(len(members))]

    stage_index = job.config.stages.index(job.method_class)
    run_name = compute_fingerprint(
        run.fingerprint, stage_index, job.member_batch_size, run.workers.use_gpu, CHECKPOINT_VERSION
    )
    checkpoint_directory = storage.get_parent(run.marker_location)
    checkpoints, workers = run_torch_trainer(
        partial(run_worker_loop, job), run.workers, checkpoint_directory, run_name, read_checkpoints
    )
    for member, checkpoint in zip(members, checkpoints, strict=True):
        member.load_state_dict(checkpoint["weights"])
    return np.mean([checkpoint["losses"].numpy() for checkpoint in checkpoints], axis=0), workers


def _summarize_losses(losses: np.ndarray) -> list[tuple[int, float]]:
    intervals = np.array_split(np.arange(len(losses)), min(len(losses), _LOSS_CURVE_POINTS))
    return [(int(steps[-1]) + 1, round(float(losses[steps].mean()), 5)) for steps in intervals]


def _synthesize(
    rows: list[TrainingRow],
    real_refs: ExampleRefs,
    metadata: dict[str, ImageMetadata],
    config: TrainingConfig,
    preprocessing: Preprocessing,
) -> ExampleRefs:
    """For crops, the count follows the steps. For whole images, each class is filled to the size of the largest."""
    if config.balance != "poisson" or not TRAINING_SPECS[config.architecture].is_supervised:
        return []
    blend_preprocessing = preprocessing
    if preprocessing.shape:  # defects are blended before the image is stretched
        image_size = choose_image_size([metadata[row.sample.image] for row in rows])
        max_pixels = max(image_size**2, preprocessing.max_pixels)
        blend_preprocessing = replace(preprocessing, max_pixels=max_pixels, shape=None)
        rows = limit_rows_to_memory(rows, metadata, blend_preprocessing)
    sources = describe_source_images([row.sample for row in rows if not row.sample.synthetic], metadata)
    labels = get_source_labels(sources)
    if preprocessing.shape:
        class_sizes = Counter(row.sample.label for row in rows)
        target_size = max(class_sizes.values())
        counts = {
            label: min(target_size - class_sizes[label], _MAX_SYNTHETIC_IMAGES // len(labels)) for label in labels
        }
        if any(counts.values()):
            real_refs = prepare_examples(rows, ExampleLoader(config.classes, blend_preprocessing))
    else:
        total = min(config.steps * config.network_count * _SYNTHETIC_IMAGES_PER_STEP, _MAX_SYNTHETIC_IMAGES)
        counts = {label: math.ceil(total / len(labels)) for label in labels}
    loader = ExampleLoader(config.classes, replace(preprocessing, region_of_interest=None))  # the sources are cropped
    return synthesize_examples(real_refs, sources, counts, loader, config.seed)
