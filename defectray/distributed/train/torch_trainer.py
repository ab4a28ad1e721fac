"""Run a function on Ray Train workers to its last checkpoint, with restarts after a node loss."""

import logging
import signal
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path

import ray
import ray.train
import torch
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.progress import log
from defectray.distributed import ray_compat
from defectray.distributed.resources import WorkerConfig, is_single_machine, replan_workers

_MAX_RESTARTS = 5
# By default glibc returns each step's activations to the kernel, and the next step page-faults them in again.
_MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 30)}


def run_torch_trainer[Result](
    worker_function: Callable[[], None],
    workers: WorkerConfig,
    checkpoint_directory: str,
    run_name: str,
    read_checkpoint: Callable[[str], Result],
) -> tuple[Result, WorkerConfig]:
    """Run `worker_function` on each worker, and return the parsed last checkpoint and the workers that finished.

    `read_checkpoint` receives a local directory. A run with the same `checkpoint_directory` and `run_name` resumes.
    """
    restart_count = 0
    while True:
        try:
            checkpoint = _run_attempt(worker_function, workers, checkpoint_directory, run_name)
            break
        except ray.train.TrainingFailedError as error:
            if input_error := _find_input_error(error):
                raise input_error from None
            if not isinstance(error, ray.train.ControllerError):
                raise
            if restart_count == _MAX_RESTARTS or not ray_compat.is_worker_startup_failure(error):
                raise
        restart_count += 1
        # Ray Train's own retry keeps the worker count, and would wait indefinitely for a lost node.
        remaining_workers = replan_workers(workers)
        if remaining_workers != workers:
            log.warning(
                f"A node was lost. Continuing with {remaining_workers.count} of {workers.count} workers; "
                "the weights will differ."
            )
        workers = remaining_workers

    with checkpoint.as_directory() as local_directory:
        return read_checkpoint(local_directory), workers


def _find_input_error(error: BaseException) -> InputError | None:
    """Return the InputError, such as a storage outage, that Ray Train wrapped in `error`."""
    if isinstance(error, ray.train.WorkerGroupError):
        causes = list(error.worker_failures.values())
    elif isinstance(error, ray.train.ControllerError):
        causes = [error.controller_failure]
    elif isinstance(error, ray.exceptions.RayTaskError):
        causes = [error.cause]
    else:
        return error if isinstance(error, InputError) else None
    return next(filter(None, map(_find_input_error, causes)), None)


def _run_attempt(
    worker_function: Callable[[], None], workers: WorkerConfig, checkpoint_directory: str, run_name: str
) -> ray.train.Checkpoint:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    scaling_config = ray.train.ScalingConfig(
        num_workers=workers.count, use_gpu=workers.use_gpu, resources_per_worker={"CPU": workers.cpus}
    )
    with (
        _relay_worker_logs() as log_queue,
        # Windows cannot delete a file that a terminating worker still has open.
        tempfile.TemporaryDirectory(prefix="defectray-", ignore_cleanup_errors=True) as rendezvous_directory,
    ):
        torch_config = None
        if is_single_machine():
            torch_config = _NoRendezvousConfig()
            worker_function = partial(_run_in_file_process_group, worker_function, workers, rendezvous_directory)
        trainer = ray_compat.create_torch_trainer(
            partial(_run_worker, worker_function, max(workers.cpus, 1), log_queue),
            torch_config=torch_config,
            scaling_config=scaling_config,
            run_config=_build_run_config(checkpoint_directory, run_name),
        )
        with _propagate_keyboard_interrupt():
            checkpoint = trainer.fit().checkpoint
    assert checkpoint is not None, "worker_function reported no checkpoint"
    return checkpoint


def _build_run_config(checkpoint_directory: str, run_name: str) -> ray.train.RunConfig:
    filesystem, path = storage.get_arrow_filesystem(checkpoint_directory)
    return ray.train.RunConfig(
        name=run_name,
        storage_path=path,
        storage_filesystem=filesystem,
        failure_config=ray.train.FailureConfig(max_failures=_MAX_RESTARTS, controller_failure_limit=0),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        logging_config=ray.train.LoggingConfig(log_level="ERROR"),
        worker_runtime_env={"env_vars": _MALLOC_ENVIRONMENT},
    )


def _run_worker(worker_function: Callable[[], None], thread_count: int, log_queue: Queue) -> None:
    torch.set_num_threads(thread_count)
    rank = ray.train.get_context().get_world_rank()
    log.handlers = [QueueHandler(log_queue)]
    log.propagate = False
    log.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    worker_function()


@contextmanager
def _relay_worker_logs() -> Iterator[Queue]:
    """Yield a queue whose records go to the driver's log handlers, without the other output of Ray's processes."""
    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    log_queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": driver_node})
    listener = QueueListener(log_queue, *log.handlers)
    listener.start()
    try:
        yield log_queue
    finally:
        listener.stop()
        log_queue.shutdown()


@contextmanager
def _propagate_keyboard_interrupt() -> Iterator[None]:
    """Ray Train installs a SIGINT handler that exits with status 0, and does not remove it."""
    original_handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if error.code:
            raise
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not original_handler:
            signal.signal(signal.SIGINT, original_handler)


def _run_in_file_process_group(
    worker_function: Callable[[], None], workers: WorkerConfig, rendezvous_directory: str
) -> None:
    """Initialize the process group through a file, because torch's TCP store listens on every interface."""
    if workers.count == 1:
        worker_function()
        return
    file_name = broadcast_from_rank_zero(uuid.uuid4().hex)  # a restarted worker group needs a new file
    torch.distributed.init_process_group(
        backend="nccl" if workers.use_gpu else "gloo",
        store=torch.distributed.FileStore(str(Path(rendezvous_directory, file_name)), workers.count),
        world_size=workers.count,
        rank=ray.train.get_context().get_world_rank(),
    )
    worker_function()
    torch.distributed.destroy_process_group()


class _NoRendezvousBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs the GPUs of the other workers on the node


class _NoRendezvousConfig(TorchConfig):
    """Selects each worker's device, but creates no process group."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvousBackend
