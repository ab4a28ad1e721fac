"""Baseline measurements without Ray: the upper bound on scoring throughput, and the latency of single calls."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample
from defectray.imaging.morphology import dilate
from defectray.inference.artifact import load_package
from defectray.inference.backends.base import compute_maps
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.predictor import preprocess_file
from defectray.synthesis.defect import BLEND_DILATION, Defect, Surface, extract_defects
from defectray.synthesis.poisson import blend_gradients


def measure_baseline_throughput(model_directory: Path, paths: Sequence[Path], duration_seconds: float = 6) -> float:
    """Images per second for read, decode, resize and forward pass, with one process per core."""
    core_count = os.cpu_count() or 1
    measure_process = partial(_measure_process_throughput, model_directory, paths)
    with ProcessPoolExecutor(core_count, get_context("spawn")) as pool:
        return sum(pool.map(measure_process, [duration_seconds] * core_count))


def _measure_process_throughput(model_directory: Path, paths: Sequence[Path], duration_seconds: float) -> float:
    cv2.setNumThreads(1)
    artifact = load_package(model_directory).artifact
    backend = create_reference_backend(artifact, threads=1)
    image_count = 0
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < duration_seconds:
        image = preprocess_file(artifact, paths[image_count % len(paths)].read_bytes())
        compute_maps(artifact, backend, [image.pixels], [image.statistics.brightness])
        image_count += 1
    return image_count / elapsed


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    function()  # warm-up
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def measure_solver_seconds(samples: Sequence[Sample]) -> tuple[float, float]:
    """Single-thread time of the Poisson solver and of `cv2.seamlessClone`, as geometric means over the defects."""
    cv2.setNumThreads(1)
    durations = []
    with threadpool_limits(1):
        for pixels, mask in map(load_pixels_and_mask, samples):
            if mask is not None:
                durations += [_time_solvers(defect) for defect in extract_defects(Surface(pixels), mask)]
    solver_seconds, opencv_seconds = np.exp(np.log(durations).mean(0))
    return solver_seconds, opencv_seconds


def _time_solvers(defect: Defect) -> tuple[float, float]:
    """Blend `defect` into a flipped copy of its own crop."""
    region = dilate(defect.mask, BLEND_DILATION)
    background = defect.pixels[::-1].copy()
    solver_seconds = measure_median_seconds(partial(blend_gradients, defect.pixels, background, region), 3)

    padding = ((4, 4), (4, 4), (1, 1))  # `seamlessClone` needs a border and three channels
    source = np.pad(defect.pixels, padding, "edge")
    target = np.pad(background, padding, "edge")
    mask = np.pad(region, 4) * np.uint8(255)
    x, y, width, height = cv2.boundingRect(mask)
    center = (x + width // 2, y + height // 2)

    def blend_with_opencv() -> None:
        cv2.seamlessClone(source, target, mask.copy(), center, cv2.NORMAL_CLONE)  # it modifies the mask in place

    return solver_seconds, measure_median_seconds(blend_with_opencv, 3)
