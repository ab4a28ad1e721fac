"""Measure `audit` on data without a `group` column: train/test leakage, and run time against dataset size.

    python benchmarks/auditing.py LABELS.csv [--sizes 10000 100000]

LABELS.csv needs a ground-truth `group` column. The large datasets are generated: textured surfaces, each at two
exposures. Exits with status 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from defectray import storage
from defectray.data.dataset import read_samples
from defectray.data.parsed_dataset import ParsedDataset
from defectray.data.splits import split_by_part
from defectray.distributed.jobs.dataset_scan import scan_dataset
from defectray.distributed.session import ray_session
from measure import DEFECTRAY_COMMAND, run_command

SEED_COUNT = 20
MAX_LEAKAGE = 0.1
MAX_TIME_PER_IMAGE_RATIO = 1.25


def measure_leakage(labels_path: str) -> list[float]:
    """For each seed, the fraction of test images whose ground-truth part also occurs in the training split."""
    samples = read_samples(labels_path)
    true_parts = {sample.image: sample.group for sample in samples}
    ungrouped_samples = [replace(sample, group="", split="") for sample in samples]
    with ray_session():
        scan = scan_dataset(ParsedDataset("table", ungrouped_samples))
    inferred_parts = {sample.group for sample in scan.samples}
    print(f"{len(set(true_parts.values()))} true parts, {len(inferred_parts)} inferred")

    digests = {image: metadata.digest for image, metadata in scan.metadata.items()}
    fractions = []
    for seed in range(SEED_COUNT):
        split_samples = split_by_part(scan.samples, digests, seed)
        train_parts = {true_parts[sample.image] for sample in split_samples if sample.split == "train"}
        is_leaked = [true_parts[sample.image] in train_parts for sample in split_samples if sample.split == "test"]
        fractions.append(float(np.mean(is_leaked)))
    return fractions


def write_part_images(directory: str, part_index: int) -> None:
    rng = np.random.default_rng(part_index)
    shading = cv2.resize(rng.normal(0, 15, (4, 4)), (140, 140))
    texture = cv2.blur(rng.normal(0, 20, (140, 140)), (3, 3))
    surface = 100 + shading + texture
    label = "good" if part_index % 20 else "stain"
    for view in "ab":
        top, left = rng.integers(0, 12, 2)
        pixels = cv2.convertScaleAbs(surface[top : top + 128, left : left + 128] * rng.uniform(0.6, 1.4))
        path = f"{directory}/{label}/{part_index // 1000}/{part_index}{view}.jpg"
        storage.write(path, cv2.imencode(".jpg", pixels)[1].tobytes())


def measure_seconds_per_image(work_directory: str, image_count: int) -> float:
    data_directory = f"{work_directory}/data"
    output_directory = Path(work_directory, str(image_count))
    part_count = image_count // 2
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_part_images, data_directory), range(part_count), chunksize=500))
    usage = run_command(*DEFECTRAY_COMMAND, "audit", data_directory, "--out", output_directory)
    report = json.loads((output_directory / "audit.json").read_text())
    matched_pair_count = sum(_has_both_views(paths) for paths in report["lookalikes"])
    print(
        f"{report['images']:,} images: {usage.seconds:.0f} s, driver {usage.driver_gb:.2f} GB, "
        f"{report['parts']:,} parts inferred of {part_count:,}, pair recall {2 * matched_pair_count / image_count:.1%}"
    )
    return usage.seconds / image_count


def _has_both_views(paths: list[str]) -> bool:
    parts = {path[: -len("a.jpg")] for path in paths}
    return len(parts) < len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()

    leakage = measure_leakage(arguments.table)
    print(
        f"leakage: {leakage[0]:.1%} at seed 0; over {SEED_COUNT} seeds, "
        f"mean {np.mean(leakage):.1%}, max {max(leakage):.1%}"
    )
    with tempfile.TemporaryDirectory() as work_directory:
        seconds_per_image = [measure_seconds_per_image(work_directory, size) for size in arguments.sizes]
    time_ratio = seconds_per_image[-1] / seconds_per_image[0]
    print(f"time per image, largest / smallest dataset: {time_ratio:.2f} (target {MAX_TIME_PER_IMAGE_RATIO})")
    if max(leakage) >= MAX_LEAKAGE or time_ratio > MAX_TIME_PER_IMAGE_RATIO:
        sys.exit(1)


if __name__ == "__main__":
    main()
