"""Score labeled images on Ray and compute their metrics. The `evaluate` and calibration jobs share these steps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from defectray.core.decisions import REVIEW
from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.progress import Progress
from defectray.data.loading import load_sample
from defectray.data.metadata import ImageMetadata
from defectray.data.sample import Sample
from defectray.distributed import executor
from defectray.distributed.scoring.file_processing import ScoringResult
from defectray.distributed.scoring.stages import add_scoring_stages
from defectray.evaluation.localization import compute_localization_metrics, compute_overlap, compute_recall_by_size
from defectray.evaluation.metrics import compute_metrics
from defectray.evaluation.schema import EvaluationMetrics
from defectray.inference.artifact import ModelArtifact, ModelPackage
from defectray.inference.manifest import SplitRecord
from defectray.inference.predictor import UNSCORED, Prediction
from defectray.inference.rules import Rules, predict_with_rules
from defectray.storage.entry import FileEntry

_MAX_SAMPLES_PER_BATCH = 32


def score_samples(artifact: ModelArtifact, samples: list[Sample], device: str) -> list[ScoringResult]:
    """Return one result per sample, in order. Any failure other than `out_of_range` raises `InputError`."""
    # Only the path of each entry is used.
    batches = (
        ([FileEntry(sample.image, 0, 0.0, "") for sample in batch], batch)
        for batch in executor.split_into_batches(samples, _MAX_SAMPLES_PER_BATCH)
    )
    progress = Progress("Scoring", "images", len(samples))
    pipeline = add_scoring_stages(executor.create_dataset(batches), [artifact], device, _attach_overlaps)
    results_by_path: dict[str, ScoringResult] = {}
    for batch_results in executor.iterate_results(pipeline):
        results_by_path |= {result.entry.path: result for result in batch_results}
        progress.advance(len(batch_results))
    for path, result in results_by_path.items():
        if result.error and result.error.status != "out_of_range":
            raise InputError(f"Cannot score {path}: {result.error}")
    return [results_by_path[sample.image] for sample in samples]


def attach_overlap(result: ScoringResult, sample: Sample) -> ScoringResult:
    """Replace the anomaly map, which would fill the driver's memory, with its overlap with the sample's mask."""
    detection = result.detection
    if detection is None:
        return result
    is_on_first_page = (detection.regions[0].get("page") or 1) == 1  # masks annotate only that page
    mask = _load_ground_truth_mask(sample, result) if is_on_first_page else None
    overlap = None if mask is None else compute_overlap(detection.anomaly_map, detection.regions[0], mask)
    # A 2 x 2 corner still distinguishes a spatial map from a classifier's single value.
    truncated_map = detection.anomaly_map[:2, :2].copy()
    return replace(result, detection=replace(detection, anomaly_map=truncated_map), overlap=overlap)


def compute_evaluation_metrics(
    samples: list[Sample],
    results: list[ScoringResult],
    threshold: float,
    review_threshold: float | None = None,
    rules: Rules | None = None,
) -> EvaluationMetrics:
    """An unscored image never passes, so it counts as rejected and ranks above all scored images.

    `rules` change the decisions, but not the scores that the ranking metrics use.
    """
    if review_threshold is None:
        review_threshold = threshold
    max_score = max((result.detection.score for result in results if result.detection), default=0.0)
    scores = [result.detection.score if result.detection else max_score + 1 for result in results]
    predictions = [predict_result(result, threshold, review_threshold, rules)[0] for result in results]
    predicted_labels = [prediction.label if prediction else UNSCORED for prediction in predictions]
    is_rejected = [label != GOOD for label in predicted_labels]
    is_reviewed = [prediction is not None and prediction.decision == REVIEW for prediction in predictions]
    # For an image with several classes, a prediction of any of them is correct.
    true_labels = [
        predicted_label if predicted_label in sample.labels else sample.label
        for sample, predicted_label in zip(samples, predicted_labels, strict=True)
    ]
    part_ids = [sample.group.casefold() or sample.image for sample in samples]
    defect_pixel_counts = [result.overlap.defect_pixel_count if result.overlap else 0 for result in results]
    spatial_overlaps = {
        index: result.overlap
        for index, result in enumerate(results)
        if result.overlap and result.detection and result.detection.anomaly_map.size > 1
    }
    return {
        "threshold": threshold,
        "review_threshold": review_threshold,
        "parts": len(set(part_ids)),
        "unscored": predicted_labels.count(UNSCORED),
        **compute_metrics(true_labels, predicted_labels, scores, part_ids, is_reviewed),
        **compute_localization_metrics(
            list(spatial_overlaps.values()), [is_rejected[index] for index in spatial_overlaps]
        ),
        "recall_by_size": compute_recall_by_size(defect_pixel_counts, is_rejected),
    }


def predict_result(
    result: ScoringResult, threshold: float, review_threshold: float, rules: Rules | None
) -> tuple[Prediction | None, str | None]:
    """Return the prediction, or None for an unscored image, and the deciding rule."""
    if result.detection is None:
        return None, None
    height = result.height or 1
    width = result.width or 1
    return predict_with_rules(result.detection, height, width, threshold, review_threshold, rules)


def find_seen_samples(
    samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage, splits: Sequence[str]
) -> set[Sample]:
    """Return the samples whose content or part is in one of `splits` of the data that `package` was built from."""
    return find_recorded_samples(samples, metadata, [package.provenance["splits"][split] for split in splits])


def find_recorded_samples(
    samples: list[Sample], metadata: dict[str, ImageMetadata], split_records: Sequence[SplitRecord]
) -> set[Sample]:
    seen_digests = {digest for record in split_records for digest in record["sha256"]}
    identical_samples = {sample for sample in samples if metadata[sample.image].digest in seen_digests}
    seen_groups = {group.casefold() for record in split_records for group in record["groups"]}
    seen_groups |= {sample.group.casefold() for sample in identical_samples if sample.group}
    return identical_samples | {sample for sample in samples if sample.group.casefold() in seen_groups}


def _attach_overlaps(results: Iterable[ScoringResult], samples: Sequence[Sample]) -> list[ScoringResult]:
    samples_by_path = {sample.image: sample for sample in samples}
    return [attach_overlap(result, samples_by_path[result.entry.path]) for result in results]


def _load_ground_truth_mask(sample: Sample, result: ScoringResult) -> np.ndarray | None:
    """Return the union of the sample's class masks, or None for a defect that has only a label."""
    if sample.is_good:
        return np.zeros((result.height or 1, result.width or 1), bool)
    if not sample.is_localized:
        return None
    class_masks = list(load_sample(sample).class_masks.values())
    return np.logical_or.reduce(class_masks) if class_masks else None
