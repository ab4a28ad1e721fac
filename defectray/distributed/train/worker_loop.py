"""The function that each Ray Train worker runs for a gradient stage."""

import math
import os
import tempfile
from dataclasses import dataclass

import ray.train
import ray.train.torch
import torch

from defectray.core.progress import Progress, log
from defectray.distributed import executor
from defectray.distributed.session import require_shared_location
from defectray.distributed.train.example_store import ExampleRefs, load_examples
from defectray.imaging.preprocess import Preprocessing
from defectray.training.config import TrainingConfig
from defectray.training.methods.cross_fitting import select_member_examples
from defectray.training.stages import GradientMethod
from defectray.training.trainer import Trainer

_MAX_CHECKPOINT_INTERVAL = 250
_MAX_DATALOADER_WORKERS = 8


@dataclass(frozen=True)
class GradientJob:
    config: TrainingConfig
    preprocessing: Preprocessing
    method_class: type[GradientMethod]
    member_batch_size: int  # summed over the workers that train one member
    initial_weights: executor.ObjectRef[bytes]
    real_examples: ExampleRefs
    synthetic_examples: ExampleRefs
    marker_location: str  # a file that the driver wrote beside the checkpoints


def compute_group_size(worker_count: int, member_count: int) -> int:
    """Return the number of workers per process group: the minimum, since members are trained independently."""
    return worker_count // math.gcd(worker_count, member_count)


def run_worker_loop(job: GradientJob) -> None:
    require_shared_location(job.marker_location)
    context = ray.train.get_context()
    device = ray.train.torch.get_device()
    total_steps = job.config.steps
    group_size = compute_group_size(context.get_world_size(), job.config.network_count)
    is_group_leader = context.get_world_rank() % group_size == 0
    batch_size = max(job.member_batch_size // group_size, 1)
    trainers = _create_trainers(job, device, group_size)
    first_step = _resume_from_checkpoint(trainers)

    dataloader_workers = 0
    if device.type == "cuda":  # one process cannot sample batches as fast as a GPU consumes them
        cpu_count = min((os.cpu_count() or 1) // context.get_local_world_size(), _MAX_DATALOADER_WORKERS)
        dataloader_workers = math.ceil(cpu_count / len(trainers))

    progress = Progress("Training", "steps", total_steps, first_step)
    checkpoint_interval = min(_MAX_CHECKPOINT_INTERVAL, math.ceil(total_steps / 4))
    for start in range(first_step, total_steps, checkpoint_interval):
        steps = range(start, min(start + checkpoint_interval, total_steps))
        step_iterators = [trainer.run_steps(steps, batch_size, dataloader_workers) for trainer in trainers.values()]
        for _ in zip(*step_iterators, strict=True):
            progress.advance()
        with tempfile.TemporaryDirectory() as directory:  # Ray Train merges the leaders' directories
            checkpoint = None
            if is_group_leader:
                for member_index, trainer in trainers.items():
                    trainer.save_checkpoint(directory, member_index)
                checkpoint = ray.train.Checkpoint.from_directory(directory)
            ray.train.report({"step": steps.stop}, checkpoint)


def _create_trainers(job: GradientJob, device: torch.device, group_size: int) -> dict[int, Trainer]:
    """Return a trainer for each ensemble member that this worker trains, by member index."""
    context = ray.train.get_context()
    config = job.config
    process_group = torch.distributed.new_subgroups(group_size)[0] if group_size > 1 else None
    model = config.create_model(job.preprocessing).load_weights(executor.get_object(job.initial_weights))
    members = model.get_members()
    examples = load_examples(job.real_examples) + load_examples(job.synthetic_examples)
    trainers = {}
    for index in range(context.get_world_rank() // group_size, len(members), context.get_world_size() // group_size):
        member_examples = select_member_examples(model, examples, index)
        seed = config.seed * len(members) + index
        method = job.method_class(members[index], member_examples, seed, balance_classes=config.balance != "none")
        trainers[index] = Trainer(method, config.steps, device, process_group)
    return trainers


def _resume_from_checkpoint(trainers: dict[int, Trainer]) -> int:
    """Load the run's last checkpoint, if it has one, and return the next step."""
    checkpoint = ray.train.get_checkpoint()
    if checkpoint is None:
        return 0
    with checkpoint.as_directory() as directory:
        for member_index, trainer in trainers.items():
            trainer.load_checkpoint(directory, member_index)
    next_step = min(trainer.completed_steps for trainer in trainers.values())
    log.info(f"Resuming from step {next_step:,}")
    return next_step
