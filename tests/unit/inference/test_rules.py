"""Acceptance rules, on given regions and on the regions of generated anomaly maps."""

import numpy as np
import pytest

from defectray.core.errors import InputError
from defectray.data.sample import Sample
from defectray.distributed.jobs.evaluation import compute_evaluation_metrics
from defectray.distributed.scoring.file_processing import ScoringResult
from defectray.imaging.decode import encode_png
from defectray.inference.backends.base import ModelOutput
from defectray.inference.postprocessing import Detection, extract_detection
from defectray.inference.rules import ClassRule, IgnoreMask, ImageRegions, Rules, apply_rules, predict_with_rules
from defectray.inference.score_map import encode_score_map, find_cells_above
from defectray.storage.entry import FileEntry

SIZE = 400
THRESHOLD = 0.0
REVIEW_THRESHOLD = -2.0


def make_mask(height=SIZE, width=SIZE, level=255):
    """Ignore the left half."""
    pixels = np.zeros((height, width), np.uint8)
    pixels[:, : width // 2] = level
    return IgnoreMask(encode_png(pixels))


def make_region(x, score, label="pit", side=10, **keys):
    box = {"x0": x, "y0": 100, "x1": x + side, "y1": 100 + side}
    return box | {"label": label, "score": score, "area": side * side, "page": 1} | keys


def draw_map(regions):
    anomaly_map = np.full((SIZE // 10, SIZE // 10), -9, np.float32)
    for region in regions:
        anomaly_map[region["y0"] // 10, region["x0"] // 10] = region["score"]
    return anomaly_map


def make_class_rules(**keys):
    return Rules(classes={"stain": ClassRule(**keys)})


MASK_RULES = Rules(ignore_mask=make_mask())
STAIN = make_region(10, 3.0, "stain")


@pytest.mark.parametrize(
    ("rules", "regions", "expected"),
    [
        (Rules(), [make_region(10, 1.0)], ("reject", None)),
        (MASK_RULES, [make_region(10, -3.0)], ("pass", None)),
        (MASK_RULES, [make_region(190, 5.0)], ("pass", "ignore_mask")),
        (MASK_RULES, [make_region(191, 5.0)], ("reject", None)),  # one column is outside
        (MASK_RULES, [make_region(10, 5.0), make_region(300, 1.0)], ("reject", None)),
        (MASK_RULES, [make_region(10, 5.0), make_region(300, -1.0)], ("review", "ignore_mask")),
        (MASK_RULES, [make_region(10, 5.0), make_region(10, 1.0, page=2)], ("reject", None)),
        (Rules(make_mask(100, 100, level=1)), [make_region(190, 5.0)], ("pass", "ignore_mask")),
        (Rules(make_mask(100, 200)), [make_region(10, 5.0)], ("reject", "ignore_mask_mismatch")),
        (Rules(min_area=101), [make_region(10, 5.0), make_region(300, 4.0)], ("pass", "min_area")),
        (Rules(min_area=100), [make_region(10, 5.0)], ("reject", None)),
        (Rules(min_area=250), [make_region(x, 5.0) for x in (10, 25, 40)], ("reject", None)),  # one fragmented defect
        (Rules(min_area=101), [make_region(10, 5.0, area=None)], ("reject", None)),
        (Rules(min_area=101, classes={"stain": ClassRule(min_area=0)}), [STAIN], ("reject", None)),
        (make_class_rules(min_area=101), [STAIN], ("pass", "classes.stain.min_area")),
        (make_class_rules(threshold=4.0), [STAIN], ("review", "classes.stain.threshold")),
        (make_class_rules(threshold=4.0, review_threshold=3.0), [STAIN], ("pass", "classes.stain.threshold")),
        (make_class_rules(threshold=-2.8), [STAIN | {"score": -2.5}], ("reject", "classes.stain.threshold")),
        (make_class_rules(decision="review"), [STAIN], ("review", "classes.stain.decision")),
        (make_class_rules(decision="reject"), [STAIN | {"score": -1.0}], ("reject", "classes.stain.decision")),
        (make_class_rules(decision="reject"), [STAIN | {"score": -2.5}], ("pass", None)),
        (make_class_rules(decision="pass"), [STAIN, make_region(300, 1.0)], ("reject", None)),
    ],
)
def test_decision_and_deciding_rule(rules, regions, expected):
    score_map = encode_score_map(draw_map(regions), REVIEW_THRESHOLD)
    outcome = apply_rules(rules, ImageRegions(regions, -6.0, SIZE, SIZE, score_map), THRESHOLD, REVIEW_THRESHOLD)
    assert outcome[:2] == expected


@pytest.mark.parametrize("omitted_score", [None, -1.9, -6.0])  # the last lacks only the map
def test_possibly_incomplete_regions_do_not_pass(omitted_score):
    image = ImageRegions([make_region(10, 5.0)], omitted_score, SIZE, SIZE)
    assert apply_rules(MASK_RULES, image, THRESHOLD, REVIEW_THRESHOLD)[:2] == ("review", "incomplete_regions")


def predict_map(anomaly_map, rules, review_threshold):
    output = ModelOutput(anomaly_map, np.zeros((1, *anomaly_map.shape), np.float32))
    detection = extract_detection(output, ["pit"], SIZE, SIZE)
    return predict_with_rules(detection, SIZE, SIZE, THRESHOLD, review_threshold, rules)[0]


@pytest.mark.parametrize("seed", range(30))
def test_ignored_peaks_never_hide_a_defect(seed):
    rng = np.random.default_rng(seed)
    review_threshold = rng.uniform(-5, 0)
    anomaly_map = rng.normal(-9, 0.1, (50, 50)).astype(np.float32)
    fixture_cells = anomaly_map[1::2, 1:22:2]
    fixture_count = rng.choice([1, 10, 62, 63, 64, 200])
    fixture_cells.flat[rng.choice(fixture_cells.size, fixture_count, replace=False)] = rng.uniform(-4, 9, fixture_count)
    if fixture_count < 63:
        assert predict_map(anomaly_map, MASK_RULES, review_threshold).decision == "pass"

    anomaly_map[rng.integers(50), rng.integers(26, 50)] = review_threshold + rng.choice([0.01, 1.0, 6.0])
    assert predict_map(anomaly_map, MASK_RULES, review_threshold).decision != "pass"


@pytest.mark.parametrize("rules", [MASK_RULES, Rules(min_area=500)])
@pytest.mark.parametrize(("background_score", "peak_score"), [(-9, -3.5), (-5.5, -3.5), (-5.5, 8)])
def test_rules_pass_an_image_at_a_threshold_below_the_stored_peaks(rules, background_score, peak_score):
    anomaly_map = np.full((50, 50), background_score, np.float32)
    anomaly_map[10, 10] = peak_score
    assert predict_map(anomaly_map, rules, review_threshold=-4.2).decision == "pass"
    anomaly_map[40, 40] = -4  # has no region of its own
    assert predict_map(anomaly_map, rules, review_threshold=-4.2).decision == "review"


@pytest.mark.parametrize("seed", range(20))
def test_weak_defect_on_the_slope_of_an_ignored_fixture_does_not_pass(seed):
    rng = np.random.default_rng(seed)
    anomaly_map = np.full((50, 50), -9, np.float32)
    anomaly_map[20:24, 18:22] = 12
    anomaly_map[40, 40] = 1  # a separate speck, which `min_area` passes
    rules = Rules(make_mask(), min_area=100)
    assert predict_map(anomaly_map, rules, REVIEW_THRESHOLD).decision == "pass"

    # The crack's scores fall with the distance from the fixture, so it has no peak. Column 25 is outside the mask.
    length = rng.integers(4, 20)
    anomaly_map[22, 22 : 22 + length] = np.linspace(rng.uniform(-1, 3), REVIEW_THRESHOLD + 0.01, length)
    is_in_fixture_region = anomaly_map[22, 22] >= 1.5  # half the fixture's height, so its box may exceed the mask
    expected_decisions = {"review", "reject"} if is_in_fixture_region else {"review"}
    assert predict_map(anomaly_map, rules, REVIEW_THRESHOLD).decision in expected_decisions
    anomaly_map[22, 25:] = anomaly_map[22, 25:].clip(max=REVIEW_THRESHOLD)
    assert predict_map(anomaly_map, rules, REVIEW_THRESHOLD).decision == "pass"


@pytest.mark.parametrize("threshold", [-9.0, -1.7, -0.3, 0.1, 7.3, 100.0])
def test_score_map_never_loses_a_cell_above_a_threshold(threshold):
    anomaly_map = np.random.default_rng(0).uniform(-20, 120, (60, 80)).astype(np.float32)
    is_above = find_cells_above(encode_score_map(anomaly_map, review_threshold=0.1), threshold)
    assert is_above[anomaly_map > threshold].all()
    if -1.9 < threshold < 60:
        assert not is_above[anomaly_map <= threshold - 0.25].any()


def test_no_rule_passes_an_image_that_a_classifier_flags():
    rules = Rules(classes={"pit": ClassRule(decision="pass")})
    assert predict_map(np.full((1, 1), 5, np.float32), rules, REVIEW_THRESHOLD).decision == "review"


@pytest.mark.parametrize("level", [0, 255])
def test_mask_of_one_color_is_refused(level):
    with pytest.raises(InputError, match="only one color"):
        IgnoreMask(encode_png(np.full((8, 8), level, np.uint8))).validate()


def test_rules_change_the_evaluation_metrics():
    samples = [Sample("fixture.png", "good"), Sample("defect.png", "pit")]
    detections = [Detection([make_region(x, 5.0)], draw_map([make_region(x, 5.0)]), -6.0) for x in (10, 300)]
    results = [
        ScoringResult(FileEntry(sample.image, 0, 0.0, ""), "test", detection, height=SIZE, width=SIZE)
        for sample, detection in zip(samples, detections, strict=True)
    ]
    for rules, false_reject_rate in ((None, 1), (MASK_RULES, 0)):
        metrics = compute_evaluation_metrics(samples, results, THRESHOLD, REVIEW_THRESHOLD, rules)
        assert (metrics["false_reject_rate"], metrics["recall"]) == (false_reject_rate, 1)
