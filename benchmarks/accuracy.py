"""Cross-validate the default models: train on all folds but one, and test on the remaining fold.

    python benchmarks/accuracy.py DATA --work DIR [--only NAME ...] [--folds N ...] [--seeds N ...] [--peers PYTHON] ...

DATA contains magnetic_tile/labels.csv and kolektor_sdd/labels.csv, with columns image, label, mask, group and fold.
severstal/labels.csv and MVTec AD's directory mvtec_screw have one split instead of folds.
All experiments together take hours on two cores; completed ones are cached in DIR. PYTHON is the interpreter of an
environment with this project, anomalib and segmentation-models-pytorch, and enables the peer baselines.
Other options are passed to `train`.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from defectray.core.labels import UNKNOWN
from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample, get_class_names
from defectray.data.shapes import make_box
from defectray.imaging.morphology import dilate
from experiments import Fold, Metrics, print_metrics, read_fold, run_experiment, run_peer_experiment

ACCURACY_METRICS = ("image_auroc", "recall", "false_reject_rate", "false_pass_rate", "macro_f1", "located", "box_iou")
COST_METRICS = ("train_seconds", "train_peak_gb", "milliseconds")
MAGNETIC_TILE = "magnetic_tile/labels.csv"
KOLEKTOR = "kolektor_sdd/labels.csv"
SEVERSTAL = "severstal/labels.csv"
SCREW = "mvtec_screw"

type SampleTransform = Callable[[list[Sample], int], list[Sample]]  # takes the training samples and the seed


def keep_all_samples(samples: list[Sample], seed: int) -> list[Sample]:
    return samples


def keep_good_samples(samples: list[Sample], seed: int) -> list[Sample]:
    return [sample for sample in samples if sample.is_good]


def keep_two_parts_per_class(samples: list[Sample], seed: int) -> list[Sample]:
    """Subsample the defect classes only."""
    rng = np.random.default_rng(seed)
    selected: set[tuple[str, str]] = set()
    for label in get_class_names(samples)[1:]:
        groups = rng.permutation(sorted({sample.group for sample in samples if sample.label == label}))
        selected |= {(label, str(group)) for group in groups[:2]}
    return [sample for sample in samples if sample.is_good or (sample.label, sample.group) in selected]


def remove_masks(samples: list[Sample], seed: int) -> list[Sample]:
    return [replace(sample, mask="") for sample in samples]


def convert_masks_to_boxes(samples: list[Sample], seed: int) -> list[Sample]:
    return [_convert_mask_to_boxes(sample) for sample in samples]


def _convert_mask_to_boxes(sample: Sample) -> Sample:
    _, mask = load_pixels_and_mask(sample)
    if mask is None:
        return replace(sample, mask="")
    _, _, component_stats, _ = cv2.connectedComponentsWithStats(dilate(mask, 3).view(np.uint8))
    boxes = tuple(make_box((x, y, x + width, y + height)) for x, y, width, height, _ in component_stats[1:])
    return replace(sample, mask="", shapes=boxes)


@dataclass(frozen=True)
class Experiment:
    dataset: str
    transform: SampleTransform = keep_all_samples
    seed_count: int = 1
    train_options: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()  # keys of `PEER_COMMANDS`
    held_out_class: str | None = None  # removed from the training samples


# Each has its script and arguments. SECONDS stands for defectray's training time on the same fold.
PEER_COMMANDS = {
    "patchcore": ("patchcore.py",),
    "dinomaly": ("anomalib_networks.py", "dinomaly", "SECONDS"),
    "supersimplenet": ("anomalib_networks.py", "supersimplenet", "SECONDS"),
    "unet": ("unet.py", "SECONDS"),
    "resnet": ("fine_tuning.py",),
}
_GOOD_ONLY_PEERS = ("patchcore", "dinomaly", "supersimplenet")
_SUPERVISED_PEERS = ("supersimplenet", "unet", "resnet")
_OVERSAMPLE = ("--balance=oversample",)
EXPERIMENTS = {
    "tiles": Experiment(MAGNETIC_TILE, peers=_SUPERVISED_PEERS),
    "tiles-oversample": Experiment(MAGNETIC_TILE, train_options=_OVERSAMPLE),
    "tiles-boxes": Experiment(MAGNETIC_TILE, convert_masks_to_boxes),
    "tiles-no-masks": Experiment(MAGNETIC_TILE, remove_masks),
    "tiles-good-only": Experiment(MAGNETIC_TILE, keep_good_samples, peers=_GOOD_ONLY_PEERS),
    "tiles-unknown": Experiment(MAGNETIC_TILE, held_out_class="crack"),
    "tiles-few-poisson": Experiment(MAGNETIC_TILE, keep_two_parts_per_class, seed_count=3),
    "tiles-few-oversample": Experiment(
        MAGNETIC_TILE, keep_two_parts_per_class, seed_count=3, train_options=_OVERSAMPLE
    ),
    "kolektor": Experiment(KOLEKTOR, peers=_SUPERVISED_PEERS),
    "kolektor-good-only": Experiment(KOLEKTOR, keep_good_samples, peers=_GOOD_ONLY_PEERS),
    "severstal": Experiment(SEVERSTAL, peers=_SUPERVISED_PEERS),
    "severstal-unknown": Experiment(SEVERSTAL, held_out_class="class4"),
    "screw": Experiment(SCREW, peers=_GOOD_ONLY_PEERS),
}


def get_class_metrics(metrics: Metrics, label: str) -> Metrics:
    labels, counts = metrics["confusion_matrix"].values()
    predicted_counts = dict(zip(labels, counts[labels.index(label)], strict=True))
    unknown_fraction = predicted_counts.get(UNKNOWN, 0) / sum(predicted_counts.values())
    return {"called_unknown": unknown_fraction, **metrics["per_class"][label]}


def cross_validate(name: str, arguments: argparse.Namespace, extra_options: list[str]) -> None:
    experiment = EXPERIMENTS[name]
    work_directory = arguments.work.resolve()
    fold_indices = arguments.folds if experiment.dataset in (MAGNETIC_TILE, KOLEKTOR) else [0]
    folds = {index: read_fold(arguments.data / experiment.dataset, index) for index in fold_indices}

    runs = []
    peer_runs = {peer: [] for peer in experiment.peers if arguments.peers and peer in arguments.only_peers}
    for (fold_index, fold), seed in product(folds.items(), arguments.seeds or range(experiment.seed_count)):
        directory = work_directory / "".join([name, *extra_options]) / f"{fold_index}-{seed}"
        training_samples = [sample for sample in fold.train if experiment.held_out_class not in sample.labels]
        transformed_fold = Fold(experiment.transform(training_samples, seed), fold.test)
        options = [f"--seed={seed}", *experiment.train_options, *extra_options]
        runs.append(run_experiment(directory, transformed_fold, *options))
        for peer, metrics in peer_runs.items():
            command = [runs[-1]["train_seconds"] if word == "SECONDS" else word for word in PEER_COMMANDS[peer]]
            metrics.append(run_peer_experiment(directory / peer, transformed_fold, arguments.peers, *command))
    print_metrics(name, runs, *ACCURACY_METRICS, *COST_METRICS)
    for peer, metrics in peer_runs.items():
        print_metrics(f"  {peer}", metrics, *ACCURACY_METRICS, *COST_METRICS, "steps")
    if label := experiment.held_out_class:
        class_runs = [get_class_metrics(metrics, label) for metrics in runs]
        print_metrics(f"  {label}", class_runs, "images", "auroc", "rejected", "passed", "called_unknown")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--folds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--peers")
    parser.add_argument("--only-peers", nargs="+", choices=PEER_COMMANDS, default=list(PEER_COMMANDS))
    arguments, extra_options = parser.parse_known_args()
    for name in arguments.only:
        cross_validate(name, arguments, extra_options)


if __name__ == "__main__":
    main()
