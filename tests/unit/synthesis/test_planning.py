import pytest

from defectray.data.sample import Sample
from defectray.synthesis.planning import build_requests, pair_requests, plan_balanced_counts, plan_training_counts


@pytest.mark.parametrize(
    ("per_class", "add_negatives", "expected"),
    [
        (None, False, {"good": 0, "chip": 4, "pit": 8}),
        (None, True, {"good": 2, "chip": 6, "pit": 10}),
        (4, False, {"good": 0, "chip": 0, "pit": 2}),
        (4, True, {"good": 1, "chip": 0, "pit": 2}),
    ],
)
def test_balanced_counts(per_class, add_negatives, expected):
    labels = ["good"] * 10 + ["chip"] * 6 + ["pit"] * 2
    samples = [Sample(f"{index}.png", label) for index, label in enumerate(labels)]
    assert plan_balanced_counts(samples, per_class, add_negatives) == expected


@pytest.mark.parametrize("negative_count", [0, 1, 3, 6, 9])
def test_each_request_is_in_one_group_and_a_defect_has_at_most_one_negative(negative_count):
    counts = {"good": negative_count, "chip": 4, "pit": 2}
    groups = pair_requests(counts)
    assert sorted(request for group in groups for request in group) == sorted(build_requests(counts))
    pairs = [[request.label == "good" for request in group] for group in groups if len(group) > 1]
    assert pairs == [[False, True]] * min(negative_count, 6)


def test_training_requests_end_with_the_synthetic_negatives():
    defect_counts = {"chip": 2, "pit": 1}
    requests = build_requests(plan_training_counts(defect_counts, add_negatives=True))
    assert requests == [("chip", 0), ("chip", 1), ("pit", 0), ("good", 0)]
    assert plan_training_counts(defect_counts, add_negatives=False) == defect_counts
