import pytest

from defectray.distributed import ray_compat


@pytest.fixture
def cluster_store(monkeypatch):
    """A dictionary in place of the cluster's key-value store."""
    store = {}
    monkeypatch.setattr(ray_compat, "get_cluster_value", store.get)
    monkeypatch.setattr(ray_compat, "put_cluster_value", store.__setitem__)
    monkeypatch.setattr(ray_compat, "delete_cluster_value", store.__delitem__)
    return store
