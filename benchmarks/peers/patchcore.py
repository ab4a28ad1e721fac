"""anomalib's default PatchCore, without its trainer. It needs the peers' environment.

    python benchmarks/peers/patchcore.py TRAIN.csv TEST.csv OUT.json

Its coreset selection takes hours on a CPU, at a constant cost per iteration. The first iterations are timed and the
total is extrapolated. The memory bank is then selected by defectray's faster implementation of the same greedy
algorithm, on anomalib's random projection. It is cached beside OUT.json.
"""

import sys
import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore
from anomalib.models.components.sampling import k_center_greedy
from timed_training import write_metrics

from defectray.data.dataset import read_samples
from defectray.data.sample import Sample
from defectray.training.coreset import select_coreset

_TIMED_ITERATION_COUNT = 200
_BATCH_SIZE = 8


class TruncatedLoop:
    """Replaces `tqdm` in anomalib's coreset loop, to stop it early and extrapolate the remaining time."""

    def __init__(self) -> None:
        self.remaining_seconds: float | None = None

    def __call__(self, iterations: range, **tqdm_options: object) -> Iterator[int]:
        start_time = time.perf_counter()
        yield from iterations[:_TIMED_ITERATION_COUNT]
        elapsed = time.perf_counter() - start_time
        self.remaining_seconds = elapsed * max(len(iterations) / _TIMED_ITERATION_COUNT - 1, 0)


def load_batches(module: Patchcore, samples: list[Sample]) -> Iterator[torch.Tensor]:
    for batch_samples in batched(samples, _BATCH_SIZE, strict=False):
        images = (read_image(sample.image, as_tensor=True) for sample in batch_samples)
        yield torch.stack([module.pre_processor.transform(image) for image in images])


def fit_memory_bank(module: Patchcore, samples: list[Sample]) -> float:
    """Return the extrapolated fit time in seconds."""
    start_time = time.perf_counter()
    model = module.model.train()
    for batch in load_batches(module, samples):
        model(batch)
    embeddings = torch.vstack(model.embedding_store)
    loop = TruncatedLoop()
    k_center_greedy.tqdm = loop
    sampler = k_center_greedy.KCenterGreedy(embeddings, module.coreset_sampling_ratio)
    sampler.select_coreset_idxs()
    if loop.remaining_seconds is None:
        raise RuntimeError("anomalib's coreset loop did not call `tqdm`, so its time cannot be extrapolated.")
    fit_seconds = time.perf_counter() - start_time + loop.remaining_seconds
    model.memory_bank = embeddings[select_coreset(sampler.features.numpy(), sampler.coreset_size)]
    return fit_seconds


@torch.no_grad()
def main(train_path: str, test_path: str, output_path: str) -> None:
    good_samples = [sample for sample in read_samples(train_path) if sample.is_good]
    test_samples = read_samples(test_path)
    module = Patchcore()
    bank_path = Path(output_path).with_name("bank.pt")
    if not bank_path.exists():
        torch.save((fit_memory_bank(module, good_samples), module.model.memory_bank), bank_path)
    train_seconds, module.model.memory_bank = torch.load(bank_path)

    start_time = time.perf_counter()
    model = module.model.eval()
    scores = torch.cat([model(batch).pred_score for batch in load_batches(module, test_samples)])
    rate = len(test_samples) / (time.perf_counter() - start_time)
    write_metrics(output_path, test_samples, scores.tolist(), train_seconds=train_seconds, images_per_second=rate)


if __name__ == "__main__":
    main(*sys.argv[1:])
