"""One contract test for each private Ray API, so that an incompatible Ray release fails here first."""

import pickle

import psutil
import pyarrow as pa
import pytest
import ray
import ray.data
import ray.train
from ray._private import ray_constants, services, worker
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError

from defectray.distributed import ray_compat

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_isolation_binds_to_loopback_even_after_ray_is_imported(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(worker, "_global_node", None)  # or Ray returns the running node's address
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *args: "routable")
    assert services.get_node_ip_address() == "routable"
    with ray_compat.isolate_embedded_ray():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER is True


def test_isolation_disables_the_uv_run_hook(monkeypatch):
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook.hook", lambda _: {"working_dir": "."})
    assert worker._maybe_modify_runtime_env({}, False) == {"working_dir": "."}
    with ray_compat.isolate_embedded_ray():
        assert worker._maybe_modify_runtime_env({}, False) == {}


def test_embedded_ray_starts_no_api_server():
    command_lines = [" ".join(child.cmdline()) for child in psutil.Process().children() if child.status() != "zombie"]
    assert any("gcs_server" in command_line for command_line in command_lines)
    assert not any("dashboard/dashboard.py" in command_line for command_line in command_lines)
    assert not worker.get_dashboard_url()


def test_only_the_process_that_started_ray_is_embedded():
    assert ray_compat.is_embedded_cluster()
    assert not ray.get(ray.remote(ray_compat.is_embedded_cluster).remote())


def test_autoscaler_status_is_read_from_the_cluster():
    expected = ray_compat.AutoscalerStatus(infeasible_resources=frozenset(), is_launching_nodes=False)
    assert ray_compat.get_autoscaler_status() == expected


def test_infeasible_placement_groups_name_their_resources():
    placement_group = {"requests": [{"resources_bundle": {"GPU": 1}}]}
    reply = GetClusterStatusReply(autoscaling_state={"infeasible_gang_resource_requests": [placement_group]})
    assert ray_compat.parse_autoscaler_status(reply.SerializeToString()).infeasible_resources == {"GPU"}


@pytest.mark.parametrize("field", ["pending_instance_requests", "pending_instances"])
def test_pending_instances_count_as_launching_nodes(field):
    reply = GetClusterStatusReply(autoscaling_state={field: [{}]})
    assert ray_compat.parse_autoscaler_status(reply.SerializeToString()).is_launching_nodes


def test_cluster_values_are_shared_overwritten_and_deleted():
    ray_compat.put_cluster_value("contract", b"driver")
    ray.get(ray.remote(ray_compat.put_cluster_value).remote("contract", b"worker"))
    assert ray_compat.get_cluster_value("contract") == b"worker"
    ray_compat.delete_cluster_value("contract")
    assert ray_compat.get_cluster_value("contract") is None


def test_block_refs_resolve_to_the_dataset_blocks():
    dataset = ray.data.from_blocks([pa.table({"value": [value]}) for value in range(3)])
    blocks = ray.get(list(ray_compat.iterate_block_refs(dataset)))
    assert sorted(block["value"].to_pylist() for block in blocks) == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("cause", "expected"), [(WorkerGroupStartupFailedError("node lost"), True), (ValueError("other"), False)]
)
def test_worker_startup_failure_is_recognized_on_the_driver(cause, expected):
    error = pickle.loads(pickle.dumps(ray.train.ControllerError(cause)))
    assert ray_compat.is_worker_startup_failure(error) is expected


@pytest.mark.parametrize(("dashboard_url", "expected"), [(None, False), ("127.0.0.1:8265", True)])
def test_trainer_has_a_placement_group_cleaner_only_with_an_api_server(monkeypatch, dashboard_url, expected):
    monkeypatch.setattr(worker, "get_dashboard_url", lambda: dashboard_url)
    trainer = ray_compat.create_torch_trainer(lambda: None, scaling_config=ray.train.ScalingConfig(num_workers=1))
    callback_names = [type(callback).__name__ for callback in trainer._create_default_callbacks()]
    assert "BackendSetupCallback" in callback_names
    assert ("PlacementGroupCleanerCallback" in callback_names) is expected
