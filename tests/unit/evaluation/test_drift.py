import cv2
import numpy as np
import pytest

from defectray.data.demo_data import draw_part
from defectray.evaluation.drift import MIN_DRIFT_IMAGES, Baseline, compute_baseline, compute_drift, compute_run_drift
from defectray.imaging.statistics import compute_statistics
from defectray.result_store.layout import get_last_run
from defectray.result_store.run_metrics import compute_run_metrics
from store_helpers import make_row, write_run

VIEWS_PER_PART = 4


def draw_brightness_values(rng, part_count):
    part_offsets = rng.normal(0, 10, (part_count, 1))
    return 100 + (part_offsets + rng.normal(0, 3, (part_count, VIEWS_PER_PART))).ravel()


def is_drift(baseline, run_median):
    drifts = compute_drift({"brightness": baseline}, {"brightness": run_median}, image_count=400)
    return drifts["brightness"].drifted


@pytest.mark.parametrize(("part_count", "shift"), [(8, 45), (40, 15)])
def test_a_shift_is_detected_and_sampling_noise_rarely_is(part_count, shift):
    rng = np.random.default_rng(part_count)
    part_ids = np.arange(part_count).repeat(VIEWS_PER_PART)
    false_positive_count = 0
    true_positive_count = 0
    for _ in range(60):
        baseline = compute_baseline(draw_brightness_values(rng, part_count), part_ids)
        run_median = np.median(draw_brightness_values(rng, part_count=100))
        false_positive_count += is_drift(baseline, run_median)
        true_positive_count += is_drift(baseline, run_median - shift)
    assert false_positive_count <= 1
    assert true_positive_count >= 54


def test_a_run_with_too_few_images_is_not_checked():
    baselines = {"brightness": Baseline(median=100, spread=1, margin=1, images=100)}
    assert compute_drift(baselines, {"brightness": 0}, MIN_DRIFT_IMAGES - 1) == {}
    assert compute_drift(baselines, {"brightness": 0}, MIN_DRIFT_IMAGES)["brightness"].drifted


def test_the_drift_statistics_respond_to_exposure_focus_and_position():
    (pixels,), _ = draw_part("good", seed=7)
    original = compute_statistics(pixels)

    darkened = compute_statistics(pixels // 2)
    assert darkened.brightness == pytest.approx(original.brightness / 2, abs=0.5)
    assert darkened.sharpness == pytest.approx(original.sharpness, rel=0.05)
    assert darkened.center_x == pytest.approx(original.center_x, rel=0.05)

    blurred = compute_statistics(cv2.blur(pixels, (5, 5))[..., None])
    assert blurred.sharpness < 0.7 * original.sharpness

    shifted = compute_statistics(np.roll(pixels, 8, axis=1))
    assert shifted.center_x > original.center_x + 0.02


def compute_drifted_metrics(results, good_count, defect_count, brightness):
    """Defective images have higher scores and, by two spreads, lower brightness."""
    good_rows = [make_row(f"good-{index}", -5.0) | {"brightness": brightness} for index in range(good_count)]
    defect_rows = [make_row(f"pit-{index}", 5.0) | {"brightness": brightness - 20} for index in range(defect_count)]
    write_run(results, "model", good_rows + defect_rows)
    (metrics,) = compute_run_metrics(results, [get_last_run(results)])
    baselines = {
        "score": Baseline(median=-5, spread=1, margin=0.1, images=100),
        "brightness": Baseline(median=100, spread=10, margin=1, images=100),
    }
    drifts = compute_run_drift(baselines, metrics.passed_medians, metrics.scored_medians)
    return [name for name, drift in drifts.items() if drift.drifted]


@pytest.mark.parametrize(("good_count", "defect_count"), [(40, 60), (0, 60)])
def test_real_defects_are_not_drift_but_a_lamp_failure_is(tmp_path, good_count, defect_count):
    assert compute_drifted_metrics(str(tmp_path), good_count, defect_count, brightness=100.0) == []
    assert compute_drifted_metrics(str(tmp_path), good_count, defect_count, brightness=60.0) == ["brightness"]
