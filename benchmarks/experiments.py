"""Train through the command line, then evaluate on held-out samples. Metrics are cached in the work directory."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import defectray
from defectray import storage
from defectray.core.errors import UnreadableError
from defectray.data.dataset import read_samples
from defectray.data.readers.table import write_table
from defectray.data.sample import Sample
from defectray.distributed.jobs.evaluation import attach_overlap, compute_evaluation_metrics
from defectray.distributed.scoring.file_processing import ScoringResult
from defectray.imaging.decode import decode_image
from defectray.inference.artifact import load_package, save_package
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.predictor import predict_batch, preprocess_pixels
from defectray.storage.entry import FileEntry
from measure import DEFECTRAY_COMMAND, PEERS_DIRECTORY, run_command

type Metrics = dict[str, Any]  # a JSON object whose keys differ between models and peers

METRICS_FILE = "figures.json"
_TRAINING_COST_FILE = "cost.json"


class Fold(NamedTuple):
    train: list[Sample]
    test: list[Sample]


def read_fold(location: str | Path, fold_index: int) -> Fold:
    """The test samples are the rows whose `fold` column equals `fold_index`, or else the data's own test split."""

    def is_test(sample: Sample) -> bool:
        return sample.extra["fold"] == str(fold_index) if "fold" in sample.extra else sample.split == "test"

    samples = read_samples(location)
    train = [replace(sample, split="train") for sample in samples if not is_test(sample)]
    return Fold(train, [sample for sample in samples if is_test(sample)])


def load_or_compute[Value](cache_path: Path, compute: Callable[[], Value]) -> Value:
    """Cache the result of `compute` as JSON."""
    if not cache_path.exists():
        storage.write(str(cache_path), json.dumps(compute()).encode())
    return json.loads(cache_path.read_text())


def run_experiment(directory: Path, fold: Fold, *train_options: str) -> Metrics:
    labels_path = directory / "train.csv"
    model_directory = directory / "model"

    def train_model() -> Metrics:
        write_table(str(labels_path), fold.train)
        arguments = ["train", labels_path, "--out", model_directory, *train_options]
        usage = run_command(*DEFECTRAY_COMMAND, *arguments, track_memory=True)
        return {"train_seconds": usage.seconds, "train_peak_gb": usage.peak_gb}

    training_cost = load_or_compute(directory / _TRAINING_COST_FILE, train_model)
    metrics = load_or_compute(directory / METRICS_FILE, lambda: evaluate_model(model_directory, fold.test))
    return training_cost | metrics


def run_peer_experiment(directory: Path, fold: Fold, python: str, script: str, *arguments: object) -> Metrics:
    """Run `script` from peers/ with the interpreter `python`."""
    metrics_path = directory / METRICS_FILE
    if not metrics_path.exists():
        train_path = directory / "train.csv"
        test_path = directory / "test.csv"
        write_table(str(train_path), fold.train)
        write_table(str(test_path), fold.test)
        run_command(python, PEERS_DIRECTORY / script, train_path, test_path, metrics_path, *arguments)
    return json.loads(metrics_path.read_text())


def run_ablation(directory: Path, base_directory: Path, fold: Fold, **settings: object) -> Metrics:
    """Override inference-time `settings` of the model in `base_directory`, then recalibrate and evaluate it."""
    model_directory = directory / "model"
    if not model_directory.exists():
        package = load_package(base_directory / "model")
        artifact = replace(package.artifact, settings={**package.artifact.settings, **settings})
        save_package(replace(package, artifact=artifact), str(directory / "uncalibrated"))
        defectray.calibrate(directory / "uncalibrated", base_directory / "train.csv", model_directory)
    return load_or_compute(directory / METRICS_FILE, lambda: evaluate_model(model_directory, fold.test))


def evaluate_model(model_directory: Path, samples: list[Sample]) -> Metrics:
    """The metrics of `evaluate`, plus `milliseconds`: the median single-thread latency, excluding decoding."""
    package = load_package(model_directory)
    artifact = package.artifact
    backend = create_reference_backend(artifact, threads=1)
    results = []
    latencies = []
    for sample in samples:
        pixels = decode_image(storage.read(sample.image))
        start_time = time.perf_counter()
        try:
            (detection,) = predict_batch(artifact, backend, [preprocess_pixels(artifact, pixels)])
            latencies.append(time.perf_counter() - start_time)
        except UnreadableError:
            detection = None
        height, width = pixels.shape[:2]
        result = ScoringResult(FileEntry(sample.image, 0, 0, ""), backend.name, detection, None, height, width)
        results.append(attach_overlap(result, sample))
    metrics = compute_evaluation_metrics(
        samples, results, package.calibration.threshold, package.calibration.review_threshold
    )
    return {**metrics, "milliseconds": 1000 * np.median(latencies)}


def print_metrics(title: str, runs: Sequence[Metrics], *metric_names: str) -> None:
    """Print each metric's mean and range over `runs`, and in brackets the 95% confidence interval of each run."""
    summaries = []
    for name in metric_names:
        values = [metrics[name] for metrics in runs if metrics.get(name) is not None]
        if values:
            intervals = filter(None, (metrics.get("intervals", {}).get(name) for metrics in runs))
            interval_text = "".join(f" [{low:.3g}, {high:.3g}]" for low, high in intervals)
            summaries.append(f"{name} {np.mean(values):.3g}{format_range(values)}{interval_text}")
    print(f"{title}: {', '.join(summaries)}", flush=True)


def format_range(values: Sequence[float]) -> str:
    return f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
