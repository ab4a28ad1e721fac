import numpy as np
import pytest
import torch

from defectray.data.sample import Sample
from defectray.models.layers.softmax_regression import SoftmaxRegression
from defectray.training.coreset import select_coreset
from defectray.training.methods.cross_fitting import select_calibration_scores
from defectray.training.preparation import index_rows
from defectray.training.softmax_regression import fit_softmax_regression


@pytest.mark.parametrize("seed", range(3))
def test_coreset_covers_as_well_as_exact_greedy_selection(seed):
    rng = np.random.default_rng(seed)
    vectors = (rng.normal(size=(3000, 8)) * rng.lognormal(0, 0.5, (3000, 1))).astype(np.float32)
    exact_distances = np.linalg.norm(vectors - vectors[0], axis=1)
    for _ in range(299):
        farthest = vectors[exact_distances.argmax()]
        exact_distances = np.minimum(exact_distances, np.linalg.norm(vectors - farthest, axis=1))
    indices = select_coreset(vectors, 300)
    assert len(set(indices)) == 300
    assert np.linalg.norm(vectors[:, None] - vectors[indices], axis=2).min(1).max() < 1.1 * exact_distances.max()


@pytest.mark.parametrize(("present_classes", "component_count"), [([0, 2], None), ([0, 1, 3], 4), ([1], None)])
def test_softmax_regression_predicts_only_classes_with_examples(present_classes, component_count):
    rng = np.random.default_rng(0)
    classes = rng.choice(present_classes, 90)
    features = 100 + 9 * np.eye(6)[classes] + rng.normal(size=(90, 6))
    layer = SoftmaxRegression(6, 4)
    fit_softmax_regression(layer, features, classes, 0.01, component_count)
    assert layer(torch.tensor(features).float()).argmax(1).tolist() == classes.tolist()


@pytest.mark.parametrize(("defective_parts", "expected_parts"), [([0], [1, 2, 3]), ([0, 1, 2], [0, 1, 2, 3])])
def test_parts_with_trained_defects_do_not_calibrate_unless_they_are_the_majority(defective_parts, expected_parts):
    samples = [Sample(f"{part}.png", "good", group=str(part)) for part in range(4)]
    samples += [Sample(f"{part}-pit.png", "pit", group=str(part)) for part in defective_parts]
    rows = index_rows(samples, {sample.image: sample.image for sample in samples})
    scores = select_calibration_scores({part: part / 2 for part in range(4)}, rows)
    assert scores == {samples[part]: part / 2 for part in expected_parts}
