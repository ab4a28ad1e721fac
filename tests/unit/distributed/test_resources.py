import pytest

from defectray.core.errors import InputError
from defectray.distributed import resources
from defectray.distributed.resources import WorkerConfig, plan_training_workers, replan_workers


@pytest.fixture
def nodes(monkeypatch):
    """The resources of each node in a fake cluster that cannot autoscale."""
    nodes = []
    monkeypatch.setattr(resources, "_get_node_amounts", lambda resource: [node.get(resource, 0) for node in nodes])
    monkeypatch.setattr(resources, "can_autoscale", lambda: False)
    monkeypatch.setattr(resources, "_is_cuda_available_on_worker", lambda timeout_seconds: True)
    return nodes


@pytest.mark.parametrize(
    ("node_resources", "count", "members", "expected"),
    [
        ([{"CPU": 2}], None, 1, WorkerConfig(1, 2, False)),
        ([{"CPU": 2}], None, 2, WorkerConfig(2, 1, False)),
        ([{"CPU": 64}], None, 1, WorkerConfig(2, 4, False)),
        ([{"CPU": 3}, {"CPU": 3}], 3, 1, WorkerConfig(3, 1, False)),
        ([{"CPU": 4}, {"GPU": 4}], None, 1, WorkerConfig(2, 0, True)),
    ],
)
def test_planned_workers_fit_the_nodes(nodes, node_resources, count, members, expected):
    nodes += node_resources
    assert plan_training_workers(count, "auto", members) == expected


@pytest.mark.parametrize(("device", "message"), [("cpu", "3 CPU.*lower --workers"), ("gpu", "3 GPU.*--device cpu")])
def test_workers_that_do_not_fit_are_rejected(nodes, device, message):
    nodes.append({"CPU": 2})
    with pytest.raises(InputError, match=message):
        plan_training_workers(3, device)


def test_replanning_reduces_the_worker_count_and_never_adds_cpus(nodes):
    nodes.append({"CPU": 8})
    assert replan_workers(WorkerConfig(2, 1, False)) == WorkerConfig(2, 1, False)
    assert replan_workers(WorkerConfig(10, 2, False)) == WorkerConfig(8, 1, False)


def test_busy_gpu_falls_back_to_cpus_only_with_auto(monkeypatch):
    def raise_timeout(timeout_seconds):
        raise TimeoutError

    monkeypatch.setattr(resources, "require_resources", lambda resource, count: None)
    monkeypatch.setattr(resources, "_is_cuda_available_on_worker", raise_timeout)
    assert not resources.is_gpu_usable("auto")
    with pytest.raises(InputError, match="held every GPU for 900 seconds"):
        resources.is_gpu_usable("gpu")
