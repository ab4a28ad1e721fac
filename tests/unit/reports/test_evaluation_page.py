import json
import re

import numpy as np
import pytest

from defectray.commands.evaluate import print_metrics
from defectray.evaluation.metrics import compute_metrics
from defectray.inference.rules import ClassRule, ImageRegions, Rules, apply_rules
from defectray.reports.threshold_sweep import compute_rejection_score, compute_threshold_sweep
from report_helpers import make_region, write_evaluation_page
from stored_files import OUTPUTS_DIRECTORY, read_json


def render_page(tmp_path, metrics):
    """Render the report for one good image, one defect that passes and one in review."""
    return write_evaluation_page(tmp_path, metrics, ["good", "pit", "pit"], [-5.0, -1.0, 1.0]).read_text()


def test_version_1_metrics_print_and_render(tmp_path, capsys):
    metrics = read_json(OUTPUTS_DIRECTORY / "metrics.json")
    print_metrics(metrics)
    assert f"recall {metrics['recall']:.3f}" in capsys.readouterr().out
    assert f"Recall</span><b>{metrics['recall']:.3f}" in render_page(tmp_path, metrics)


def test_decisions_print_and_render(tmp_path, capsys):
    metrics = read_json(OUTPUTS_DIRECTORY / "metrics.json") | {"review_threshold": 0.0}
    metrics |= compute_metrics(["good", "pit", "pit"], ["good"] * 3, [-5, -1, 1], list("abc"), [False, False, True])
    print_metrics(metrics)
    assert "50.0% of defective images pass" in capsys.readouterr().out
    html = render_page(tmp_path, metrics)
    assert "Defects that pass</span><b>0.500" in html
    assert re.findall('data-sections="([^"]*)"', html) == ["misses,misses that pass", "misses,misses in review"]


def test_the_gallery_and_the_slider_apply_the_rules(tmp_path):
    metrics = read_json(OUTPUTS_DIRECTORY / "metrics.json")
    options = {"rules": Rules(min_area=100), "image_shapes": [(64, 64)] * 2}
    html = write_evaluation_page(tmp_path, metrics, ["good", "pit"], [5.0, 5.0], **options).read_text()
    assert re.findall('data-sections="([^"]*)"', html) == ["misses,misses that pass"]
    sweep = json.loads(re.search('id="threshold-sweep">(.*?)</script>', html)[1])
    assert {(step["misses"], step["falseRejects"]) for step in sweep["steps"]} == {(1, 0)}


def test_the_rejection_score_agrees_with_the_rules_at_every_threshold():
    rng = np.random.default_rng(0)
    class_rules = {"a": ClassRule(threshold=1.0), "b": ClassRule(decision="review"), "c": ClassRule(decision="reject")}
    rules = Rules(min_area=100, classes=class_rules)
    for _ in range(100):
        regions = [
            make_region((x, 0, x + 10, 10), score, rng.choice(list("abcdd"))) | {"area": rng.integers(30, 150)}
            for x, score in zip(rng.integers(80, size=4), np.sort(rng.integers(-4, 5, 4))[::-1] / 1, strict=True)
        ]
        image = ImageRegions(regions, -9.0, 100, 100)
        rejection_score = compute_rejection_score(rules, image, -1.0)
        for threshold in np.arange(-5, 5.5, 0.5):
            decision = apply_rules(rules, image, threshold, min(-1.0, threshold)).decision
            assert (decision == "reject") == (rejection_score > threshold)


def test_no_interval_has_zero_width(tmp_path):
    labels = ["good", "good", "good", "pit"]
    metrics = read_json(OUTPUTS_DIRECTORY / "metrics.json") | compute_metrics(
        labels, labels, [0, 1, 2, 9], list("abcd")
    )
    intervals = re.findall(r"(\d\.\d{3}) to (\d\.\d{3})", render_page(tmp_path, metrics))
    assert ("0.025", "1.000") in intervals  # the recall of one image
    assert all(low < high for low, high in intervals)


@pytest.mark.parametrize("image_count", [1, 30, 5000])
def test_threshold_sweep_is_exact_and_bounded(image_count):
    rng = np.random.default_rng(image_count)
    good_scores = np.append(rng.normal(size=image_count).round(3), np.inf)
    defect_scores = rng.normal(2, size=image_count).round(3)
    threshold = float(good_scores[0])

    sweep = compute_threshold_sweep(good_scores, defect_scores, threshold)

    steps = sweep["steps"]
    assert steps[sweep["modelIndex"]]["threshold"] == threshold
    assert len({(step["misses"], step["falseRejects"]) for step in steps}) == len(steps) <= 600
    assert (steps[0]["misses"], steps[0]["falseRejects"]) == (0, image_count + 1)
    assert (steps[-1]["misses"], steps[-1]["falseRejects"]) == (image_count, 1)
    for step in steps:
        assert step["misses"] == image_count - (defect_scores > step["threshold"]).sum()
