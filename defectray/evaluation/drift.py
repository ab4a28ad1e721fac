"""Detect drift: compare the median score and statistics of a run's passed images with those at calibration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MIN_DRIFT_IMAGES = 30
_RESAMPLE_COUNT = 200
_SIGNIFICANCE_LEVEL = 0.001  # per metric and run
_MIN_SHIFT_IN_SPREADS = 0.5  # a smaller shift is within the normal variation between images
_MIN_SHIFT_IN_SPREADS_WITH_DEFECTS = 3.0  # for a population that includes defective images
_MEDIAN_ERROR_FACTOR = 1.25  # the standard error of a normal sample's median, relative to that of its mean


@dataclass(frozen=True)
class DriftMetric:
    """A shift below either minimum is not drift, however small the baseline's spread is."""

    likely_cause: str
    min_relative_shift: float = 0.0  # a fraction of the baseline's median
    min_absolute_shift: float = 0.0


# The keys are stored names: they are columns of the results, and keys of the manifest's baselines.
DRIFT_METRICS = {
    "score": DriftMetric("the product or its images have changed"),
    "brightness": DriftMetric("a lamp or the exposure has changed", min_relative_shift=0.03),
    "contrast": DriftMetric("the light has changed, or the lens is dirty", min_relative_shift=0.05),
    "sharpness": DriftMetric("the focus or the gain has changed", min_relative_shift=0.05),
    "centre_x": DriftMetric("the camera or the parts have shifted", min_absolute_shift=0.005),
    "centre_y": DriftMetric("the camera or the parts have shifted", min_absolute_shift=0.005),
}


@dataclass(frozen=True)
class Baseline:
    """The distribution of one metric over the good images at calibration."""

    median: float
    spread: float  # the interquartile range, scaled to a normal distribution's standard deviation
    margin: float  # the half-width of the median's confidence interval
    images: int


@dataclass(frozen=True)
class Medians:
    values: dict[str, float]  # of each of `DRIFT_METRICS`
    image_count: int


@dataclass(frozen=True)
class Drift:
    calibration: float  # the median at calibration
    run: float  # the median in this run
    allowed: float  # the largest absolute difference that is not drift
    drifted: bool


def compute_baseline(values: Sequence[float], part_ids: Sequence[str]) -> Baseline:
    """Bootstrap the median over parts rather than images, because the views of one part are correlated."""
    from scipy import stats

    value_array = np.asarray(values, float)
    _, part_indices = np.unique(part_ids, return_inverse=True)
    part_count = part_indices.max() + 1
    rng = np.random.default_rng(0)
    part_weights = rng.multinomial(part_count, np.full(part_count, 1 / part_count), _RESAMPLE_COUNT)
    resampled_medians = [np.median(np.repeat(value_array, weights[part_indices])) for weights in part_weights]

    spread = float(stats.iqr(value_array, scale="normal"))
    bootstrap_error = float(np.std(resampled_medians))
    analytic_error = _MEDIAN_ERROR_FACTOR * spread / math.sqrt(len(value_array))
    critical_value = float(stats.t.isf(_SIGNIFICANCE_LEVEL / 2, df=max(part_count - 1, 1)))
    return Baseline(
        median=float(np.median(value_array)),
        spread=spread,
        margin=max(bootstrap_error, analytic_error) * critical_value,
        images=len(value_array),
    )


def compute_run_drift(baselines: Mapping[str, Baseline], passed: Medians, scored: Medians) -> dict[str, Drift]:
    """The baselines describe good images, so compare them with the passed images.

    A camera fault can leave too few of those. The image statistics of all scored images are then checked for a shift
    that is too large to be caused by defects.
    """
    if passed.image_count >= MIN_DRIFT_IMAGES:
        return compute_drift(baselines, passed.values, passed.image_count)
    statistic_baselines = {name: baseline for name, baseline in baselines.items() if name != "score"}
    return compute_drift(statistic_baselines, scored.values, scored.image_count, _MIN_SHIFT_IN_SPREADS_WITH_DEFECTS)


def compute_drift(
    baselines: Mapping[str, Baseline],
    run_medians: Mapping[str, float],
    image_count: int,
    min_shift_in_spreads: float = _MIN_SHIFT_IN_SPREADS,
) -> dict[str, Drift]:
    """Compare each baseline with the run's median. The result is empty if `image_count` < `MIN_DRIFT_IMAGES`."""
    if image_count < MIN_DRIFT_IMAGES:
        return {}
    drifts = {}
    for name, baseline in baselines.items():
        metric = DRIFT_METRICS[name]
        sampling_margin = baseline.margin * math.sqrt(1 + baseline.images / image_count)
        allowed_shift = max(
            sampling_margin,
            min_shift_in_spreads * baseline.spread,
            metric.min_relative_shift * baseline.median,
            metric.min_absolute_shift,
        )
        drifts[name] = Drift(
            calibration=baseline.median,
            run=run_medians[name],
            allowed=allowed_shift,
            drifted=abs(run_medians[name] - baseline.median) > allowed_shift,
        )
    return drifts


def format_drift_warnings(drifts: Mapping[str, Drift]) -> list[str]:
    return [
        f"Drift: the median {name} is {drift.run:.3g}, against {drift.calibration:.3g} at calibration. "
        f"Check whether {DRIFT_METRICS[name].likely_cause}."
        for name, drift in drifts.items()
        if drift.drifted
    ]
