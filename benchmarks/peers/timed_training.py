"""A training loop with a time limit, so that a peer gets as long as defectray took, and the peers' metrics."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from defectray.data.sample import Sample
from defectray.evaluation.metrics import compute_metrics

_WARMUP_FRACTION = 0.05


def train_for_duration(
    seconds: float, optimizer: torch.optim.Optimizer, compute_loss: Callable[[int], torch.Tensor], max_norm: float
) -> int:
    """Apply warm-up and cosine decay over `seconds`, and return the step count. `compute_loss` takes the step."""
    peak_rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    start_time = time.perf_counter()
    step = 0
    while (progress := (time.perf_counter() - start_time) / seconds) < 1:
        factor = min(progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = peak_rate * factor
        optimizer.zero_grad()
        compute_loss(step).backward()
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        step += 1
    return step


def write_metrics(path: str, samples: Sequence[Sample], scores: Sequence[float], **costs: float) -> None:
    """The peers set no threshold for a false-reject rate, so only the AUROC is comparable."""
    labels = [sample.label for sample in samples]
    metrics = compute_metrics(labels, labels, scores, [sample.group or sample.image for sample in samples])
    intervals = {"image_auroc": metrics["intervals"]["image_auroc"]}
    Path(path).write_text(json.dumps({"image_auroc": metrics["image_auroc"], "intervals": intervals, **costs}))
