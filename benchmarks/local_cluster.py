"""A multi-node Ray cluster on the loopback interface, whose worker nodes can be killed."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

import psutil

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
_START_TIMEOUT_SECONDS = 240
_STARTED_MESSAGE = "Ray runtime started"


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_process_tree(parent: psutil.Popen) -> None:
    stopped: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        # Send SIGSTOP first, or a raylet could start a worker that outlives it.
        while parent.poll() is None:
            running = {parent, *parent.children(recursive=True)} - stopped
            if not running:
                break
            stopped |= running
            _send_signal(signal.SIGSTOP, running)
    _send_signal(signal.SIGKILL, stopped)
    parent.wait()


def _send_signal(signal_number: int, processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class LocalCluster:
    """The head node has no CPU resource, so all tasks run on worker nodes."""

    def __init__(self, home_directory: Path, extra_environment: dict[str, str]) -> None:
        # Without this file, the head node probes cloud metadata addresses.
        (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        self._gcs_port = find_free_port()
        self._dashboard_port = find_free_port()
        self.address = f"127.0.0.1:{self._gcs_port}"
        self.dashboard_url = f"http://127.0.0.1:{self._dashboard_port}"
        self.workers: list[psutil.Popen] = []
        self.environment = os.environ | {
            "HOME": str(home_directory),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "PATH": f"{Path(RAY_EXECUTABLE).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "RAY_TMPDIR": str(home_directory),
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "500",  # detects a dead node within seconds
            "RAY_health_check_initial_delay_ms": "0",
            **extra_environment,
        }
        self._home_directory = home_directory
        self._nodes: list[psutil.Popen] = []

    def start_head(self, *options: str) -> None:
        port_options = [
            f"--port={self._gcs_port}",
            f"--dashboard-port={self._dashboard_port}",
            f"--dashboard-agent-listen-port={find_free_port()}",
        ]
        self._start_node(
            RAY_EXECUTABLE, "start", "--head", "--block", "--num-cpus=0", "--num-gpus=0", *port_options, *options
        )

    def add_worker(self) -> None:
        self.workers.append(self._start_node(sys.executable, __file__, self.address))

    def kill_worker(self, node: psutil.Popen) -> None:
        self.workers.remove(node)
        kill_process_tree(node)

    def find_worker_processes(self, title: str) -> dict[psutil.Process, psutil.Popen]:
        """Map each Ray worker process whose command line contains `title` to its node."""
        nodes_by_process = {}
        for node in self.workers:
            for process in node.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    command_line = " ".join(process.cmdline())
                    if command_line.startswith("ray::") and title in command_line:
                        nodes_by_process[process] = node
        return nodes_by_process

    def stop(self) -> None:
        for node in self._nodes:
            kill_process_tree(node)  # a graceful shutdown takes about 30 seconds

    def _start_node(self, *command: str) -> psutil.Popen:
        log_path = self._home_directory / f"node-{len(self._nodes)}.log"
        with log_path.open("w") as log_file:
            node = psutil.Popen(command, env=self.environment, stdout=log_file, stderr=log_file)
        self._nodes.append(node)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while _STARTED_MESSAGE not in log_path.read_text():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"The node exited or did not start within {_START_TIMEOUT_SECONDS} s:\n{log_path.read_text()}"
                )
            time.sleep(0.2)
        return node


@contextlib.contextmanager
def run_local_cluster(worker_count: int, *head_options: str, **extra_environment: str) -> Generator[LocalCluster]:
    home_directory = Path(tempfile.mkdtemp(dir="/tmp"))  # Unix socket paths have a length limit
    cluster = LocalCluster(home_directory, extra_environment)
    try:
        cluster.start_head(*head_options)
        for _ in range(worker_count):
            cluster.add_worker()
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(home_directory, ignore_errors=True)


def _run_worker_node(gcs_address: str) -> None:
    """Start a node as Ray's own test clusters do, because `ray start --address` listens on every interface."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(
        gcs_address=gcs_address,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        num_cpus=1,
        num_gpus=0,
        object_store_memory=500_000_000,
        include_log_monitor=False,
        dashboard_agent_listen_port=find_free_port(),
    )
    node = Node(parameters, head=False)
    print(_STARTED_MESSAGE, node.node_id)
    signal.pause()


if __name__ == "__main__":
    _run_worker_node(sys.argv[1])
