from defectray.evaluation.regressions import find_regressions

REFERENCE = {"image_auroc": 0.95, "recall": 0.8, "false_reject_rate": 0.01, "macro_f1": None}
CANDIDATE = {"image_auroc": 0.945, "recall": 0.9, "false_reject_rate": 0.04, "macro_f1": None}


def test_only_a_metric_beyond_its_default_margin_is_a_regression():
    assert find_regressions(CANDIDATE, REFERENCE, margin=None) == ["false_reject_rate is 0.040, against 0.010"]


def test_a_given_margin_replaces_the_defaults():
    assert len(find_regressions(CANDIDATE, REFERENCE, margin=0)) == 2
    assert find_regressions(REFERENCE, REFERENCE, margin=0) == []


def test_more_passed_defects_or_reviewed_good_images_are_regressions():
    reference = REFERENCE | {"threshold": 2, "review_threshold": 0, "false_pass_rate": 0.1, "good_review_rate": 0.04}
    candidate = reference | {"false_pass_rate": 0.2, "good_review_rate": 0.1}
    assert find_regressions(candidate, reference, margin=None) == [
        "false_pass_rate is 0.200, against 0.100",
        "good_review_rate is 0.100, against 0.040",
    ]


def test_reviews_are_no_regression_against_a_model_without_a_review_threshold():
    reference = REFERENCE | {"threshold": 2, "review_threshold": 2, "false_pass_rate": 0.2, "good_review_rate": 0}
    candidate = reference | {"review_threshold": 0, "good_review_rate": 0.07}
    assert find_regressions(candidate, reference, margin=None) == []
