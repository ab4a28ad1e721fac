"""The `calibrate` job: give a trained model new thresholds, new drift baselines and a product check."""

import math
from copy import deepcopy
from dataclasses import replace

from defectray import storage
from defectray.core.errors import InputError, check_rate
from defectray.core.labels import GOOD
from defectray.data.dataset import read_dataset
from defectray.data.metadata import ImageMetadata
from defectray.data.parsed_dataset import ReadOptions
from defectray.data.sample import Sample
from defectray.data.sampling import shuffle_samples
from defectray.data.validation import require_usable
from defectray.distributed.jobs.calibration import calibrate_and_test
from defectray.distributed.jobs.dataset_scan import map_samples, scan_valid_dataset
from defectray.distributed.jobs.inherited_splits import get_splits_by_group
from defectray.distributed.session import ray_session
from defectray.evaluation.calibration import DEFAULT_REVIEW_RATE
from defectray.inference.artifact import MANIFEST_FILE, ModelPackage, load_package, save_package
from defectray.training.region_labels import restrict_to_region


def run_recalibration(
    model: storage.Location,
    data: storage.Location,
    read_options: ReadOptions,
    output_directory: str,
    false_reject_rate: float | None,
    review_rate: float | None = None,
    threshold: float | None = None,
) -> ModelPackage:
    """Calibrate `model` on `data` and save it. A rate that is None keeps the model's value."""
    if threshold is not None and false_reject_rate is not None:
        raise InputError("--threshold and --false-reject-rate both set the threshold. Pass only one of them.")
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold cannot be {threshold}. Pass a finite score.")
    original = load_package(model)
    if false_reject_rate is None:
        false_reject_rate = original.calibration.false_reject_rate
    check_rate("--false-reject-rate", false_reject_rate)
    if review_rate is None:
        review_rate = original.calibration.review_rate or DEFAULT_REVIEW_RATE
    check_rate("--review-rate", review_rate)
    if GOOD not in original.artifact.classes:
        raise InputError(f"{model} was trained without good images, so it has no threshold. Retrain with good images.")

    dataset = read_dataset(data, read_options)
    dataset.samples = [sample for sample in dataset.samples if not (sample.synthetic or sample.feedback)]
    require_usable(dataset, needs_classes=False, needs_good=True)

    has_manifest = storage.is_file(storage.join(output_directory, MANIFEST_FILE))
    existing = load_package(output_directory) if has_manifest else None
    if storage.is_file(output_directory) or (existing and existing.artifact.id != original.artifact.id):
        raise _build_output_conflict_error(output_directory)

    with ray_session():
        samples, metadata = scan_valid_dataset(dataset, needs_classes=False, needs_good=True)
        samples = _assign_splits(samples, metadata, original)
        if region := original.artifact.preprocessing.region_of_interest:
            samples, metadata = restrict_to_region(samples, metadata, region, map_samples)
        samples = shuffle_samples(samples, metadata, original.provenance["options"]["seed"])
        out_of_fold_scores = _get_out_of_fold_scores(samples, metadata, original)
        if not out_of_fold_scores and not any(sample.split == "val" and sample.is_good for sample in samples):
            raise InputError(
                f"Every good image in {data} shows a part that trained the model or is kept for its test. "
                "Pass the model's validation parts, or new parts."
            )
        package = calibrate_and_test(
            original.artifact,
            samples,
            false_reject_rate,
            out_of_fold_scores,
            check_optimizations=False,
            review_rate=review_rate,
            threshold=threshold,
        )

    if existing and (existing.calibration, existing.artifact.product_check) != (
        package.calibration,
        package.artifact.product_check,
    ):
        raise _build_output_conflict_error(output_directory)
    package = replace(package, provenance=deepcopy(original.provenance), fold_weights=original.fold_weights)
    _record_validation_samples(package, samples, metadata)
    save_package(package, output_directory)
    return package


def _build_output_conflict_error(output_directory: str) -> InputError:
    return InputError(f"{output_directory} holds another model or threshold. Choose another --out, or delete it.")


def _assign_splits(samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage) -> list[Sample]:
    """Give each part the split that it had in training. A new part goes to `val`, unless the data marks it `test`."""
    splits_by_group = {sample.group.casefold(): "test" for sample in samples if sample.split == "test"}
    splits_by_group |= get_splits_by_group(samples, metadata, package)
    return [replace(sample, split=splits_by_group.get(sample.group.casefold(), "val")) for sample in samples]


def _get_out_of_fold_scores(
    samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage
) -> dict[Sample, float]:
    scores_by_digest = package.provenance.get("cross_fitted_scores", {})
    digests = {sample: metadata[sample.image].digest for sample in samples}
    return {sample: scores_by_digest[digest] for sample, digest in digests.items() if digest in scores_by_digest}


def _record_validation_samples(
    package: ModelPackage, samples: list[Sample], metadata: dict[str, ImageMetadata]
) -> None:
    """Add the validation samples to the provenance of `package`, in place, so that `evaluate` excludes them."""
    validation_samples = [sample for sample in samples if sample.split == "val"]
    record = package.provenance["splits"]["val"]
    record["groups"] = sorted({*record["groups"], *(sample.group for sample in validation_samples)})
    record["sha256"] = sorted({*record["sha256"], *(metadata[sample.image].digest for sample in validation_samples)})
