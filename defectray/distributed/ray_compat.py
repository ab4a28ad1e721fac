"""Every use of a private or unstable Ray API. Each has a contract test in tests/integration/test_ray_compat.py.

Ray is imported inside the functions, because `ray.train` imports torch and scoring workers must not.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import ray
    import ray.data
    import ray.train
    import ray.train.torch

_KV_NAMESPACE = "defectray"


@dataclass(frozen=True)
class AutoscalerStatus:
    infeasible_resources: frozenset[str]  # named in a placement group that the autoscaler cannot satisfy
    is_launching_nodes: bool


@contextmanager
def isolate_embedded_ray() -> Iterator[None]:
    """Make `ray.init("local")` bind to loopback, upload no working directory and contact no other host."""
    from ray._private import ray_constants
    from ray._private.node import Node

    with ExitStack() as stack:
        # Ray reads these two from the environment at import time, which may be before this call.
        stack.enter_context(_override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # The API server probes cloud metadata addresses, even with `include_dashboard=False`.
        stack.enter_context(_override_attribute(Node, "start_api_server", lambda *args, **kwargs: None))
        # An embedded cluster neither autoscales nor forwards logs, and each of these processes takes a second to start.
        for method_name in ("start_monitor", "start_log_monitor"):
            stack.enter_context(_override_attribute(Node, method_name, lambda *args, **kwargs: None))
        yield


@contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)  # raises AttributeError if Ray has renamed it
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


def is_embedded_cluster() -> bool:
    """Return whether `ray.init` started the cluster in this process, instead of connecting to one."""
    from ray._private import worker

    return worker._global_node.is_head()


def get_autoscaler_status() -> AutoscalerStatus:
    from ray._private import worker

    return parse_autoscaler_status(worker.global_worker.gcs_client.get_cluster_status())


def parse_autoscaler_status(serialized_reply: bytes) -> AutoscalerStatus:
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    state = GetClusterStatusReply.FromString(serialized_reply).autoscaling_state
    infeasible_resources = frozenset(
        resource
        for placement_group in state.infeasible_gang_resource_requests
        for request in placement_group.requests
        for resource in request.resources_bundle
    )
    is_launching_nodes = bool(state.pending_instance_requests or state.pending_instances)
    return AutoscalerStatus(infeasible_resources, is_launching_nodes)


def get_cluster_value(key: str) -> bytes | None:
    """Read from the head node's key-value store, which outlives every worker."""
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=_KV_NAMESPACE)


def put_cluster_value(key: str, value: bytes) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=_KV_NAMESPACE)


def delete_cluster_value(key: str) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, namespace=_KV_NAMESPACE)


def iterate_block_refs(dataset: ray.data.Dataset) -> Iterator[ray.ObjectRef]:
    """Yield each output block's reference as it completes. The public `to_arrow_refs` waits for the last one."""
    for bundle in dataset.iter_internal_ref_bundles():
        yield from bundle.block_refs


def is_worker_startup_failure(error: ray.train.ControllerError) -> bool:
    """Return whether Ray Train failed to start its worker group, for example after a node loss."""
    from ray.train.v2._internal.execution.failure_handling.default import RETRYABLE_CONTROLLER_ERRORS

    return isinstance(error.controller_failure, RETRYABLE_CONTROLLER_ERRORS)


def create_torch_trainer(worker_function: Callable[[], None], **options: Any) -> ray.train.torch.TorchTrainer:
    """Create a TorchTrainer that also runs on a cluster without an API server.

    Ray's placement group cleaner polls that server, and without one blocks the end of each run until a timeout.
    """
    from ray._private.worker import get_dashboard_url
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    class TrainerWithoutCleaner(TorchTrainer):
        def _create_default_callbacks(self) -> list[object]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]

    trainer_class = TorchTrainer if get_dashboard_url() else TrainerWithoutCleaner
    return trainer_class(worker_function, **options)
