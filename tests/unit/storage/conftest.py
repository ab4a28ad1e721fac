import os
import socket
import time

import pytest

from fake_s3 import run_fake_s3


@pytest.fixture(scope="session")
def shared_server():
    """Shared, because each new endpoint costs a new boto3 client."""
    with run_fake_s3() as server:
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_ENDPOINT_URL", shared_server.endpoint)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # skips the backoff between retries
    shared_server.reset()
    return shared_server


@pytest.fixture
def refused_port():
    with socket.socket() as bound_socket:  # never listens
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]
