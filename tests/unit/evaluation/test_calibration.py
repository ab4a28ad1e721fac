import numpy as np
import pytest

from defectray.evaluation.calibration import Calibration, calibrate_threshold, find_suspected_mislabels


@pytest.mark.parametrize(
    ("part_count", "view_count", "requested_rate"), [(300, 1, 0.01), (60, 6, 0.05), (25, 6, 0.01), (100, 6, 0.01)]
)
def test_the_false_reject_rate_holds_on_new_parts(part_count, view_count, requested_rate):
    rng = np.random.default_rng(0)

    def draw_scores(part_count):
        part_means = rng.normal(size=(part_count, 1))
        return (part_means + rng.normal(0, 0.3, (part_count, view_count))).ravel()

    new_scores = draw_scores(20_000)
    part_ids = np.arange(part_count).repeat(view_count)
    observed_rates = []
    for _ in range(300):
        calibration = calibrate_threshold(draw_scores(part_count), part_ids, np.array([]), requested_rate)
        observed_rates.append(np.mean(new_scores > calibration.threshold))
    assert requested_rate / 3 < np.mean(observed_rates) < requested_rate * 1.3


@pytest.mark.parametrize(
    ("defect_scores", "expected_threshold"),
    [pytest.param([10.0, 10.0, 20.0], 9, id="separated"), pytest.param([3.0, 7.0], 8, id="overlapping")],
)
def test_with_too_few_parts_the_threshold_rises_by_at_most_half_the_gap(defect_scores, expected_threshold):
    calibration = calibrate_threshold(np.arange(9.0), np.arange(9), np.array(defect_scores), false_reject_rate=0.01)
    assert calibration.supported_rate == pytest.approx(0.1)
    assert calibration.threshold == expected_threshold


NO_DEFECTS = np.array([])
TAIL_TRANSFORMS = {"normal": lambda values: values, "lognormal": np.exp}


def draw_normal_scores(rng, part_count, view_count, correlation):
    """Return standard normal scores, with `correlation` between the views of a part."""
    part_means = rng.normal(0, correlation**0.5, (part_count, 1))
    return (part_means + rng.normal(0, (1 - correlation) ** 0.5, (part_count, view_count))).ravel()


@pytest.mark.parametrize("tail", TAIL_TRANSFORMS)
@pytest.mark.parametrize("mislabeled_fraction", [0, 0.005, 0.01])
@pytest.mark.parametrize(
    ("part_count", "view_count", "correlation"),
    [(100, 1, 0), (25, 6, 0.9), (30, 35, 0.2), (30, 35, 0.7), (500, 2, 0.5)],
)
def test_both_rates_hold_with_mislabeled_images(part_count, view_count, correlation, mislabeled_fraction, tail):
    rng = np.random.default_rng(0)
    transform = TAIL_TRANSFORMS[tail]
    new_scores = transform(rng.normal(size=20_000))
    part_ids = np.arange(part_count).repeat(view_count)
    observed_rates = []
    for _ in range(40):
        scores = draw_normal_scores(rng, part_count, view_count, correlation)
        is_mislabeled = rng.random(len(scores)) < mislabeled_fraction
        scores[is_mislabeled] = rng.normal(4, 1, is_mislabeled.sum())
        calibration = calibrate_threshold(transform(scores), part_ids, NO_DEFECTS, 0.01)
        observed_rates.append(np.mean(new_scores[:, None] > [calibration.threshold, calibration.review_threshold], 0))
    reject_rate, review_rate = np.mean(observed_rates, axis=0)
    assert 0.003 < reject_rate < 0.02
    assert 0.03 < review_rate < 0.07


@pytest.mark.parametrize(("part_count", "view_count", "outlier_count"), [(30, 35, 1), (30, 35, 35), (50, 1, 2)])
def test_outliers_do_not_set_the_threshold_and_are_listed(part_count, view_count, outlier_count):
    rng = np.random.default_rng(0)
    scores = draw_normal_scores(rng, part_count, view_count, correlation=0.2)
    part_ids = np.arange(part_count).repeat(view_count)
    threshold = calibrate_threshold(scores, part_ids, NO_DEFECTS, 0.01).threshold
    assert find_suspected_mislabels(scores, part_ids, threshold) == []

    scores[:outlier_count] = 50 - np.arange(outlier_count) / 10
    threshold = calibrate_threshold(scores, part_ids, NO_DEFECTS, 0.01).threshold
    assert threshold < 5
    assert find_suspected_mislabels(scores, part_ids, threshold) == list(range(outlier_count))


@pytest.mark.parametrize("image_count", [1, 2, 10, 30, 100])
@pytest.mark.parametrize("view_count", [1, 5, 100])
def test_separated_defects_are_rejected_with_any_sample_size(image_count, view_count):
    rng = np.random.default_rng(image_count)
    part_ids = np.arange(image_count) // view_count
    for _ in range(20):
        scores = rng.exponential(size=image_count)
        defect_scores = scores.max() + rng.uniform(1, 2, 20)
        calibration = calibrate_threshold(scores, part_ids, defect_scores, 0.01)
        assert np.median(scores) <= calibration.review_threshold <= calibration.threshold < defect_scores.min()


def test_identical_good_scores_pass():
    calibration = calibrate_threshold(np.full(50, -3.0), np.arange(50), NO_DEFECTS, 0.01)
    assert calibration.threshold == calibration.review_threshold == -3
    assert find_suspected_mislabels(np.full(50, -3.0), np.arange(50), -3) == []


def test_the_review_threshold_is_never_above_the_threshold():
    calibration = calibrate_threshold(np.arange(100.0), np.arange(100), NO_DEFECTS, 0.1, review_rate=0.05)
    assert calibration.review_threshold == calibration.threshold
    assert Calibration(2.0, 0.01, 0.1, 9, 9).review_threshold == 2
