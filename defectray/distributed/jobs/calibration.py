"""Compute a model's product check, thresholds, drift baselines and test metrics. `train` and `calibrate` share this."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from defectray.core.errors import UnreadableError
from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.data.image_bytes import read_image_bytes
from defectray.data.sample import Sample
from defectray.data.validation import require_good
from defectray.distributed.jobs.dataset_scan import map_samples
from defectray.distributed.jobs.evaluation import compute_evaluation_metrics, score_samples
from defectray.evaluation.calibration import DEFAULT_REVIEW_RATE, RATE_TOLERANCE, Calibration, calibrate_threshold
from defectray.evaluation.drift import DRIFT_METRICS, Baseline, compute_baseline
from defectray.imaging.decode import decode_image
from defectray.imaging.statistics import ImageStatistics
from defectray.inference.artifact import ModelArtifact, ModelPackage
from defectray.inference.parity import enable_optimizations
from defectray.inference.predictor import build_preprocessed_image, resize_pixels, resize_reduced_jpeg
from defectray.inference.product_check import ImageDescriptor, describe_image
from defectray.inference.product_check_fitting import compute_stained_features, extend_product_check, fit_product_check
from defectray.reports.mislabels import write_mislabel_report

_MAX_PARITY_CHECK_IMAGES = 48
_MAX_TRAINING_DEFECTS = 32  # scored for the threshold
_MAX_TRAINING_GOOD_IMAGES = 400  # used for the baselines


class _Measurement(NamedTuple):
    statistics: ImageStatistics
    descriptor: ImageDescriptor
    stained_features: np.ndarray


def calibrate_and_test(
    artifact: ModelArtifact,
    samples: list[Sample],
    false_reject_rate: float,
    out_of_fold_scores: dict[Sample, float],
    check_optimizations: bool = True,
    review_rate: float = DEFAULT_REVIEW_RATE,
    threshold: float | None = None,
    report_directory: str | None = None,
) -> ModelPackage:
    """Calibrate `artifact` on the validation split and evaluate it on the test split. The provenance is left empty.

    `out_of_fold_scores` has scores of training images, each from a model that was fitted without that image's part.
    With `check_optimizations`, the inference optimizations that pass the parity check are enabled first.
    `threshold` replaces the one for `false_reject_rate`.
    Good images that look mislabeled are listed in `report_directory`.
    """
    product_samples = [sample for sample in samples if not sample.synthetic and sample.split != "test"]
    measurements = _measure_images(artifact, product_samples)
    artifact = _add_product_check(artifact, measurements)
    samples = [sample for sample in samples if not (sample.synthetic or sample.feedback)]
    if check_optimizations and artifact.onnx_model:
        # Before scoring, so that the threshold is calibrated on the inference path that will run.
        artifact = _enable_optimizations(artifact, samples)

    training_samples = _filter_split(samples, "train")
    held_out_samples = [sample for sample in samples if sample.split != "train"]
    # The validation split may have no defects, so some training defects also bound the threshold from above.
    training_defects = [sample for sample in training_samples if not sample.is_good]
    scored_samples = held_out_samples + training_defects[:_MAX_TRAINING_DEFECTS]
    results = dict(zip(scored_samples, score_samples(artifact, scored_samples, "cpu"), strict=True))

    scores: dict[Sample, float] = {}
    statistics: dict[Sample, ImageStatistics] = {}
    for sample, result in results.items():
        if sample.split != "test" and result.detection and result.statistics:
            scores[sample] = result.detection.score
            statistics[sample] = result.statistics
    validation_scores = {sample: score for sample, score in scores.items() if sample.split == "val"}

    if GOOD in artifact.classes:
        # Image statistics do not depend on training, so good training images also count for their baselines.
        good_training_samples = [sample for sample in training_samples if sample.is_good]
        for sample in good_training_samples[:_MAX_TRAINING_GOOD_IMAGES]:
            if sample in measurements:
                statistics[sample] = measurements[sample].statistics
        good_scores = _filter_good(out_of_fold_scores | validation_scores)
        defect_scores = np.array([score for sample, score in scores.items() if not sample.is_good])
        calibration = _calibrate_thresholds(good_scores, defect_scores, false_reject_rate, review_rate, threshold)
        if report_directory:
            write_mislabel_report(report_directory, artifact, good_scores, calibration.threshold)
        baselines = _compute_baselines(_filter_good(validation_scores) or good_scores, _filter_good(statistics))
    else:
        # Without a good class all scores are positive, so a threshold of 0 rejects every image.
        calibration = Calibration(
            threshold=0.0, false_reject_rate=false_reject_rate, supported_rate=1.0, good_images=0, good_parts=0
        )
        baselines = _compute_baselines(validation_scores or scores, statistics)

    test_metrics = None
    if test_samples := _filter_split(samples, "test"):
        test_results = [results[sample] for sample in test_samples]
        test_metrics = compute_evaluation_metrics(
            test_samples, test_results, calibration.threshold, calibration.review_threshold
        )
    return ModelPackage(artifact, calibration, {}, test_metrics, baselines)


def _filter_split(samples: list[Sample], split: str) -> list[Sample]:
    return [sample for sample in samples if sample.split == split]


def _filter_good[Value](values: dict[Sample, Value]) -> dict[Sample, Value]:
    return {sample: value for sample, value in values.items() if sample.is_good}


def _enable_optimizations(artifact: ModelArtifact, samples: list[Sample]) -> ModelArtifact:
    parity_samples = _filter_split(samples, "val") or _filter_split(samples, "train")
    encoded_images = (read_image_bytes(sample.image) for sample in parity_samples[:_MAX_PARITY_CHECK_IMAGES])
    return enable_optimizations(artifact, encoded_images)


def _measure_images(artifact: ModelArtifact, samples: list[Sample]) -> dict[Sample, _Measurement]:
    """Measure the samples that are within the model's input range, whatever its product check says."""
    artifact = replace(artifact, weights=b"", onnx_model=b"", product_check=None)  # the tasks do not run the network

    def measure_sample(sample: Sample) -> _Measurement | None:
        data = read_image_bytes(sample.image)
        pixels = None
        try:
            # The measurements are compared with those of scored images, so they come from the same decoder.
            if artifact.reduced_decoding and (reduced := resize_reduced_jpeg(artifact.preprocessing, data)):
                resized, height, width = reduced
            else:
                pixels = decode_image(data)
                height, width = pixels.shape[:2]
                resized = resize_pixels(artifact.preprocessing, pixels)
            image = build_preprocessed_image(artifact, resized, height, width, decoded_pixels=pixels)
        except UnreadableError as error:
            if error.status != "out_of_range":
                raise
            return None
        return _Measurement(image.statistics, describe_image(resized, height, width), compute_stained_features(resized))

    measurements_by_path = map_samples("Measuring images", samples, measure_sample)
    return {sample: measurement for sample in samples if (measurement := measurements_by_path[sample.image])}


def _add_product_check(artifact: ModelArtifact, measurements: dict[Sample, _Measurement]) -> ModelArtifact:
    """Fit a product check, or extend the existing one to the measured images."""
    descriptors = [measurement.descriptor for measurement in measurements.values()]
    if not descriptors:
        return artifact
    if artifact.product_check is None:
        part_ids = [sample.group.casefold() for sample in measurements]
        stained_features = [measurement.stained_features for measurement in measurements.values()]
        return replace(artifact, product_check=fit_product_check(descriptors, part_ids, stained_features))
    check = extend_product_check(artifact.product_check, descriptors)
    if check != artifact.product_check:
        log.warning(
            "Some images differ in size, color or texture from those that the model knows. "
            "The calibrated model accepts such images too. If they show another product, train a model for it."
        )
    return replace(artifact, product_check=check)


def _apply_fixed_threshold(calibration: Calibration, good_scores: np.ndarray, threshold: float) -> Calibration:
    """Record the false-reject rate that `threshold` gives, by the rule of succession, which is never 0 or 1."""
    rate = float(np.count_nonzero(good_scores > threshold) + 1) / (len(good_scores) + 2)
    supported_rate = max(rate, 1 / (calibration.good_parts + 1))
    return replace(calibration, threshold=threshold, false_reject_rate=rate, supported_rate=supported_rate)


def _calibrate_thresholds(
    good_scores: dict[Sample, float],
    defect_scores: np.ndarray,
    false_reject_rate: float,
    review_rate: float,
    fixed_threshold: float | None,
) -> Calibration:
    require_good(list(good_scores), "Excluding images outside the model's input range, the validation split has")
    part_ids = [sample.group.casefold() for sample in good_scores]
    scores = np.array(list(good_scores.values()))
    if fixed_threshold is not None:
        # Both rates are `review_rate`, so that only `fixed_threshold` bounds the review threshold.
        calibration = calibrate_threshold(scores, part_ids, defect_scores, review_rate, review_rate)
        return _apply_fixed_threshold(calibration, scores, fixed_threshold)
    calibration = calibrate_threshold(scores, part_ids, defect_scores, false_reject_rate, review_rate)
    if calibration.supported_rate > false_reject_rate + RATE_TOLERANCE:
        log.warning(
            f"{calibration.good_parts:,} good parts support a false-reject rate of {calibration.supported_rate:.1%}, "
            f"so the threshold for {false_reject_rate:.1%} is an estimate. Add good parts to make it reliable."
        )
    return calibration


def _compute_baselines(scores: dict[Sample, float], statistics: dict[Sample, ImageStatistics]) -> dict[str, Baseline]:
    records = {sample: image_statistics.to_record() for sample, image_statistics in statistics.items()}
    baselines = {}
    for name in DRIFT_METRICS:
        values = scores if name == "score" else {sample: record[name] for sample, record in records.items()}
        part_ids = [sample.group.casefold() for sample in values]
        baselines[name] = compute_baseline(list(values.values()), part_ids)
    return baselines
