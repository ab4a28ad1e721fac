import subprocess
import sys

import pytest

from defectray.core.errors import UnreadableError
from defectray.distributed.scoring.crash_tracker import CrashTracker, track_crashes


def simulate_crash(cluster_store, path):
    """Leave the store as it is while `path` is being processed."""
    with CrashTracker("batch").track_file(path):
        snapshot = dict(cluster_store)
    cluster_store.update(snapshot)


def test_file_is_skipped_after_two_attributed_crashes(cluster_store):
    for _ in range(3):  # the first attempt does not track files
        simulate_crash(cluster_store, "bad.png")
    crash_tracker = CrashTracker("batch")
    with pytest.raises(UnreadableError, match="2 workers crashed"), crash_tracker.track_file("bad.png"):
        pass
    with crash_tracker.track_file("good.png"):
        assert b"good.png" in cluster_store["batch"]
    assert b"good.png" not in cluster_store["batch"]


def test_unattributed_crashes_end_the_retries(cluster_store):
    for _ in range(10):
        CrashTracker("batch")
    with pytest.raises(RuntimeError, match="not on any single file"):
        CrashTracker("batch")


def test_completed_batch_leaves_no_record(cluster_store):
    with track_crashes("job", 1):
        assert len(cluster_store) == 1
    assert not cluster_store


def test_timeout_terminates_a_process_that_holds_the_gil_without_posix_signals():
    program = """
import signal

vars(signal).pop("alarm", None)
from defectray.distributed import ray_compat
from defectray.distributed.scoring import crash_tracker

ray_compat.get_cluster_value = ray_compat.put_cluster_value = lambda *arguments: None
crash_tracker._FILE_TIMEOUT_SECONDS = 0.05
with crash_tracker.CrashTracker("batch").track_file("slow.png"):
    sum(range(10**12))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert process.returncode == 1
    assert process.stderr.startswith("Timeout")
