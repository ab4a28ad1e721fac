"""An embedded Ray's training run, killed and resumed. test_jobs.py compares its weights with those of another run."""

import ipaddress

from defectray import storage
from defectray.inference.artifact import load_package


def test_training_resumes_from_s3(resumed_run):
    assert "Resuming from step" in resumed_run.output
    assert load_package(resumed_run.model_directory).test_metrics
    assert not [entry for entry in storage.list_files(resumed_run.model_directory) if "_checkpoints" in entry.path]


def test_embedded_ray_uses_only_loopback(resumed_run):
    assert resumed_run.network_guard_log == ""
    assert resumed_run.socket_addresses
    assert not [address for address in resumed_run.socket_addresses if not ipaddress.ip_address(address).is_loopback]
