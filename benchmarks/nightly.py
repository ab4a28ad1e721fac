"""Time `score` on 1,000 new images in archives of 100,000 and 1,000,000 scored ones, against a plain listing.

    python benchmarks/nightly.py MODEL IMAGES WORK [--keys 100000 1000000] [--per-folder 10000] [--made-up-rows]

WORK is a new directory or s3:// prefix. The files are 32-pixel crops of the JPEGs below IMAGES. --made-up-rows writes
synthetic rows for the existing keys instead of scoring them. Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import boto3
import cv2

import defectray
from defectray import storage
from defectray.imaging.decode import decode_image
from defectray.inference.artifact import load_package
from defectray.result_store import compaction, layout
from measure import DEFECTRAY_COMMAND, ResourceUsage, run_command

NEW_IMAGE_COUNT = 1000
REPEAT_COUNT = 3
MAX_TIME_RATIO = 1.5
MAX_DRIVER_GB = 1.0
MAX_MEMORY_GROWTH = 1.25
_WRITER_PROCESS_COUNT = 4


@dataclass
class GeneratedArchive:
    location: str
    images: Sequence[bytes]
    keys_per_directory: int
    key_count: int = 0

    def extend_to(self, key_count: int) -> None:
        indices = range(self.key_count, key_count)
        shards = [indices[start::_WRITER_PROCESS_COUNT] for start in range(_WRITER_PROCESS_COUNT)]
        with ProcessPoolExecutor(_WRITER_PROCESS_COUNT) as pool:
            list(pool.map(self._write_keys, shards))
        self.key_count = key_count

    def _write_keys(self, indices: range) -> None:
        for index in indices:
            key = f"day-{index // self.keys_per_directory:05}/part-{index:09}-cam{index % 4}.jpg"
            storage.write(f"{self.location}/{key}", self.images[index % len(self.images)])


def encode_crops(model: str, image_directory: Path) -> list[bytes]:
    """Return 32 x 32 JPEG crops that are within the input range of `model`."""
    detector = defectray.load(model)
    crops = []
    for path in sorted(image_directory.rglob("*.jpg"))[:400]:
        data = cv2.imencode(".jpg", decode_image(path.read_bytes())[:32, :32])[1].tobytes()
        try:
            detector.predict(data)
        except defectray.UnreadableError:
            continue
        crops.append(data)
    return crops


def write_synthetic_results(model: str, archive: str, results: str) -> None:
    package = load_package(model)
    rng = random.Random(0)
    run_id = layout.create_run_id(results)
    run = layout.RunRecord(run_id, package.artifact.id, model, package.calibration.threshold, archive)
    layout.record_run(results, run)
    for page in storage.list_recursive(f"{archive}/"):
        if page:
            rows = [_build_row(entry.path, entry.version, rng.gauss(-5, 1)) for entry in page]
            layout.write_rows(results, run, run.model_id, rows)
    for data_files in compaction.plan_merges(layout.list_data_files(results)):
        compaction.merge_data_files(results, data_files)


def _build_row(path: str, version: str, score: float) -> dict[str, object]:
    return {
        "path": path,
        "version": version,
        "status": "ok",
        "retry": False,
        "score": score,
        "likeliest_defect": "synthetic",
        "candidates": [{"x0": 0, "y0": 0, "x1": 8, "y1": 8, "label": "synthetic", "score": score}],
    }


def measure_listing_seconds(archive: str) -> float:
    """Time a sequential listing of every key and its version."""
    start_time = time.perf_counter()
    if storage.is_s3(archive):
        bucket, _, prefix = archive.removeprefix("s3://").partition("/")
        for _ in boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/"):
            pass
    else:
        for directory in os.scandir(archive):
            for file in os.scandir(directory):
                file.stat()
    return time.perf_counter() - start_time


def run_score(model: str, archive: str, results: str, expected_count: int) -> ResourceUsage:
    usage = run_command(*DEFECTRAY_COMMAND, "score", model, archive, "--out", results)
    summary_path = max(entry.path for entry in storage.list_files(f"{results}/_summaries"))
    summary = json.loads(storage.read(summary_path))
    if summary["statuses"] != {"ok": expected_count} or summary["deleted"]:
        sys.exit(f"Expected {expected_count:,} scored images and no deletions, but the summary is: {summary}")
    return usage


def measure_incremental_runs(
    model: str, archive: GeneratedArchive, results: str, baseline_seconds: float
) -> tuple[float, float]:
    """Return the ratio of the run time to listing time plus `baseline_seconds`, and the peak driver memory in GB."""
    initial_key_count = archive.key_count
    usages = []
    for _ in range(REPEAT_COUNT):
        archive.extend_to(archive.key_count + NEW_IMAGE_COUNT)
        usages.append(run_score(model, archive.location, results, NEW_IMAGE_COUNT))
    listing_seconds = measure_listing_seconds(archive.location)
    durations = [usage.seconds for usage in usages]
    median_seconds = statistics.median(durations)
    time_ratio = median_seconds / (listing_seconds + baseline_seconds)
    driver_gb = max(usage.driver_gb for usage in usages)
    print(
        f"{initial_key_count:,} keys, incremental run: {median_seconds:.1f} s "
        f"({min(durations):.1f} to {max(durations):.1f}), plain listing {listing_seconds:.1f} s, "
        f"ratio {time_ratio:.2f} (target {MAX_TIME_RATIO}), driver {driver_gb:.3f} GB"
    )
    return time_ratio, driver_gb


def check_memory_growth(title: str, driver_gb: list[float]) -> bool:
    """`driver_gb` has one value per archive size."""
    if not driver_gb:
        return True
    print(f"driver growth, {title}: {driver_gb[-1] / driver_gb[0] - 1:.1%} (target {MAX_MEMORY_GROWTH - 1:.0%})")
    return driver_gb[-1] < min(MAX_DRIVER_GB, MAX_MEMORY_GROWTH * driver_gb[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("work", type=storage.resolve)
    parser.add_argument("--keys", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--per-folder", dest="keys_per_directory", type=int, default=10_000)
    parser.add_argument("--made-up-rows", dest="use_synthetic_rows", action="store_true")
    arguments = parser.parse_args()
    model = arguments.model
    images = encode_crops(model, arguments.images)

    baseline_archive = GeneratedArchive(f"{arguments.work}/baseline", images, arguments.keys_per_directory)
    baseline_archive.extend_to(NEW_IMAGE_COUNT)
    baseline_seconds = statistics.median(
        run_score(
            model, baseline_archive.location, f"{arguments.work}/baseline-results-{index}", NEW_IMAGE_COUNT
        ).seconds
        for index in range(REPEAT_COUNT)
    )
    print(f"{NEW_IMAGE_COUNT:,} images in a new archive: {baseline_seconds:.1f} s")

    archive = GeneratedArchive(f"{arguments.work}/archive", images, arguments.keys_per_directory)
    first_run_gb = []
    incremental_gb = []
    time_ratios = []
    for key_count in arguments.keys:
        archive.extend_to(key_count)
        results = f"{arguments.work}/results-{key_count}"
        if arguments.use_synthetic_rows:
            write_synthetic_results(model, archive.location, results)
        else:
            usage = run_score(model, archive.location, results, key_count)
            first_run_gb.append(usage.driver_gb)
            print(f"{key_count:,} keys, first run: {usage.seconds:.0f} s, driver {usage.driver_gb:.3f} GB")
        time_ratio, driver_gb = measure_incremental_runs(model, archive, results, baseline_seconds)
        time_ratios.append(time_ratio)
        incremental_gb.append(driver_gb)
        with tempfile.TemporaryDirectory() as directory:
            usage = run_command(*DEFECTRAY_COMMAND, "results", results, "--out", f"{directory}/rows.parquet")
        print(f"{key_count:,} keys, results: {usage.seconds:.1f} s, {usage.driver_gb:.2f} GB")

    checks = [
        time_ratios[-1] <= MAX_TIME_RATIO,
        check_memory_growth("first run", first_run_gb),
        check_memory_growth("incremental run", incremental_gb),
    ]
    if not all(checks):
        sys.exit(1)


if __name__ == "__main__":
    main()
