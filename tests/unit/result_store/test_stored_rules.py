"""Rules in queries of the results store."""

import random

import numpy as np
import pytest

import defectray
from defectray.imaging.decode import encode_png
from defectray.inference.rules import ClassRule, IgnoreMask, ImageRegions, Rules, apply_rules
from defectray.inference.score_map import encode_score_map
from defectray.result_store import layout
from defectray.result_store.run_metrics import compute_run_metrics
from defectray.result_store.stored_rules import save_mask, serialize_rules
from store_helpers import make_row, read_current_rows, write_run

MASK = IgnoreMask(encode_png(np.repeat(np.array([[255, 0]], np.uint8), 2, axis=0)))
RULES = Rules(MASK, 50, {"it's": ClassRule(threshold=-2.5), "stain": ClassRule(decision="review")})


def make_random_row(rng, index):
    regions = []
    for score in sorted((rng.uniform(-5, 2) for _ in range(rng.randint(1, 3))), reverse=True):
        x = rng.randrange(90)
        box = {"x0": x, "y0": x, "x1": x + 10, "y1": x + 10}
        label = rng.choice(["pit", "it's", "stain"])
        regions.append(box | {"label": label, "score": score, "area": rng.randint(1, 100), "page": 1})
    columns = {"candidates": regions, "likeliest_defect": regions[0]["label"], "width": 100, "height": 100}
    anomaly_map = np.full((10, 10), -9, np.float32)
    anomaly_map[regions[0]["y0"] // 10, : rng.choice([5, 6])] = regions[0]["score"]
    columns["score_map"] = encode_score_map(anomaly_map, -2.0)
    omitted_score = rng.choice([None, -6.0, -6.0])
    return make_row(f"/archive/{index:04}.png", regions[0]["score"]) | columns | {"omitted_score": omitted_score}


@pytest.fixture
def stored_rows():
    rng = random.Random(0)
    return [make_random_row(rng, index) for index in range(300)]


@pytest.fixture
def results(tmp_path, stored_rows):
    results_directory = str(tmp_path / "results")
    save_mask(results_directory, MASK)
    rows = [*stored_rows, make_row("/archive/unscored.png", None, status="empty")]
    write_run(results_directory, "model", rows, review_threshold=-2.0, rules=serialize_rules(RULES))
    return results_directory


def test_queries_match_apply_rules(results, stored_rows, tmp_path):
    *rows, unscored_row = read_current_rows(results, tmp_path)

    for row, stored_row in zip(rows, stored_rows, strict=True):
        image = ImageRegions(stored_row["candidates"], stored_row["omitted_score"], 100, 100, stored_row["score_map"])
        decision, rule, regions = apply_rules(RULES, image, 0.0, -2.0)
        assert (row["decision"], row["rule"], row["regions"] + row["suspected_regions"]) == (decision, rule, regions)
        assert (row["suspected_label"] or row["label"]) == (regions[0]["label"] if regions else "good")
    assert {row["rule"] for row in rows} >= {
        None,
        "ignore_mask",
        "ignore_mask_exceeded",
        "min_area",
        "incomplete_regions",
    }
    assert [unscored_row[name] for name in ("decision", "rule", "regions", "suspected_regions")] == [None] * 4
    decisions = [row["decision"] for row in rows]
    (metrics,) = compute_run_metrics(results, [layout.get_last_run(results)])
    assert metrics.decisions == {decision: decisions.count(decision) for decision in ("pass", "review", "reject")}


def test_missing_mask_is_an_error(results, tmp_path):
    (tmp_path / "results/_masks" / MASK.digest).unlink()
    with pytest.raises(defectray.InputError, match="missing or damaged"):
        read_current_rows(results, tmp_path)
