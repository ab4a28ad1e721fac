"""Load training batches onto a device, with optional prefetching worker processes."""

import multiprocessing
from collections.abc import Callable, Iterator

import cv2
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset


class _StepDataset[BatchType](Dataset[BatchType]):
    def __init__(self, sample_batch: Callable[[int], BatchType]) -> None:
        self._sample_batch = sample_batch

    def __getitem__(self, index: int) -> BatchType:
        return self._sample_batch(index)


def load_batches[BatchType](
    device: torch.device, sample_batch: Callable[[int], BatchType], steps: range, worker_count: int
) -> Iterator[BatchType]:
    """Yield `sample_batch(step)` for each step in order, with its tensors on `device`."""
    if "fork" not in multiprocessing.get_all_start_methods():
        worker_count = 0
    cv2.setNumThreads(1)  # before forking: a child process would wait forever for OpenCV's thread pool
    loader = DataLoader(
        _StepDataset(sample_batch),
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if worker_count else None,  # shares the examples without pickling them
    )
    for batch in loader:
        yield tree_map(lambda tensor: tensor.to(device, non_blocking=True), batch)
