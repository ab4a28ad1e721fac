"""Run the job scripts with `ray job submit` on S3 data, on a multi-node cluster that loses a node during each job."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import defectray
from defectray import storage
from defectray.data import demo_data
from defectray.inference.artifact import load_package
from local_cluster import RAY_EXECUTABLE, run_local_cluster
from store_helpers import read_current_rows
from support import (
    RESUMED_STEP_COUNT,
    RESUMED_TRAINING_ARGUMENTS,
    ROOT,
    TRAINING,
    read_checkpoint_step,
    read_csv_rows,
    read_files,
)

TIMEOUT_SECONDS = 1200
POLL_INTERVAL_SECONDS = 0.1
ARCHIVE_COPY_COUNT = 10  # enough batches that most are still pending when the first is written


@dataclass
class NodeFailure:
    """Kill the node that runs a process with `process_title`, as soon as `is_due()` is true."""

    process_title: str
    is_due: Callable[[], bool]


@pytest.fixture(scope="module")
def cluster(bucket, tmp_path_factory):
    guard_environment = {
        "PYTHONPATH": str(ROOT / "tests/network_guard"),
        "NETWORK_GUARD_LOG": str(tmp_path_factory.mktemp("guard") / "guard.log"),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("AWS_ENDPOINT_URL")  # only the driver gets the endpoint, and must forward it
        with run_local_cluster(0, **guard_environment) as cluster:
            monkeypatch.undo()
            yield cluster


def has_files(directory):
    return next(storage.list_files(directory), None) is not None


def inject_node_failure(cluster, job, failure):
    """Return whether a node was killed before `job` exited."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while job.poll() is None and time.monotonic() < deadline:
        if failure.is_due() and (node_by_process := cluster.find_worker_processes(failure.process_title)):
            cluster.kill_worker(next(iter(node_by_process.values())))
            return True
        time.sleep(POLL_INTERVAL_SECONDS)
    return False


def run_job(cluster, script_name, *arguments, min_node_count=1, failure=None):
    """Return the job's exit status and output."""
    while len(cluster.workers) < min_node_count:
        cluster.add_worker()
    entrypoint = ["env", f"AWS_ENDPOINT_URL={os.environ['AWS_ENDPOINT_URL']}", "python", f"jobs/{script_name}.py"]
    command = [RAY_EXECUTABLE, "job", "submit", f"--address={cluster.dashboard_url}", "--working-dir", ".", "--"]
    command += [*entrypoint, *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, env=cluster.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            is_node_killed = failure is not None and inject_node_failure(cluster, job, failure)
            output, _ = job.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            job.kill()
    if failure is not None:
        assert is_node_killed, f"The job exited before a node was killed:\n{output}"
    return job.returncode, output


# Training needs the most nodes, so it runs first and the later jobs reuse those that remain.
@pytest.mark.slow
def test_train_survives_node_failure(resumed_run, cluster, bucket):
    """`resumed_run` stops after the first checkpoint and this run after the second, so lost state changes the id."""
    expected = load_package(resumed_run.model_directory)
    directory = f"{bucket}/jobs"
    model_directory = f"{directory}/model"
    table = demo_data.write_labeled_dataset(f"{directory}/data", good_parts=30, parts_per_defect=8)
    defectray.weights(f"{directory}/weights")
    arguments = [table, "--out", model_directory, f"--weights={directory}/weights", *RESUMED_TRAINING_ARGUMENTS]
    failure = NodeFailure("RayTrainWorker", lambda: read_checkpoint_step(model_directory) >= RESUMED_STEP_COUNT // 2)

    exit_status, output = run_job(cluster, "train", *arguments, min_node_count=TRAINING["workers"] + 1, failure=failure)
    assert exit_status == 0, output
    assert "Resuming from step" in output
    assert load_package(model_directory).artifact.id == expected.artifact.id

    exit_status, output = run_job(cluster, "evaluate", model_directory, table, "--out", f"{directory}/evaluation")
    assert exit_status == 0, output
    assert "AUROC" in output
    metrics = json.loads(storage.read(f"{directory}/evaluation/metrics.json"))
    assert metrics.items() >= expected.test_metrics.items()


def test_balance_survives_node_failure(cluster, data, bucket, tmp_path):
    output_directory = f"{bucket}/jobs/balanced"
    arguments = [data, "--out", output_directory, "--per-class=150"]
    failure = NodeFailure("MapBatches", lambda: has_files(f"{output_directory}/images"))

    exit_status, output = run_job(cluster, "balance", *arguments, min_node_count=2, failure=failure)
    assert exit_status == 0, output
    assert "Writing:" in output
    defectray.balance(data, tmp_path, per_class=150)
    assert read_files(output_directory) == read_files(tmp_path)


def test_score_survives_node_failure(cluster, trained_model, archive, bucket, tmp_path):
    s3_archive = f"{bucket}/jobs/archive"
    results_directory = f"{bucket}/jobs/results"
    images = read_files(archive)
    name_by_path = {f"{s3_archive}/{index}{name}": name for index in range(ARCHIVE_COPY_COUNT) for name in images}
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as thread_pool:
        list(thread_pool.map(storage.write, name_by_path, [images[name] for name in name_by_path.values()]))
    arguments = [trained_model.out, s3_archive, "--out", results_directory]
    failure = NodeFailure("MapWorker", lambda: has_files(f"{results_directory}/scores"))

    exit_status, output = run_job(cluster, "score", *arguments, min_node_count=2, failure=failure)
    assert exit_status == 0, output
    assert f"Scored {len(name_by_path):,} images" in output

    defectray.score(trained_model.out, archive, tmp_path / "reference")
    reference_rows = read_current_rows(tmp_path / "reference", tmp_path)
    score_by_name = {row["path"].removeprefix(archive): row["score"] for row in reference_rows}
    table = f"{bucket}/jobs/results.csv"
    defectray.results(results_directory, table)
    actual = [(row["path"], float(row["score"])) for row in read_csv_rows(table)]
    expected = [(path, score_by_name[name]) for path, name in name_by_path.items()]
    assert sorted(actual) == sorted(expected)


def test_output_in_job_working_directory_is_rejected(cluster, bucket):
    exit_status, output = run_job(cluster, "balance", f"{bucket}/data", "--out", "balanced")
    assert exit_status != 0
    assert "which Ray deletes" in output
