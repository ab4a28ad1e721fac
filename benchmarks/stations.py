"""Check `defectray run` on three products in one bucket through `ray job submit`, and measure the cost of stations.

    .ci/with-seaweedfs python benchmarks/stations.py DATA TILE_MODEL STEEL_MODEL KOLEKTOR_MODEL NEW_TILE_MODEL

DATA has the directories `magnetic_tile`, `severstal` and `kolektor_sdd`. It starts a head and a worker node on this
machine, and needs an S3 server at AWS_ENDPOINT_URL. A proxy counts the image fetches.
"""

import argparse
import contextlib
import csv
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import boto3
import psutil
import pyarrow.parquet as pq
import yaml

import defectray
from defectray import storage
from defectray.inference.artifact import load_package, save_package
from defectray.result_store import layout
from faulty_s3 import FaultyS3, run_faulty_s3_proxy
from local_cluster import RAY_EXECUTABLE, LocalCluster, run_local_cluster

type Station = dict[str, Any]
type Rows = dict[str, dict[str, Any]]  # by path

PRODUCTS = ("magnetic_tile", "severstal", "kolektor_sdd")
_JOBS_DIRECTORY = Path(__file__).parents[1] / "jobs"
_STATION_COUNT = 10
_MAX_COST_RATIO = 1.2
_COMPARED_IMAGE_STRIDE = 20
_POLL_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class Plant:
    bucket: str  # its URL
    cluster: LocalCluster
    proxy: FaultyS3
    services: set[psutil.Process]  # the processes of the idle cluster, other than its workers

    def start_job(self, archive: str, results: str, stations: list[Station]) -> subprocess.Popen[bytes]:
        inspection = f"{self.bucket}/inspection.yaml"
        document = {"archive": archive, "results": results, "stations": stations}
        storage.write(inspection, yaml.safe_dump(document).encode())
        self.proxy.fetched_paths.clear()
        options = [f"--address={self.cluster.dashboard_url}", f"--working-dir={_JOBS_DIRECTORY}"]
        command = [RAY_EXECUTABLE, "job", "submit", *options, "--", "python", "run.py", inspection]
        return subprocess.Popen(command, env=self.cluster.environment, stdout=sys.stderr)

    def run_job(self, archive: str, results: str, stations: list[Station]) -> Counter[str]:
        require(self.start_job(archive, results, stations).wait() == 0, "the job exits with status 0")
        return self.count_fetches(archive)

    def count_fetches(self, archive: str) -> Counter[str]:
        """Return the last job's number of image fetches, by directory of `archive`."""
        prefix = f"/{archive}/"
        return Counter(path.partition(prefix)[2].split("/")[0] for path in self.proxy.fetched_paths if prefix in path)

    def read_rows(self, results: str) -> Rows:
        with tempfile.TemporaryDirectory() as directory:
            defectray.results(f"{self.bucket}/{results}", f"{directory}/rows.parquet")
            rows = pq.read_table(f"{directory}/rows.parquet").to_pylist()
        rows_by_path = {row["path"]: row for row in rows}
        require(len(rows_by_path) == len(rows), "each path has one row")
        return rows_by_path


def require(condition: bool, expectation: str) -> None:
    if not condition:
        sys.exit(f"Expected that {expectation}.")


def sample_images(directory: Path, count: int) -> list[Path]:
    with open(directory / "labels.csv", newline="") as file:
        paths = [directory / row["image"] for row in csv.DictReader(file)]
    return random.Random(0).sample(paths, min(count, len(paths)))


def upload_files(sources: dict[str, Path]) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda location: storage.write(location, sources[location].read_bytes()), sources))


def count_values(rows: Iterable[dict[str, Any]], column: str) -> dict[str, int]:
    return dict(Counter(row[column] for row in rows))


def kill_driver(plant: Plant, job: subprocess.Popen[bytes], results: str) -> None:
    """Send SIGKILL to the job's driver once two data files are written."""
    while len(layout.list_data_files(f"{plant.bucket}/{results}")) < 2:
        require(job.poll() is None, "the job runs until it is killed")
        time.sleep(0.5)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:2] == ["run.py"]:
                process.kill()
    require(job.wait() != 0, "the killed job fails")


def build_stations(**tile_keys: object) -> list[Station]:
    """`tile_keys` are added to the station of the first product."""
    tile_station, *other_stations = (
        {"name": name, "glob": f"{name}/**", "model": f"models/{name}", "product": name} for name in PRODUCTS
    )
    return [tile_station | tile_keys, *other_stations]


def check_kill(plant: Plant, arguments: argparse.Namespace) -> None:
    sources = {
        f"{plant.bucket}/archive/{product}/{index}{path.suffix}": path
        for product in PRODUCTS
        for index, path in enumerate(sample_images(arguments.data / product, arguments.count))
    }
    upload_files(sources)
    models = dict(zip(PRODUCTS, arguments.models, strict=True))
    for product, model in models.items():
        save_package(load_package(model), f"{plant.bucket}/models/{product}")

    kill_driver(plant, plant.start_job("archive", "results", build_stations()), "results")
    interrupted_rows = plant.read_rows("results")
    require(0 < len(interrupted_rows) < len(sources), "the kill interrupts the scoring")
    print(f"Killed with {len(interrupted_rows)} of {len(sources)} rows.", flush=True)
    fetch_counts = plant.run_job("archive", "results", build_stations())
    rows = plant.read_rows("results")
    require(rows.keys() == sources.keys(), "each image has a row")
    require(all(rows[path] == row for path, row in interrupted_rows.items()), "the rows before the kill are kept")
    require(all(f"/{row['station']}/" in path for path, row in rows.items()), "each image has its product's station")
    print(f"The next run fetched {fetch_counts.total()} images.")
    print(f"Rows: {count_values(rows.values(), 'station')}, {count_values(rows.values(), 'status')}.", flush=True)

    detectors = {product: defectray.load(model, threads=1) for product, model in models.items()}
    compared_paths = [path for path, row in rows.items() if row["status"] == layout.OK][::_COMPARED_IMAGE_STRIDE]
    for path in compared_paths:
        expected_score = detectors[rows[path]["station"]].predict(sources[path]).score
        require(rows[path]["score"] == expected_score, f"{path} has the score of `predict`")
    print(f"{len(compared_paths)} scores equal those of `predict`.", flush=True)


def check_new_rule(plant: Plant, arguments: argparse.Namespace) -> None:
    old_rows = plant.read_rows("results")
    fetch_counts = plant.run_job("archive", "results", build_stations(rules={"min_area": arguments.min_area}))
    rows = plant.read_rows("results")
    changed_rows = [row for path, row in rows.items() if row["decision"] != old_rows[path]["decision"]]
    print(f"New rule: changed {count_values(changed_rows, 'station')}, fetched {dict(fetch_counts)}.", flush=True)
    require(not fetch_counts, "a new rule fetches no image")
    require({row["station"] for row in changed_rows} == {PRODUCTS[0]}, "a new rule changes its station's decisions")


def check_new_model(plant: Plant, arguments: argparse.Namespace) -> None:
    old_rows = plant.read_rows("results")
    save_package(load_package(arguments.new_model), f"{plant.bucket}/models/new")
    fetch_counts = plant.run_job("archive", "results", build_stations(model="models/new"))
    changed_rows = [row for path, row in plant.read_rows("results").items() if row != old_rows[path]]
    print(f"New model: changed {count_values(changed_rows, 'station')}, fetched {dict(fetch_counts)}.", flush=True)
    expected_counts = {PRODUCTS[0]: count_values(old_rows.values(), "station")[PRODUCTS[0]]}
    require(fetch_counts == count_values(changed_rows, "station") == expected_counts, "only one station is scored")


def read_cpu_seconds() -> dict[psutil.Process, float]:
    """Return the CPU time of each descendant of this process. The S3 server and the proxy are not among them."""
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu_times = process.cpu_times()
            seconds[process] = cpu_times.user + cpu_times.system
    return seconds


def measure_job(plant: Plant, archive: str, results: str, stations: list[Station]) -> float:
    """Return the CPU seconds of the job's driver and workers. It polls, because a raylet discards its children's."""
    initial_seconds = read_cpu_seconds()
    job = plant.start_job(archive, results, stations)
    seconds: dict[psutil.Process, float] = {}
    while job.poll() is None:
        seconds |= read_cpu_seconds()
        time.sleep(_POLL_INTERVAL_SECONDS)
    require(job.returncode == 0, "the job exits with status 0")
    # Ray's services use CPU time in proportion to the wall time, which depends on the machine's load.
    return sum(
        value - initial_seconds.get(process, 0) for process, value in seconds.items() if process not in plant.services
    )


def check_cost(plant: Plant, arguments: argparse.Namespace) -> None:
    """Score the same images as one station, and as ten whose models have distinct ids and the same network."""
    paths = sample_images(arguments.data / PRODUCTS[0], arguments.cost_count)
    upload_files(
        {f"{plant.bucket}/tiles/{index % _STATION_COUNT}/{index}.jpg": path for index, path in enumerate(paths)}
    )
    package = load_package(arguments.new_model)
    stations: list[Station] = []
    for index in range(_STATION_COUNT):
        input_range = replace(package.artifact.input_range, min_contrast=index / 1000)
        artifact = replace(package.artifact, input_range=input_range)
        save_package(replace(package, artifact=artifact), f"{plant.bucket}/models/{index}")
        stations.append({"name": f"station-{index}", "glob": f"{index}/**", "model": f"models/{index}"})

    single_station = [stations[0] | {"glob": "**"}]
    seconds = {1: 0.0, _STATION_COUNT: 0.0}  # by station count
    for index, job_stations in enumerate([single_station, stations, stations, single_station]):
        job_seconds = measure_job(plant, "tiles", f"cost-{index}", job_stations)
        require(plant.count_fetches("tiles").total() == len(paths), "each image is fetched once")
        seconds[len(job_stations)] += job_seconds
        print(f"{len(job_stations)} stations, {len(paths)} images: {job_seconds:.1f} CPU s", flush=True)
    ratio = seconds[_STATION_COUNT] / seconds[1]
    print(f"{_STATION_COUNT} stations cost {ratio:.3f} times one.")
    require(ratio < _MAX_COST_RATIO, f"the ratio is below {_MAX_COST_RATIO}")


_CHECK_BY_STEP = {"kill": check_kill, "rule": check_new_rule, "model": check_new_model, "cost": check_cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs=len(PRODUCTS))
    parser.add_argument("new_model")
    parser.add_argument("--steps", nargs="+", choices=_CHECK_BY_STEP, default=list(_CHECK_BY_STEP))
    parser.add_argument("--bucket", help="an existing bucket; rule and model need the one in which kill has run")
    parser.add_argument("--count", type=int, default=200, help="images per product")
    parser.add_argument("--cost-count", type=int, default=1000, help="images in the cost comparison")
    parser.add_argument("--min-area", type=int, default=2000)
    arguments = parser.parse_args()

    bucket = arguments.bucket
    if bucket is None:
        bucket = f"defectray-stations-{uuid.uuid4().hex[:8]}"
        boto3.client("s3").create_bucket(Bucket=bucket)
    # The cluster's default timeout would declare a node of a busy machine dead.
    health_check = {"RAY_health_check_period_ms": "5000", "RAY_health_check_failure_threshold": "30"}
    with (
        run_faulty_s3_proxy() as proxy,
        run_local_cluster(1, AWS_ENDPOINT_URL=proxy.endpoint, **health_check) as cluster,
    ):
        services = set(read_cpu_seconds()) - set(cluster.find_worker_processes(""))
        plant = Plant(f"s3://{bucket}", cluster, proxy, services)
        for step in arguments.steps:
            _CHECK_BY_STEP[step](plant, arguments)


if __name__ == "__main__":
    main()
