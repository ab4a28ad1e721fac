"""A typed layer over Ray Data, with one batch of work per block.

Ray sizes blocks by bytes, but a batch of keys is tiny relative to the work that it represents.
A batch is any Python value. It is pickled between the processes of one job and never stored.
"""

import gc
import logging
import math
import os
import pickle
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import cv2
import pyarrow as pa

from defectray.distributed import ray_compat
from defectray.distributed.resources import can_autoscale, get_capacity, require_resources
from defectray.distributed.session import is_ray_initialized
from defectray.storage import FORWARDED_VARIABLES

if TYPE_CHECKING:
    import ray.data

_BATCH_COLUMN = "batch"
_MIN_BATCHES_PER_CPU = 4
_MAX_TASK_RETRIES = 10
_GC_THRESHOLD = 100_000  # at Python's default, a listing spends 10% of its time in garbage collection
_MAP_OPTIONS = {"batch_size": 1, "batch_format": "pyarrow"}


class ObjectRef[Value](Protocol):
    """A `ray.ObjectRef` to a `Value`."""

    def __await__(self) -> Generator[Any, None, Value]: ...


class Block[Batch](Protocol):
    """An Arrow table with one pickled `Batch` per row."""

    @property
    def num_rows(self) -> int: ...

    def column(self, name: str) -> pa.ChunkedArray: ...


@dataclass(frozen=True)
class Dataset[Batch]:
    """A lazy sequence of batches. Its stages run when it is iterated."""

    ray_dataset: ray.data.Dataset


type BatchRef[Batch] = ObjectRef[Block[Batch]]
type BatchFunction[Input, Output] = Callable[[Input], Iterable[Output]]  # any number of outputs per input

_cached_batch_functions: dict[uuid.UUID, BatchFunction[Any, Any]] = {}  # of a worker process; at most one


def put_object[Value](value: Value) -> ObjectRef[Value]:
    """Copy `value` to the object store once, so that it is not serialized with every task."""
    import ray

    return ray.put(value)


def get_object[Value](object_ref: ObjectRef[Value]) -> Value:
    import ray

    return ray.get(object_ref)


def split_into_batches[Item](items: Sequence[Item], max_batch_size: int) -> list[Sequence[Item]]:
    """Split `items` so that every CPU gets several batches."""
    min_batch_count = _MIN_BATCHES_PER_CPU * require_resources("CPU").total
    batch_size = min(max_batch_size, max(1, math.ceil(len(items) / min_batch_count)))
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def create_dataset[Batch](batches: Iterable[Batch]) -> Dataset[Batch]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # failures are still raised as exceptions
    ray_dataset = ray.data.from_blocks([_serialize_batch(batch) for batch in batches])
    ray_dataset.context.enable_progress_bars = False
    ray_dataset.context.target_max_block_size = 1  # emit each batch immediately
    return Dataset(ray_dataset)


def map_on_tasks[Input, Output](
    dataset: Dataset[Input],
    batch_function: BatchFunction[Input, Output],
    cpus_per_task: int = 1,
    max_concurrency: int | None = None,
) -> Dataset[Output]:
    from ray.data import TaskPoolStrategy

    environment = _get_forwarded_environment()

    def map_block(block: pa.Table) -> Iterator[pa.Table]:
        yield from _map_block(batch_function, block, environment)

    pool = TaskPoolStrategy(max_concurrency)
    return Dataset(dataset.ray_dataset.map_batches(map_block, num_cpus=cpus_per_task, compute=pool, **_MAP_OPTIONS))


def map_on_reused_workers[Input, Output](
    dataset: Dataset[Input], create_batch_function: Callable[[], BatchFunction[Input, Output]]
) -> Dataset[Output]:
    """Like `map_on_actors` on CPUs, but as tasks, whose processes keep their imports from one stage to the next."""
    return map_on_tasks(dataset, partial(_call_cached_function, uuid.uuid4(), create_batch_function))


def _call_cached_function[Input, Output](
    key: uuid.UUID, create_batch_function: Callable[[], BatchFunction[Input, Output]], batch: Input
) -> Iterable[Output]:
    if key not in _cached_batch_functions:
        _cached_batch_functions.clear()
        _cached_batch_functions[key] = create_batch_function()
    return _cached_batch_functions[key](batch)


def map_on_actors[Input, Output](
    dataset: Dataset[Input],
    create_batch_function: Callable[[], BatchFunction[Input, Output]],
    resource: str = "CPU",
    actors_per_device: int = 1,
) -> Dataset[Output]:
    """Map on one actor per CPU, or `actors_per_device` per GPU. Each actor calls `create_batch_function` once."""
    from ray.data import ActorPoolStrategy

    actor_count = get_capacity(resource).total * actors_per_device
    max_actor_count = None if can_autoscale() else actor_count
    pool = ActorPoolStrategy(
        min_size=1, initial_size=actor_count, max_size=max_actor_count, max_tasks_in_flight_per_actor=2
    )
    # GPU actors reserve no CPU, so that the upstream tasks can be scheduled.
    actor_resources = {"num_cpus": 0, "num_gpus": 1 / actors_per_device} if resource == "GPU" else {"num_cpus": 1}
    ray_dataset = dataset.ray_dataset.map_batches(
        _BatchActor,
        fn_constructor_args=[create_batch_function, _get_forwarded_environment()],
        compute=pool,
        **actor_resources,
        **_MAP_OPTIONS,
    )
    return Dataset(ray_dataset)


def iterate_results[Batch](dataset: Dataset[Batch]) -> Iterator[Batch]:
    """Run the stages, and yield the output batches in completion order."""
    return fetch_batches(iterate_object_refs(dataset))


def iterate_object_refs[Batch](dataset: Dataset[Batch]) -> Iterator[BatchRef[Batch]]:
    """Run the stages, and yield references to the output batches, which stay in the object store."""
    return ray_compat.iterate_block_refs(dataset.ray_dataset)


def fetch_batches[Batch](batch_refs: Iterable[BatchRef[Batch]]) -> Iterator[Batch]:
    for batch_ref in batch_refs:
        yield from _deserialize_batches(get_object(batch_ref))


def run_task[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call `function` on a worker, to keep its memory off the driver. It reserves no CPU, so no node is started."""
    return _run_remotely([partial(function, *arguments)], cpus_per_task=0)[0]


def run_tasks[Argument, Result](function: Callable[[Argument], Result], arguments: Iterable[Argument]) -> list[Result]:
    """Call `function` on each argument in parallel, and return the results in the order of `arguments`."""
    return _run_remotely([partial(function, argument) for argument in arguments], cpus_per_task=1)


def is_worker_failure(error: Exception) -> bool:
    """Return whether `error` comes from a lost worker or node, and not from an exception in the task's code."""
    from ray.exceptions import RayError, RayTaskError

    cause = error.cause if isinstance(error, RayTaskError) else error
    return isinstance(cause, RayError)


def _run_remotely[Result](functions: list[Callable[[], Result]], cpus_per_task: int) -> list[Result]:
    """Outside a Ray session, call the functions in this process."""
    if not is_ray_initialized():
        return [function() for function in functions]
    import ray

    environment = _get_forwarded_environment()

    @ray.remote(num_cpus=cpus_per_task, max_retries=_MAX_TASK_RETRIES)
    def call_function(function: Callable[[], Result]) -> Result:
        _set_environment_defaults(environment)
        return function()

    return ray.get([call_function.remote(function) for function in functions])


class _BatchActor[Input, Output]:
    def __init__(
        self, create_batch_function: Callable[[], BatchFunction[Input, Output]], environment: dict[str, str]
    ) -> None:
        self._create_batch_function = create_batch_function
        self._environment = environment
        self._batch_function: BatchFunction[Input, Output] | None = None

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        if self._batch_function is None:
            # Not in __init__, where Ray would retry an exception and hide its type from the driver.
            self._batch_function = self._create_batch_function()
        yield from _map_block(self._batch_function, block, self._environment)


def _get_forwarded_environment() -> dict[str, str]:
    """Return the driver's S3 endpoint and region, for nodes that were started without them."""
    return {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}


def _set_environment_defaults(environment: dict[str, str]) -> None:
    for name, value in environment.items():
        os.environ.setdefault(name, value)


def _map_block[Input, Output](
    batch_function: BatchFunction[Input, Output], block: Block[Input], environment: dict[str, str]
) -> Iterator[Block[Output]]:
    _set_environment_defaults(environment)
    cv2.setNumThreads(1)
    gc.set_threshold(_GC_THRESHOLD)
    for batch in _deserialize_batches(block):
        yield from map(_serialize_batch, batch_function(batch))


def _serialize_batch[Batch](batch: Batch) -> Block[Batch]:
    # Arrays are pickled out of band, so that readers map them from the object store without a copy.
    buffers: list[pickle.PickleBuffer] = []
    payload = pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
    row = [payload, *(buffer.raw() for buffer in buffers)]
    return pa.table({_BATCH_COLUMN: pa.array([row], pa.list_(pa.large_binary()))})


def _deserialize_batches[Batch](block: Block[Batch]) -> Iterator[Batch]:
    if block.num_rows == 0:  # an empty block has no columns
        return
    for row in block.column(_BATCH_COLUMN):
        payload, *buffers = (value.as_buffer() for value in row.values)
        yield pickle.loads(payload, buffers=buffers)
