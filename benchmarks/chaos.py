"""Kill `score` processes at random times while S3 requests fail, and check that no row is lost or duplicated.

    .ci/with-seaweedfs python benchmarks/chaos.py MODEL IMAGES [--count 16000] [--kills 20] [--fault-rate 0.03]

It starts a head and `--nodes` worker nodes on this machine, and needs an S3 server at AWS_ENDPOINT_URL. Each kill
targets the driver, a scoring worker, a listing worker or a node. RESULTS is exported after each kill, and the last two
runs are concurrent.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import psutil
import pyarrow.parquet as pq

import defectray
from defectray import storage
from defectray.result_store import layout
from faulty_s3 import run_faulty_s3_proxy
from local_cluster import LocalCluster, run_local_cluster
from measure import DEFECTRAY_COMMAND

KILL_TARGETS = ("driver", "scorer", "lister", "node")
_PROCESS_TITLES = {"scorer": "MapWorker", "lister": "ray::MapBatches", "node": "ray::"}
_UNIQUE_IMAGE_COUNT = 200
_MAX_KILL_DELAY_SECONDS = 3


def read_current_scores(results: str) -> dict[str, float | None]:
    with tempfile.TemporaryDirectory() as directory:
        table_path = f"{directory}/rows.parquet"
        defectray.results(results, table_path)
        columns = pq.read_table(table_path, columns=["path", "score"]).to_pydict()
    scores = dict(zip(columns["path"], columns["score"], strict=True))
    if len(scores) != len(columns["path"]):
        sys.exit(f"{results} has {len(columns['path']):,} current rows for {len(scores):,} paths.")
    return scores


def write_archive(archive: str, arguments: argparse.Namespace, rng: random.Random) -> dict[str, float]:
    """Write `--count` objects, and return the score that `predict` gives for each path."""
    detector = defectray.load(arguments.model)
    source_paths = rng.sample(sorted(arguments.images.rglob("*.jpg")), _UNIQUE_IMAGE_COUNT)
    images = [path.read_bytes() for path in source_paths]
    scores = [detector.predict(image).score for image in images]
    image_indices = {
        f"{archive}/day-{index // 1000}/{index}.jpg": index % _UNIQUE_IMAGE_COUNT for index in range(arguments.count)
    }
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: storage.write(path, images[image_indices[path]]), image_indices))
    return {path: scores[index] for path, index in image_indices.items()}


def kill_target(target: str, driver: psutil.Popen, cluster: LocalCluster, rng: random.Random) -> bool:
    """Return False if no process of that kind was running."""
    if target == "driver":
        driver.kill()
        driver.wait()
        return True
    nodes_by_process = cluster.find_worker_processes(_PROCESS_TITLES[target])
    if not nodes_by_process:
        return False
    process = rng.choice(list(nodes_by_process))
    if target == "node":
        cluster.kill_worker(nodes_by_process[process])
        cluster.add_worker()
        return True
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
        return True
    return False


def wait_for_new_data_file(driver: psutil.Popen, results: str) -> None:
    """Without this, on a slow machine every kill would hit a start-up rather than the scoring."""
    known_files = set(layout.list_data_files(results))
    while driver.poll() is None and known_files.issuperset(layout.list_data_files(results)):
        time.sleep(0.5)


def score_with_kills(
    command: list[str], results: str, cluster: LocalCluster, kill_count: int, rng: random.Random
) -> tuple[Counter[str], int]:
    """Return the number of kills per target, and the row count after the last kill."""

    def start_driver() -> psutil.Popen:
        return psutil.Popen(command, env=cluster.environment | {"RAY_ADDRESS": cluster.address}, stdout=sys.stderr)

    driver = start_driver()
    kill_counts: Counter[str] = Counter()
    scored_paths: set[str] = set()
    while kill_counts.total() < kill_count:
        wait_for_new_data_file(driver, results)
        time.sleep(rng.uniform(0, _MAX_KILL_DELAY_SECONDS))
        if driver.poll() is not None:
            print(f"`score` ended after {kill_counts.total()} kills. If it succeeded, raise --count.")
            break
        target = rng.choice(KILL_TARGETS)
        kill_counts[target] += kill_target(target, driver, cluster, rng)
        if layout.get_last_run(results):
            current_paths = set(read_current_scores(results))
            if missing_paths := scored_paths - current_paths:
                sys.exit(f"{len(missing_paths):,} rows of the previous export are missing from the current one.")
            scored_paths = current_paths
        print(f"{dict(kill_counts)}: {len(scored_paths):,} rows", file=sys.stderr)
        if target == "driver":
            driver = start_driver()

    concurrent_drivers = [driver, start_driver()]
    for driver in concurrent_drivers:
        if exit_status := driver.wait():
            sys.exit(f"A driver that was not killed exited with status {exit_status}.")
    return kill_counts, len(scored_paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=storage.resolve)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=16_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--nodes", type=int, default=3, help="worker nodes")
    parser.add_argument("--fault-rate", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)

    bucket = f"defectray-faults-{uuid.uuid4().hex[:8]}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    archive = f"s3://{bucket}/archive"
    results = f"s3://{bucket}/results"
    expected_scores = write_archive(archive, arguments, rng)

    command = [*DEFECTRAY_COMMAND, "score", arguments.model, archive, "--out", results]
    with (
        run_faulty_s3_proxy(arguments.fault_rate) as proxy,
        run_local_cluster(arguments.nodes, "--include-dashboard=false", AWS_ENDPOINT_URL=proxy.endpoint) as cluster,
    ):
        kill_counts, row_count = score_with_kills(command, results, cluster, arguments.kills, rng)
        fetch_count = sum(path.endswith(".jpg") for path in proxy.fetched_paths)

    scores = read_current_scores(results)
    lost_count = sum(scores.get(path) is None for path in expected_scores)
    mismatch_count = sum(scores.get(path) not in (None, expected) for path, expected in expected_scores.items())
    data_file_count = len(layout.list_data_files(results))
    print(f"kills: {dict(kill_counts)}, the last with {row_count:,} of {arguments.count:,} rows written")
    print(f"S3 faults: {dict(proxy.fault_counts)}; {fetch_count:,} image fetches; {data_file_count} data files")
    print(f"current rows: {len(scores):,}, lost: {lost_count}, scores that differ from `predict`: {mismatch_count}")
    if lost_count or mismatch_count or len(scores) != arguments.count:
        sys.exit(1)


if __name__ == "__main__":
    main()
