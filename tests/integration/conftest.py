"""One training run on an embedded Ray that is killed and resumed, with a record of its network activity."""

import contextlib
import os
import time
from dataclasses import dataclass

import psutil
import pytest

from local_cluster import kill_process_tree
from support import DEFECTRAY, RESUMED_TRAINING_ARGUMENTS, ROOT, read_checkpoint_step

TIMEOUT_SECONDS = 1200
POLL_INTERVAL_SECONDS = 0.5


@dataclass
class ResumedRun:
    model_directory: str
    output: str
    socket_addresses: set[str]
    network_guard_log: str


def get_socket_addresses(driver):
    """Return the peer address, or else the listening address, of each TCP socket in the process tree."""
    addresses = set()
    with contextlib.suppress(psutil.Error):
        process_ids = {driver.pid, *(child.pid for child in driver.children(recursive=True))}
        for connection in psutil.net_connections("tcp"):
            if connection.pid in process_ids and connection.status in ("LISTEN", "ESTABLISHED", "SYN_SENT"):
                addresses.add((connection.raddr or connection.laddr).ip.removeprefix("::ffff:"))
    return addresses


def run_and_record_addresses(command, environment, output_file, should_kill=lambda: False):
    addresses = set()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    driver = psutil.Popen(command, env=environment, stdout=output_file, stderr=output_file)
    try:
        while driver.poll() is None and not should_kill() and time.monotonic() < deadline:
            addresses |= get_socket_addresses(driver)
            time.sleep(POLL_INTERVAL_SECONDS)
    finally:
        kill_process_tree(driver)
    return addresses


@pytest.fixture(scope="session")
def resumed_run(trained_model, data, bucket, tmp_path_factory):
    """`trained_model` has downloaded the pretrained weights, which the network guard would refuse."""
    log_directory = tmp_path_factory.mktemp("resumed")
    output_path = log_directory / "output.log"
    guard_log_path = log_directory / "guard.log"
    guard_log_path.touch()
    environment = os.environ | {
        "PYTHONPATH": str(ROOT / "tests/network_guard"),
        "NETWORK_GUARD_LOG": str(guard_log_path),
    }
    model_directory = f"{bucket}/resumed"
    command = [*DEFECTRAY, "train", data, "--out", model_directory, *RESUMED_TRAINING_ARGUMENTS]

    with output_path.open("w") as output_file:
        addresses = run_and_record_addresses(
            command, environment, output_file, lambda: read_checkpoint_step(model_directory)
        )
        addresses |= run_and_record_addresses(command, environment, output_file)
    return ResumedRun(model_directory, output_path.read_text(), addresses, guard_log_path.read_text())
