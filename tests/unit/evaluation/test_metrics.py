import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from defectray.evaluation.metrics import compute_metrics


def test_metrics_match_a_worked_example():
    metrics = compute_metrics(
        true_labels=["good", "good", "good", "pit", "pit", "cut"],
        predicted_labels=["good", "good", "pit", "pit", "good", "pit"],
        scores=[0, 1, 4, 5, 2, 6],
        part_ids=list("abcdef"),
    )
    assert metrics["image_auroc"] == pytest.approx(8 / 9)
    assert metrics["average_precision"] == pytest.approx((1 + 1 + 3 / 4) / 3)
    assert metrics["recall"] == pytest.approx(2 / 3)
    assert metrics["false_reject_rate"] == pytest.approx(1 / 3)
    assert metrics["accuracy"] == pytest.approx(0.5)
    assert metrics["macro_f1"] == pytest.approx((2 / 3 + 0 + 0.4) / 3)
    assert metrics["confusion_matrix"]["labels"] == ["good", "cut", "pit"]
    assert metrics["confusion_matrix"]["counts"] == [[2, 0, 1], [0, 0, 1], [1, 0, 1]]
    assert metrics["per_class"]["cut"]["recall"] == 0
    assert metrics["per_class"]["cut"]["rejected"] == 1


def test_undefined_metrics_are_none():
    metrics = compute_metrics(["good", "good"], ["good", "pit"], scores=[0, 1], part_ids=["a", "b"])
    assert metrics["image_auroc"] is None
    assert metrics["recall"] is None
    assert metrics["false_reject_rate"] == 0.5


def generate_predictions(seed, image_count=60):
    """Return random true labels, predicted labels, scores with ties, and one part id per image."""
    rng = np.random.default_rng(seed)
    true_labels, predicted_labels = rng.choice(["good", "pit", "cut"], (2, image_count))
    scores = rng.integers(8, size=image_count) + 2 * (true_labels != "good")
    return true_labels, predicted_labels, scores, np.arange(image_count)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    true_labels, predicted_labels, scores, part_ids = generate_predictions(seed)
    metrics = compute_metrics(true_labels.tolist(), predicted_labels.tolist(), scores, part_ids)
    is_defective = true_labels != "good"
    assert metrics["image_auroc"] == pytest.approx(roc_auc_score(is_defective, scores))
    assert metrics["average_precision"] == pytest.approx(average_precision_score(is_defective, scores))
    assert metrics["macro_f1"] == pytest.approx(f1_score(true_labels, predicted_labels, average="macro"))
    low, high = metrics["intervals"]["image_auroc"]
    assert low < metrics["image_auroc"] < high < low + 0.4


@pytest.mark.parametrize("seed", range(3))
def test_more_views_of_the_same_parts_do_not_narrow_an_interval(seed):
    columns = generate_predictions(seed)
    one_view = compute_metrics(*(column.tolist() for column in columns))
    six_views = compute_metrics(*(column.repeat(6).tolist() for column in columns))
    assert six_views["intervals"]["recall"] == pytest.approx(one_view["intervals"]["recall"])


def test_perfect_predictions_get_exact_binomial_intervals():
    labels = ["good"] * 20 + ["pit"] * 5
    intervals = compute_metrics(labels, labels, scores=range(25), part_ids=range(25))["intervals"]
    assert intervals["recall"] == pytest.approx([0.478, 1], abs=1e-3)
    assert intervals["false_reject_rate"] == pytest.approx([0, 0.168], abs=1e-3)


def test_decision_rates_match_a_worked_example():
    metrics = compute_metrics(
        true_labels=["good"] * 4 + ["pit"] * 4 + ["cut"],
        predicted_labels=["good", "good", "good", "pit", "good", "good", "good", "pit", "good"],
        scores=[0, 0, 1, 2, 0, 1, 1, 2, 0],
        part_ids=range(9),
        is_reviewed=[False, False, True, False, False, True, True, False, False],
    )
    assert metrics["false_pass_rate"] == pytest.approx(2 / 5)
    assert metrics["good_review_rate"] == pytest.approx(1 / 4)
    assert [metrics["per_class"]["pit"][name] for name in ("passed", "reviewed", "rejected")] == [0.25, 0.5, 0.25]
    low, high = metrics["intervals"]["false_pass_rate"]
    assert low < 2 / 5 < high
    assert metrics["per_class"]["cut"]["intervals"]["passed"] == pytest.approx([0.025, 1])
