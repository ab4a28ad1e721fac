"""Compare each stage's speed with a baseline, on the same inputs and cores.

    python benchmarks/speed.py LABELS.csv MODEL --work DIR --peers PYTHON [--only NAME ...]

LABELS.csv is Magnetic Tile's, and MODEL was trained on its folds 1 and 2. PYTHON is the interpreter of an environment
with this project, anomalib and daft. Each benchmark runs --repeats times, alternating with its baseline, and is
cached in DIR. By default, those with a target run. `s3` needs a server: prefix the command with .ci/with-seaweedfs.
"""

import argparse
import os
import subprocess
import sys
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import boto3
import numpy as np

import defectray
import speed_targets
from baselines import measure_baseline_throughput, measure_median_seconds, measure_solver_seconds
from defectray import storage
from defectray.core.hashing import compute_fingerprint
from defectray.data.dataset import read_samples
from defectray.data.readers.table import write_table
from defectray.distributed.session import ray_session
from defectray.inference.artifact import load_package
from defectray.models.registry import ARCHITECTURES
from experiments import (
    format_range,
    load_or_compute,
    run_experiment,
    run_peer_experiment,
)
from measure import DEFECTRAY_COMMAND
from slow_s3 import add_s3_latency
from speed_context import DEFAULT_KIND, Comparisons, Context
from speed_inputs import ARCHIVE_SPECS

_STEP_COUNTS = (60, 150, 400, 1000, 2500)


def benchmark_scoring(context: Context) -> Comparisons:
    comparisons: Comparisons = {}
    preprocessing = load_package(context.model_directory).artifact.preprocessing
    for kind in context.kinds:
        archive = context.get_archive(kind)
        throughput = context.measure_throughput(archive)
        baseline_rate = measure_baseline_throughput(
            context.relax_input_checks(context.model_directory), sorted(archive.iterdir())
        )
        comparisons[f"{kind}, plain loop (0.85)"] = (throughput.steady_state, baseline_rate)

        smaller_archive = context.get_archive(kind, 0.4)
        spec = ARCHIVE_SPECS[kind]
        model_arguments = (context.model_directory, *preprocessing.get_output_shape(spec.height, spec.width))
        peer = context.measure_peer_throughput(sys.executable, "ray_recipe.py", smaller_archive, *model_arguments)
        comparisons[f"{kind}, same network, Ray's recipe (2)"] = (throughput.steady_state, peer.steady_state)
    return comparisons


def benchmark_s3(context: Context) -> Comparisons:
    comparisons: Comparisons = {}
    bucket = f"defectray-speed-{uuid.uuid4().hex[:8]}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    for kind in context.kinds:
        if "JPEG" not in kind:
            continue
        archive = context.get_archive(kind)
        s3_archive = f"s3://{bucket}/{archive.name}"
        for path in archive.iterdir():
            storage.write(f"{s3_archive}/{path.name}", path.read_bytes())
        with add_s3_latency(0.03):
            s3_rate = context.measure_throughput(s3_archive).steady_state
        disk_rate = context.measure_throughput(archive).steady_state
        comparisons[f"{kind}, S3 with 30 ms, against disk (0.9)"] = (s3_rate, disk_rate)
    storage.remove_directory(f"s3://{bucket}")
    return comparisons


def benchmark_worker_scaling(context: Context) -> Comparisons:
    with patch.dict(os.environ, RAY_OVERRIDE_RESOURCES='{"CPU": 1}'):
        one_worker = context.measure_throughput(context.get_archive(count_multiplier=0.4))
    with patch.dict(os.environ, RAY_OVERRIDE_RESOURCES='{"CPU": 2}'):
        two_workers = context.measure_throughput(context.get_archive())
    return {"two workers, against one (1.8)": (two_workers.steady_state, one_worker.steady_state)}


def benchmark_archive_scaling(context: Context) -> Comparisons:
    large_usage, _ = context.run_score(context.get_archive(count_multiplier=10), track_memory=True)
    default_usage, _ = context.run_score(context.get_archive(), track_memory=True)
    return {
        "ten times the images, seconds": (large_usage.seconds, default_usage.seconds),
        "ten times the images, peak_gb": (large_usage.peak_gb, default_usage.peak_gb),
        "ten times the images, driver_gb": (large_usage.driver_gb, default_usage.driver_gb),
    }


def benchmark_solver(context: Context) -> Comparisons:
    defect_samples = [sample for sample in read_samples(context.labels_path) if not sample.is_good]
    solver_seconds, opencv_seconds = measure_solver_seconds(defect_samples)
    return {"Poisson solves per second, seamlessClone (5)": (1 / solver_seconds, 1 / opencv_seconds)}


def benchmark_training(context: Context) -> Comparisons:
    """Time the shortest schedule that reaches the peer's AUROC."""
    peer = run_peer_experiment(context.reset_output_directory(), context.fold, sys.executable, "fine_tuning.py")
    for step_count in _STEP_COUNTS:
        metrics = run_experiment(context.reset_output_directory(), context.fold, f"--steps={step_count}")
        if metrics["image_auroc"] >= peer["image_auroc"]:
            break
    return {
        f"AUROC after {step_count} steps, ResNet-18": (metrics["image_auroc"], peer["image_auroc"]),
        "ResNet-18's seconds, against ours (4)": (peer["train_seconds"], metrics["train_seconds"]),
    }


def benchmark_latency(context: Context) -> Comparisons:
    predict = partial(
        defectray.load(context.relax_input_checks(context.model_directory)).predict, context.get_archive() / "0.jpg"
    )
    run_help = partial(subprocess.run, [*DEFECTRAY_COMMAND, "--help"], check=True, capture_output=True)
    return {
        "--help, seconds against the limit": (measure_median_seconds(run_help, 5), 0.3),
        "predict, seconds against the limit": (measure_median_seconds(predict, 50), 0.04),
    }


def benchmark_architectures(context: Context) -> Comparisons:
    """Eight training steps suffice, because speed is nearly independent of the weights."""
    labels_path = str(context.work_directory / "subset.csv")
    write_table(labels_path, context.fold.train[::12])
    with ray_session():
        for name in ARCHITECTURES:
            defectray.train(labels_path, context.work_directory / name, model=name, steps=8, balance="none")

    comparisons: Comparisons = {}
    for name in ARCHITECTURES:
        model_directory = context.relax_input_checks(context.work_directory / name)
        baseline_rate = measure_baseline_throughput(model_directory, sorted(context.get_archive().iterdir()), 3)
        # Size the archive for about 8 seconds of scoring.
        count_multiplier = round(baseline_rate * 8 / ARCHIVE_SPECS[DEFAULT_KIND].file_count, 2) + 0.05
        throughput = context.measure_throughput(context.get_archive(count_multiplier=count_multiplier), model_directory)
        comparisons[f"{name}, plain loop"] = (throughput.steady_state, baseline_rate)
    return comparisons


TARGET_BENCHMARKS: dict[str, Callable[[Context], Comparisons]] = {
    "release": speed_targets.benchmark_release,
    "balance": speed_targets.benchmark_balance,
    "daft": speed_targets.benchmark_daft,
    "recipe": speed_targets.benchmark_recipe,
    "patchcore": speed_targets.benchmark_good_only,
}
BENCHMARKS = TARGET_BENCHMARKS | {
    "scoring": benchmark_scoring,
    "s3": benchmark_s3,
    "workers": benchmark_worker_scaling,
    "growth": benchmark_archive_scaling,
    "solver": benchmark_solver,
    "training": benchmark_training,
    "calls": benchmark_latency,
    "models": benchmark_architectures,
}


def print_comparisons(runs: list[Comparisons]) -> None:
    """Print the medians over `runs`, and the range of each ratio."""
    titles = dict.fromkeys(title for comparisons in runs for title in comparisons)
    for title in titles:
        pairs = [comparisons[title] for comparisons in runs if title in comparisons]
        ratios = [numerator / denominator for numerator, denominator in pairs]
        numerator, denominator = np.median(pairs, 0)
        ratio_summary = f"{np.median(ratios):.3g}{format_range(ratios)}"
        print(f"{title}: {numerator:.4g} / {denominator:.4g} = {ratio_summary}", flush=True)


def resolve_path(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=resolve_path)
    parser.add_argument("model", type=resolve_path)
    parser.add_argument("--work", type=resolve_path, required=True)
    parser.add_argument("--peers", required=True)
    parser.add_argument("--fast-model", type=resolve_path, help="like MODEL, with --recipe fast")
    parser.add_argument("--release", type=resolve_path, help="a checkout of an earlier version")
    parser.add_argument("--release-model", type=resolve_path, help="a model that it opens; by default MODEL")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(TARGET_BENCHMARKS))
    parser.add_argument("--kinds", nargs="+", choices=ARCHIVE_SPECS, default=list(ARCHIVE_SPECS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every image count")
    arguments = parser.parse_args()
    context = Context(
        labels_path=arguments.labels,
        model_directory=arguments.model,
        work_directory=arguments.work,
        peer_python=arguments.peers,
        kinds=arguments.kinds,
        scale=arguments.scale,
        fast_model_directory=arguments.fast_model,
        release_directory=arguments.release,
        release_model_directory=arguments.release_model or arguments.model,
    )
    options_id = compute_fingerprint(repr(context))
    for name in arguments.only:
        runs = []
        for repeat_index in range(arguments.repeats):
            cache_path = context.work_directory / f"{name}-{options_id}-{repeat_index}.json"
            runs.append(load_or_compute(cache_path, partial(BENCHMARKS[name], context)))
        print_comparisons(runs)


if __name__ == "__main__":
    main()
