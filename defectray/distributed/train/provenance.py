"""The record in `model.json` of how, and on which images, a model was trained."""

import hashlib
from datetime import UTC, datetime
from importlib import import_module

from defectray.data.metadata import ImageMetadata
from defectray.data.sample import SPLITS, Sample
from defectray.distributed.train.fitting import FitResult
from defectray.inference.manifest import Provenance, SplitRecord, TrainingOptionsRecord, serialize_region_of_interest
from defectray.training.config import TrainingConfig

_RECORDED_LIBRARIES = ("defectray", "cv2", "numpy", "onnxruntime", "ray", "timm", "torch")


def build_options_record(config: TrainingConfig) -> TrainingOptionsRecord:
    record: TrainingOptionsRecord = {
        "model": config.architecture,
        "recipe": config.recipe_name,
        "settings": config.settings.to_record(),
        "balance": config.balance,
        "steps": config.steps,
        "batch": config.batch_size,
        "image_size": config.image_size,
        "seed": config.seed,
    }
    if config.region_of_interest:
        record["region_of_interest"] = serialize_region_of_interest(config.region_of_interest)
    if config.initial_model_id:
        record["init"] = config.initial_model_id
    return record


def build_provenance(
    fingerprint: str, config: TrainingConfig, fit: FitResult, samples: list[Sample], metadata: dict[str, ImageMetadata]
) -> Provenance:
    scores_by_digest = {metadata[sample.image].digest: score for sample, score in fit.out_of_fold_scores.items()}
    provenance: Provenance = {
        "run": fingerprint,
        "options": build_options_record(config),
        "workers": {"count": fit.workers.count, "cpus": fit.workers.cpus, "use_gpu": fit.workers.use_gpu},
        "losses": fit.loss_curve,
        "cross_fitted_scores": scores_by_digest,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {name: str(import_module(name).__version__) for name in _RECORDED_LIBRARIES},
        "splits": {
            split: _build_split_record([sample for sample in samples if sample.split == split], metadata)
            for split in SPLITS
        },
    }
    if fit.fold_weights:
        provenance["folds"] = {
            "weights": hashlib.sha256(fit.fold_weights).hexdigest(),
            "held_out": [_build_split_record(fold_samples, metadata) for fold_samples in fit.held_out_samples],
        }
    return provenance


def add_initial_training_split(provenance: Provenance, initial: Provenance) -> Provenance:
    """Count the initial model's training images as trained on, even those that the new data omits."""
    training_record = _merge_split_records(provenance["splits"]["train"], initial["splits"]["train"])
    merged: Provenance = {**provenance, "splits": provenance["splits"] | {"train": training_record}}
    if folds := provenance.get("folds"):
        held_out = map(_merge_split_records, folds["held_out"], initial["folds"]["held_out"], strict=True)
        merged["folds"] = {"weights": folds["weights"], "held_out": list(held_out)}
    return merged


def _merge_split_records(first: SplitRecord, second: SplitRecord) -> SplitRecord:
    return {
        "groups": sorted({*first["groups"], *second["groups"]}),
        "sha256": sorted({*first["sha256"], *second["sha256"]}),
    }


def _build_split_record(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> SplitRecord:
    groups = {group for sample in samples for group in (sample.group, sample.source_group, sample.background_group)}
    digests = {metadata[sample.image].digest for sample in samples}
    return {"groups": sorted(groups - {""}), "sha256": sorted(digests)}
