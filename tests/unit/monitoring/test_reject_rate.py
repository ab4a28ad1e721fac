"""A reject rate jump is significant, large, and relative to the same station's earlier runs."""

import json

import numpy as np
import pytest

from defectray import storage
from defectray.monitoring.outcome import StationOutcome
from defectray.monitoring.reject_rate import RejectCounts, compute_baseline, detect_reject_jumps, is_reject_jump
from defectray.result_store import layout
from store_helpers import start_run


def write_outcome(results, station, reject_count, scored_count):
    run = start_run(results, "model", station=station)
    decisions = {"pass": scored_count - reject_count, "review": 0, "reject": reject_count}
    storage.write(layout.get_summary_location(results, run), json.dumps({"decisions": decisions}).encode())
    return StationOutcome(station, run_id=run.id, decisions=decisions)


@pytest.mark.parametrize(
    ("counts", "baseline", "is_expected"),
    [
        ((1, 2), (10, 1000), False),  # 50%, but one reject is no evidence
        ((3, 3), (10, 1000), True),
        ((3, 3), (0, 3), False),  # p = 0.05: the baseline is uncertain too
        ((1, 100), (0, 1000), False),
        ((5, 100), (0, 1000), True),
        ((12_000, 1_000_000), (300_000, 30_000_000), False),  # significant, but small
        ((25_000, 1_000_000), (300_000, 30_000_000), True),
        ((95, 100), (600, 1000), True),  # a rate above 50% cannot double, but its odds can
        ((0, 1000), (500, 1000), False),
        ((100, 100), (0, 0), False),
        ((0, 0), (10, 1000), False),
    ],
)
def test_a_jump_is_significant_and_large(counts, baseline, is_expected):
    assert is_reject_jump(RejectCounts(*counts), RejectCounts(*baseline)) == is_expected


@pytest.mark.parametrize(("image_count", "rate"), [(5, 0.1), (50, 0.01), (500, 0.01)])
def test_a_constant_rate_rarely_alerts(image_count, rate):
    rng = np.random.default_rng(0)
    alert_count = 0
    for reject_counts in rng.binomial(image_count, rate, (500, 4)).tolist():
        counts, *history = [RejectCounts(reject_count, image_count) for reject_count in reject_counts]
        alert_count += is_reject_jump(counts, compute_baseline(history))
    assert alert_count <= 2


def test_an_earlier_incident_does_not_hide_a_jump():
    history = [RejectCounts(10, 1000)] * 9 + [RejectCounts(1000, 1000)]
    assert compute_baseline(history) == (90, 9000)


def test_each_station_is_compared_with_its_own_earlier_runs(tmp_path):
    results = str(tmp_path)
    write_outcome(results, "top", 10, 1000)
    write_outcome(results, "side", 300, 1000)
    start_run(results, "model", station="top")  # interrupted
    storage.write(layout.get_summary_location(results, start_run(results, "model", station="top")), b"{damaged")
    stations = [write_outcome(results, name, 30, 100) for name in ("top", "side", "new")]
    assert detect_reject_jumps(results, stations) == {
        "top": "The reject rate jumped to 30% (30 of 100), from 1% (10 of 1,000) in earlier runs."
    }
