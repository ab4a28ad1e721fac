"""Test each paper's main claim on public datasets.

    python benchmarks/papers.py DATA --work DIR [--only CLAIM ...] [--folds 0 1 2]

DATA contains magnetic_tile/labels.csv and kolektor_sdd/labels.csv, each with a `fold` column, and neu_det.
Completed experiments are cached in DIR.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from sklearn.model_selection import StratifiedGroupKFold
from threadpoolctl import threadpool_limits

import defectray
from aligned_parts import DEFECT_CLASSES, write_faces
from defectray.core.labels import GOOD
from defectray.data.dataset import read_samples
from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample, get_class_names
from defectray.imaging.preprocess import Preprocessing
from defectray.models.layers.softmax_regression import SoftmaxRegression
from defectray.synthesis.criminisi import inpaint_with_exemplars
from defectray.training.softmax_regression import fit_softmax_regression
from experiments import Fold, Metrics, print_metrics, read_fold, run_ablation, run_experiment

CLASSIFICATION_METRICS = ("accuracy", "macro_f1", "milliseconds", "train_seconds")
DETECTION_METRICS = ("image_auroc", "recall", "false_reject_rate", "pixel_auroc", "located", *CLASSIFICATION_METRICS)
_DESTIN_FEATURE_COUNT = 63
_DESTIN_IMAGE_SIZE = 128

type FoldLoader = Callable[[int], Fold]


@dataclass
class Context:
    data_directory: Path
    work_directory: Path
    fold_indices: list[int]

    def cross_validate(self, name: str, load_fold: FoldLoader, metric_names: tuple[str, ...], *options: str) -> None:
        runs = [
            run_experiment(self._get_directory(name, index), load_fold(index), *options) for index in self.fold_indices
        ]
        print_metrics(name, runs, *metric_names)

    def cross_validate_ablation(self, name: str, base_name: str, load_fold: FoldLoader, **settings: object) -> None:
        runs = []
        for index in self.fold_indices:
            base_directory = self._get_directory(base_name, index)
            runs.append(run_ablation(self._get_directory(name, index), base_directory, load_fold(index), **settings))
        print_metrics(name, runs, *DETECTION_METRICS)

    def _get_directory(self, name: str, fold_index: int) -> Path:
        return self.work_directory / name / str(fold_index)

    def load_magnetic_tile(self, fold_index: int) -> Fold:
        return read_fold(self.data_directory / "magnetic_tile/labels.csv", fold_index)

    def load_kolektor_good_only(self, fold_index: int) -> Fold:
        fold = read_fold(self.data_directory / "kolektor_sdd/labels.csv", fold_index)
        return Fold([sample for sample in fold.train if sample.is_good], fold.test)

    def generate_faces(self, fold_index: int) -> Fold:
        directory = str(self.work_directory / "faces")
        seed = 1000 * fold_index
        train = [replace(sample, split="train") for sample in write_faces(directory, [GOOD] * 120, seed)]
        test = write_faces(directory, [GOOD] * 60 + list(DEFECT_CLASSES) * 15, seed + 500)
        return Fold(train, test)

    def load_neu(self, fold_index: int) -> Fold:
        """NEU's crops overlap, so the folds are grouped by the near-duplicates that `audit` finds."""
        labels_path = self.work_directory / "neu/labels.csv"
        if not labels_path.exists():
            defectray.audit(self.data_directory / "neu_det", labels_path.parent)
        samples = read_samples(labels_path)
        labels = [sample.label for sample in samples]
        groups = [sample.group for sample in samples]
        folds = list(StratifiedGroupKFold(3, shuffle=True, random_state=0).split(labels, labels, groups))
        train_indices, test_indices = folds[fold_index]
        train = [replace(samples[index], split="train") for index in train_indices]
        return Fold(train, [samples[index] for index in test_indices])


def benchmark_inpainting(context: Context) -> None:
    """Single-thread time for the Magnetic Tile defects of 15,000 to 25,000 pixels."""
    samples = [
        sample for sample in read_samples(context.data_directory / "magnetic_tile/labels.csv") if not sample.is_good
    ]
    runs = []
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        for pixels, mask in map(load_pixels_and_mask, samples):
            if mask is not None and 15_000 <= mask.sum() <= 25_000:
                start_time = time.perf_counter()
                inpaint_with_exemplars(pixels, mask)
                runs.append({"pixels": mask.sum(), "seconds": time.perf_counter() - start_time})
    print_metrics(f"criminisi, {len(runs)} defects", runs, "pixels", "seconds")


def benchmark_attention_cnn(context: Context) -> None:
    context.cross_validate("attention-cnn", context.load_neu, CLASSIFICATION_METRICS, "--model=attention-cnn")


def compare_balancing_methods(context: Context) -> None:
    for method in ("poisson", "oversample", "undersample"):
        options = ["--model=attention-cnn", f"--balance={method}"]
        context.cross_validate(f"attention-cnn-{method}", context.load_magnetic_tile, DETECTION_METRICS, *options)


def ablate_cbam(context: Context) -> None:
    for name, variant in (("vgg13-cbam-03", 3), ("vgg13-plain", 0)):
        options = ["--model=vgg13-cbam", f"--set=variant={variant}"]
        context.cross_validate(name, context.load_neu, CLASSIFICATION_METRICS, *options)


def ablate_stages(context: Context) -> None:
    context.cross_validate("unet-softmax", context.load_magnetic_tile, DETECTION_METRICS, "--model=unet-softmax")
    for stage in ("unet", "softmax"):
        context.cross_validate_ablation(f"{stage}-alone", "unet-softmax", context.load_magnetic_tile, stages=stage)


def ablate_prior(context: Context) -> None:
    for dataset, load_fold in (("faces", context.generate_faces), ("kolektor", context.load_kolektor_good_only)):
        name = f"patch-svdd-{dataset}"
        context.cross_validate(name, load_fold, DETECTION_METRICS, "--model=patch-svdd")
        context.cross_validate_ablation(f"{name}-no-prior", name, load_fold, prior=False)


def compare_destin_with_pca(context: Context) -> None:
    context.cross_validate("destin", context.load_neu, CLASSIFICATION_METRICS, "--model=destin")
    options = ["--model=destin", f"--set=states={_DESTIN_FEATURE_COUNT}"]
    context.cross_validate("destin-larger", context.load_neu, CLASSIFICATION_METRICS, *options)
    runs = [_evaluate_pca(context.load_neu(index)) for index in context.fold_indices]
    print_metrics("pca", runs, *CLASSIFICATION_METRICS)


def _evaluate_pca(fold: Fold) -> Metrics:
    """Softmax regression on the pixels' principal components, with DeSTIN's sizes, rotations and flips."""
    classes = get_class_names(fold.train)
    train_images = _load_images(fold.train)
    views = [np.rot90(images, turns, (1, 2)) for images in (train_images, train_images[:, ::-1]) for turns in range(4)]
    features = np.concatenate(views).reshape(-1, _DESTIN_IMAGE_SIZE**2).astype(np.float32)
    class_indices = np.tile([classes.index(sample.label) for sample in fold.train], len(views))
    layer = SoftmaxRegression(_DESTIN_IMAGE_SIZE**2, len(classes))
    fit_softmax_regression(layer, features, class_indices, weight_decay=0.003, component_count=_DESTIN_FEATURE_COUNT)

    test_features = _load_images(fold.test).reshape(len(fold.test), -1)
    predictions = (test_features @ layer.weight.numpy().T + layer.bias.numpy()).argmax(1)
    is_correct = [classes[index] in sample.labels for index, sample in zip(predictions, fold.test, strict=True)]
    return {"accuracy": np.mean(is_correct)}


def _load_images(samples: list[Sample]) -> np.ndarray:
    """Return uint8 (N, H, W, 1)."""
    preprocess = Preprocessing(0, 1, shape=(_DESTIN_IMAGE_SIZE, _DESTIN_IMAGE_SIZE))
    return np.stack([preprocess(load_pixels_and_mask(sample)[0]) for sample in samples])


BENCHMARKS = {
    "repair": benchmark_inpainting,
    "attention": benchmark_attention_cnn,
    "fusion": compare_balancing_methods,
    "cbam": ablate_cbam,
    "stages": ablate_stages,
    "prior": ablate_prior,
    "interpolation": compare_destin_with_pca,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--folds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    context = Context(arguments.data.resolve(), arguments.work.resolve(), arguments.folds)
    for name in arguments.only:
        BENCHMARKS[name](context)


if __name__ == "__main__":
    main()
