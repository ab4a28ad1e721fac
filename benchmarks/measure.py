"""Run a command in a subprocess, and measure its wall time, memory and throughput."""

import contextlib
import itertools
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow.parquet as pq

DEFECTRAY_COMMAND = [sys.executable, "-m", "defectray"]
PEERS_DIRECTORY = Path(__file__).with_name("peers")
_POLL_INTERVAL_SECONDS = 0.05
_POLLS_PER_MEMORY_SAMPLE = 60


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gb: float  # peak PSS of the process tree, which counts shared pages once
    driver_gb: float  # peak RSS of the root process


class Throughput(NamedTuple):
    """Images per second."""

    end_to_end: float
    steady_state: float  # excludes start-up and the first 5% of the images


def run_command(*command: object, track_memory: bool = False, working_directory: Path | None = None) -> ResourceUsage:
    """Raise `CalledProcessError` if the command fails. `peak_gb` is 0 unless `track_memory` is set."""
    peak_bytes = 0
    driver_bytes = 0
    start_time = time.perf_counter()
    process = psutil.Popen([str(argument) for argument in command], stdout=sys.stderr, cwd=working_directory)
    for poll_index in itertools.count():
        if process.poll() is not None:
            break
        with contextlib.suppress(psutil.Error):
            driver_bytes = max(driver_bytes, process.memory_info().rss)
            if track_memory and poll_index % _POLLS_PER_MEMORY_SAMPLE == 0:
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
        time.sleep(_POLL_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e9, driver_bytes / 1e9)


def compute_throughput(usage: ResourceUsage, scores_directory: Path) -> Throughput:
    """`scores_directory` holds Parquet files whose `scored_at` column is a timestamp or Unix seconds."""
    table = pq.read_table(scores_directory, columns=["score", "scored_at"])
    if table["score"].null_count:
        sys.exit(f"{table['score'].null_count:,} rows in {scores_directory} have no score.")
    timestamps = np.sort(table["scored_at"].to_numpy())
    elapsed = timestamps - timestamps[len(timestamps) // 20]
    if timestamps.dtype.kind == "M":
        elapsed = elapsed / np.timedelta64(1, "s")
    return Throughput(end_to_end=len(timestamps) / usage.seconds, steady_state=(elapsed > 0).sum() / elapsed[-1])
