"""Check and time every GPU code path on generated images, against Ray's recipe and single-process upper bounds.

    python benchmarks/gpu.py [--only training scoring models] [--small 60000] [--large 6000] [--steps 500]

Exits with a non-zero status if there is no GPU or a check fails. --device cpu tests the script itself.
On a machine without network access, set DEFECTRAY_WEIGHTS to the directory of pretrained weights.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import pyarrow.parquet as pq
import torch

import defectray
from defectray.data import demo_data
from defectray.distributed.session import ray_session
from defectray.inference.artifact import load_package
from defectray.inference.backends.torch_backend import restore_model
from defectray.inference.parity import TOLERANCE
from defectray.inference.predictor import preprocess_file
from defectray.models.defect_map import DefectMap
from defectray.models.registry import ARCHITECTURES
from defectray.training.examples import make_example
from defectray.training.methods.segmentation import SupervisedSegmentation
from defectray.training.samplers import Batch
from measure import DEFECTRAY_COMMAND, PEERS_DIRECTORY, compute_throughput, run_command

_UNIQUE_IMAGE_COUNT = 100
_MIN_TEST_AUROC = 0.95


@dataclass
class Context:
    work_directory: Path
    arguments: argparse.Namespace

    @property
    def use_gpu(self) -> bool:
        return self.arguments.device == "gpu"

    @property
    def torch_device(self) -> str:
        return "cuda" if self.use_gpu else "cpu"

    @cached_property
    def labels_path(self) -> str:
        return demo_data.write_labeled_dataset(f"{self.work_directory}/data", good_parts=60, parts_per_defect=8)

    @cached_property
    def model_directory(self) -> Path:
        return self.train_model(steps=self.arguments.steps)

    def train_model(self, **options: Any) -> Path:
        summary = defectray.train(self.labels_path, self.create_output_path(), device=self.arguments.device, **options)
        return Path(summary.out)

    def create_output_path(self) -> Path:
        """Return a path that does not exist yet."""
        return Path(tempfile.mkdtemp(dir=self.work_directory), "out")

    def write_archive(self, image_count: int, scale: int) -> Path:
        """Write JPEGs of 416 x 320 pixels times `scale`. Most files are hard links to the first few."""
        directory = self.create_output_path()
        directory.mkdir()
        for index in range(image_count):
            path = directory / f"{index}.jpg"
            if index >= _UNIQUE_IMAGE_COUNT:
                os.link(directory / f"{index % _UNIQUE_IMAGE_COUNT}.jpg", path)
                continue
            views, _ = demo_data.draw_part("good" if index % 4 else "pit", 10_000 + index)
            pixels = cv2.resize(np.tile(views[0][..., 0], (2, 2)), None, fx=scale, fy=scale)
            noise = np.random.default_rng(index).normal(0, 2, pixels.shape)
            cv2.imwrite(str(path), cv2.convertScaleAbs(pixels + noise))
        return directory

    def measure_calls_per_second(self, function: Callable[[], object]) -> float:
        self._call_repeatedly(function, duration_seconds=1)  # warm-up
        start_time = time.perf_counter()
        call_count = self._call_repeatedly(function, duration_seconds=3)
        return call_count / (time.perf_counter() - start_time)

    def _call_repeatedly(self, function: Callable[[], object], duration_seconds: float) -> int:
        call_count = 0
        deadline = time.perf_counter() + duration_seconds
        while time.perf_counter() < deadline:
            function()
            call_count += 1
        if self.use_gpu:
            torch.cuda.synchronize()
        return call_count


def check_cpu_parity(model_directory: Path, results_directory: Path) -> None:
    table = pq.read_table(results_directory / "scores").sort_by("path")
    table = table.take(np.linspace(0, len(table) - 1, _UNIQUE_IMAGE_COUNT).astype(int))
    detector = defectray.load(model_directory)
    expected_scores = np.array([detector.predict(path).score for path in table["path"].to_pylist()])
    max_difference = np.abs(table["score"].to_numpy() - expected_scores).max()
    score_deviation = load_package(model_directory).artifact.score_deviation or expected_scores.std()
    tolerance = max(TOLERANCE * score_deviation, 1e-3)
    print(f"  {table['runtime'][0]}: max score difference {max_difference:.4f}, tolerance {tolerance:.4f}")
    if not max_difference <= tolerance:  # also true for NaN
        sys.exit(f"Scores differ from the CPU's by {max_difference:.4f}, which exceeds {tolerance:.4f}.")


def benchmark_training(context: Context) -> None:
    step_count = context.arguments.steps
    model_directories = [context.model_directory]
    if torch.cuda.device_count() > 1:
        model_directories.append(context.train_model(steps=step_count, workers=2))
    for model_directory in model_directories:
        metrics = load_package(model_directory).test_metrics
        auroc = metrics["image_auroc"] if metrics else None
        if auroc is None:
            sys.exit(f"{model_directory} has no test AUROC.")
        print(f"test AUROC {auroc:.3f}")
        if auroc < _MIN_TEST_AUROC:
            sys.exit(f"The test AUROC of {auroc:.3f} is below {_MIN_TEST_AUROC}.")

    # The difference between two run lengths cancels the fixed costs.
    short_run_seconds = _time_training(context, step_count // 5)
    long_run_seconds = _time_training(context, step_count // 5 + step_count)
    step_rate = step_count / (long_run_seconds - short_run_seconds)
    baseline_rate = _measure_baseline_step_rate(context)
    print(
        f"training steps/s, plain loop (0.8): {step_rate:.1f} / {baseline_rate:.1f} = {step_rate / baseline_rate:.2f}"
    )


def _time_training(context: Context, step_count: int) -> float:
    start_time = time.perf_counter()
    context.train_model(steps=step_count, balance="oversample", workers=1)
    return time.perf_counter() - start_time


def _measure_baseline_step_rate(context: Context) -> float:
    """Steps per second of a plain loop over one batch that is already on the device."""
    model = restore_model(load_package(context.model_directory).artifact)
    members = model.to(context.torch_device).channels_last().get_members()
    examples = []
    for seed in range(16):
        class_index = seed % 2
        views, mask = demo_data.draw_part("pit" if class_index else "good", seed)
        examples.append(make_example(views[0], class_index, mask if class_index else None, False))
    method = SupervisedSegmentation(cast(DefectMap, members[0]), examples, seed=0, balance_classes=True)
    method.set_training_mode()
    batch_size = 64 if context.use_gpu else 16
    batch = Batch(*(tensor.to(context.torch_device) for tensor in method.sample_batch(0, batch_size, 0)))
    optimizer = method.create_optimizer()

    def run_step() -> None:
        with torch.autocast(context.torch_device, torch.float16, enabled=context.use_gpu):
            loss = method.compute_loss(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return context.measure_calls_per_second(run_step) / len(members)


def benchmark_scoring(context: Context) -> None:
    devices = ("gpu", "gpu-decode") if context.use_gpu else ("cpu",)
    if context.use_gpu and find_spec("torchcodec") is None:
        print("gpu-decode is not measured, because torchcodec is not installed.")
        devices = ("gpu",)
    for name, image_count, scale in (("small", context.arguments.small, 1), ("5 MP", context.arguments.large, 6)):
        archive = context.write_archive(image_count, scale)
        decode_rate, forward_rate = _measure_upper_bounds(context, archive)
        recipe_output = context.create_output_path()
        usage = run_command(sys.executable, PEERS_DIRECTORY / "ray_recipe.py", archive, recipe_output)
        recipe_rate = compute_throughput(usage, recipe_output).steady_state
        print(f"{name} images/s: recipe {recipe_rate:,.0f}, decode {decode_rate:,.0f}, forward {forward_rate:,.0f}")
        for device in devices:
            results = context.create_output_path()
            arguments = ["score", context.model_directory, archive, "--out", results, "--device", device]
            usage = run_command(*DEFECTRAY_COMMAND, *arguments)
            rate = compute_throughput(usage, results / "scores").steady_state
            efficiency = rate / min(decode_rate, forward_rate)
            print(f"  {device}: {rate:,.0f}; recipe (5) {rate / recipe_rate:.1f}; upper bound (0.7) {efficiency:.2f}")
            check_cpu_parity(context.model_directory, results)


def _measure_upper_bounds(context: Context, archive: Path) -> tuple[float, float]:
    """Images per second of decoding alone, and of the forward pass alone."""
    artifact = load_package(context.model_directory).artifact
    files = [path.read_bytes() for path in sorted(archive.iterdir())[:64]]
    preprocess = partial(preprocess_file, artifact)
    cv2.setNumThreads(1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        decode_batch_rate = context.measure_calls_per_second(lambda: list(pool.map(preprocess, files)))

    dtype = torch.float16 if artifact.half_precision and context.use_gpu else torch.float32
    model = restore_model(artifact).to(context.torch_device, dtype).channels_last()
    pixels = torch.tensor(np.stack([preprocess(data).pixels for data in files]), device=context.torch_device)
    brightness = pixels.float().mean((1, 2, 3))
    with torch.inference_mode():
        forward_batch_rate = context.measure_calls_per_second(lambda: model(pixels, brightness))
    return len(files) * decode_batch_rate, len(files) * forward_batch_rate


def check_architectures(context: Context) -> None:
    archive = context.write_archive(_UNIQUE_IMAGE_COUNT, scale=1)
    with ray_session():
        for architecture in ARCHITECTURES:
            print(architecture)
            model_directory = context.train_model(model=architecture, steps=8)
            results = context.create_output_path()
            defectray.score(model_directory, archive, results)
            check_cpu_parity(model_directory, results)


BENCHMARKS = {"training": benchmark_training, "scoring": benchmark_scoring, "models": check_architectures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--small", type=int, default=60_000)
    parser.add_argument("--large", type=int, default=6000)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    arguments = parser.parse_args()
    if arguments.device == "gpu":
        if not torch.cuda.is_available():
            sys.exit("No CUDA device is available. Pass --device cpu to test the script without one.")
        print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPUs, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as work_directory:
        context = Context(Path(work_directory), arguments)
        for name in arguments.only:
            BENCHMARKS[name](context)


if __name__ == "__main__":
    main()
