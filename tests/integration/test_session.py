"""What an embedded Ray session leaves behind, in a process of its own."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PROGRAM = """
import time

import ray

from defectray.distributed.session import ray_session

with ray_session():
    print(flush=True)
    ray.get(ray.remote(lambda: time.sleep(60)).remote())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot handle SIGTERM")
def test_sigterm_exits_silently_and_removes_the_session_directory():
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` is too long for a socket path
        environment = os.environ | {"RAY_TMPDIR": directory}
        environment.pop("RAY_BACKEND_LOG_LEVEL", None)  # set while the shared session is open
        command = [sys.executable, "-c", PROGRAM]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout.readline(), process.stderr.read()
            assert list(Path(directory).glob("ray/session_2*"))
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(timeout=1)
            process.terminate()
            _, stderr = process.communicate(timeout=50)
        assert stderr == b""
        assert process.returncode == 128 + signal.SIGTERM
        assert not list(Path(directory).glob("ray/session_*"))
