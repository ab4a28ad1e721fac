"""Query and acquire the cluster's CPUs and GPUs, and size the training workers to fit them."""

import time
from dataclasses import dataclass, replace

from defectray.core.errors import InputError
from defectray.core.progress import log
from defectray.distributed import ray_compat

DEVICES = ("auto", "cpu", "gpu")
GPU_DECODE = "gpu-decode"  # a device for scoring only

_SCALE_UP_TIMEOUT_SECONDS = 900
_AUTOSCALER_IDLE_TIMEOUT_SECONDS = 20  # the autoscaler runs every 5 seconds
_BUSY_GPU_TIMEOUT_SECONDS = 120  # for `--device auto`; it includes a worker's import of torch
_POLL_INTERVAL_SECONDS = 0.5
# The default model is small, and trains no faster above these limits.
_MAX_DEFAULT_WORKERS = 2
_MAX_CPUS_PER_WORKER = 4


@dataclass(frozen=True)
class Capacity:
    """The amount of one resource on the live nodes."""

    total: int
    max_per_node: int


@dataclass(frozen=True)
class WorkerConfig:
    count: int
    cpus: int  # per worker
    use_gpu: bool


def get_capacity(resource: str) -> Capacity:
    node_amounts = _get_node_amounts(resource)
    return Capacity(sum(node_amounts), max(node_amounts))


def _get_node_amounts(resource: str) -> list[int]:
    import ray

    return [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]


def can_autoscale() -> bool:
    return not ray_compat.is_embedded_cluster()


def is_single_machine() -> bool:
    import ray

    return all(node["NodeManagerAddress"] in ("127.0.0.1", "::1") for node in ray.nodes())


def acquire_resources(resource: str, count: int = 1) -> bool:
    """Return whether the cluster has `count` of `resource`, after a bounded wait if the autoscaler can add them."""
    import ray

    if get_capacity(resource).total >= count:
        return True
    if not can_autoscale():
        return False
    # The autoscaler does not publish its limits, so create the demand and poll its status.
    placement_group = ray.util.placement_group([{resource: 1}] * count)
    try:
        return _wait_for_scale_up(resource, count)
    finally:
        ray.util.remove_placement_group(placement_group)


def _wait_for_scale_up(resource: str, count: int) -> bool:
    deadline = time.monotonic() + _SCALE_UP_TIMEOUT_SECONDS
    idle_deadline = time.monotonic() + _AUTOSCALER_IDLE_TIMEOUT_SECONDS
    has_logged = False
    while get_capacity(resource).total < count:
        status = ray_compat.get_autoscaler_status()
        if resource in status.infeasible_resources or time.monotonic() > min(deadline, idle_deadline):
            return False
        if status.is_launching_nodes:
            idle_deadline = time.monotonic() + _AUTOSCALER_IDLE_TIMEOUT_SECONDS
            if not has_logged:
                timeout_minutes = _SCALE_UP_TIMEOUT_SECONDS // 60
                log.info(f"Waiting up to {timeout_minutes} minutes for the autoscaler to add a {resource}")
                has_logged = True
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True


def require_resources(resource: str, count: int = 1) -> Capacity:
    """Acquire `count` of `resource`, or raise InputError."""
    if acquire_resources(resource, count):
        return get_capacity(resource)
    if resource == "GPU":
        fix = "Add nodes, or use --device cpu."
    elif count > 1:
        fix = "Add nodes, or lower --workers."
    else:
        fix = "Add nodes."
    available = get_capacity(resource).total
    raise InputError(f"This needs {count} {resource}, but the cluster has {available} and cannot scale up. {fix}")


def is_gpu_usable(device: str, count: int = 1) -> bool:
    """Check that a GPU is free, and that torch can use it. With a CPU-only build or an old driver, it cannot.

    Returns False only for `device="auto"`, and raises InputError for any other device.
    """
    require_resources("GPU", count)
    timeout_seconds = _BUSY_GPU_TIMEOUT_SECONDS if device == "auto" else _SCALE_UP_TIMEOUT_SECONDS
    try:
        if _is_cuda_available_on_worker(timeout_seconds):
            return True
        message = "Ray found a GPU, but torch cannot use it. Check the NVIDIA driver and the torch build"
    except TimeoutError:
        message = f"Other jobs held every GPU for {timeout_seconds} seconds. Try again later"
    if device != "auto":
        raise InputError(f"{message}, or use --device cpu.")
    log.warning(f"{message}. Using CPUs.")
    return False


def _is_cuda_available_on_worker(timeout_seconds: float) -> bool:
    """Raise TimeoutError if no GPU becomes free."""
    import ray

    @ray.remote(num_cpus=0, num_gpus=1)
    def is_cuda_available() -> bool:
        import torch

        return torch.cuda.is_available()

    result_ref = is_cuda_available.remote()
    try:
        return ray.get(result_ref, timeout=timeout_seconds)
    except TimeoutError:
        ray.cancel(result_ref)  # only here: cancelling a task while it completes can abort the driver
        raise


def plan_training_workers(count: int | None, device: str, members: int = 1) -> WorkerConfig:
    """Size the workers for an ensemble of `members`. Ray Train waits indefinitely for workers that do not fit."""
    use_gpu = _should_use_gpu(device, count or 1)
    resource = "GPU" if use_gpu else "CPU"
    if not count:
        # One worker per ensemble member is faster than more threads per worker.
        units_per_worker = 1 if use_gpu or members % _MAX_DEFAULT_WORKERS == 0 else _MAX_CPUS_PER_WORKER
        workers_per_node = require_resources(resource).max_per_node // units_per_worker
        count = min(max(workers_per_node, 1), _MAX_DEFAULT_WORKERS)
    require_resources(resource, count)
    if use_gpu:
        return WorkerConfig(count, cpus=0, use_gpu=True)  # a GPU node may register no CPU with Ray
    return WorkerConfig(count, cpus=_compute_cpus_per_worker(count), use_gpu=False)


def _should_use_gpu(device: str, gpu_count: int) -> bool:
    if device == "auto":
        return acquire_resources("GPU", gpu_count) and is_gpu_usable(device, gpu_count)
    return device == "gpu" and is_gpu_usable(device, gpu_count)


def _compute_cpus_per_worker(worker_count: int) -> int:
    """Return the largest CPU count at which `worker_count` workers fit on the nodes."""
    node_cpu_counts = _get_node_amounts("CPU")
    for cpus_per_worker in range(_MAX_CPUS_PER_WORKER, 1, -1):
        if sum(cpu_count // cpus_per_worker for cpu_count in node_cpu_counts) >= worker_count:
            return cpus_per_worker
    return 1


def replan_workers(workers: WorkerConfig) -> WorkerConfig:
    """Return `workers` if the cluster has or can acquire their resources, else the largest config that fits."""
    resource = "GPU" if workers.use_gpu else "CPU"
    acquire_resources(resource, workers.count * max(workers.cpus, 1))
    worker_count = min(workers.count, require_resources(resource).total)
    replanned = plan_training_workers(worker_count, device=resource.lower())
    return replace(replanned, cpus=min(replanned.cpus, workers.cpus))
