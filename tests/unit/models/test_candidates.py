import numpy as np
import pytest
import torch

from defectray.models.layers.candidates import SUPPRESSION_RADIUS, extract_crops, rescore_map, select_candidates


@pytest.mark.parametrize("seed", range(30))
def test_rescored_map_peaks_at_the_highest_new_or_residual_score(seed):
    rng = np.random.default_rng(seed)
    anomaly_map = torch.tensor(rng.normal(0, 4, (2, *rng.integers(4, 30, 2)))).float()
    candidates = select_candidates(anomaly_map, 2)
    assert torch.equal(candidates.scores[:, 0], anomaly_map.amax((1, 2)))
    assert torch.equal(rescore_map(anomaly_map, candidates, candidates.scores)[0], anomaly_map)

    new_scores = candidates.scores + torch.tensor(rng.normal(0, 6, (2, 2))).float()
    rescored, _ = rescore_map(anomaly_map, candidates, new_scores)
    expected = torch.maximum(new_scores.amax(1), candidates.residual_scores)
    torch.testing.assert_close(rescored.amax((1, 2)), expected)


def test_lowering_two_candidates_does_not_hide_a_third_peak():
    anomaly_map = torch.full((1, 10, 40), -8.0)
    anomaly_map[0, 5, [2, 12, 14 + SUPPRESSION_RADIUS]] = torch.tensor([9.0, 8.0, 7.0])
    rescored, _ = rescore_map(anomaly_map, select_candidates(anomaly_map, 2), torch.tensor([[-5.0, -5.0]]))
    assert rescored[0, 5, [2, 12, 14 + SUPPRESSION_RADIUS]].tolist() == [-5, -5, 7]


def test_raising_a_candidate_raises_its_whole_defect_and_not_the_background():
    anomaly_map = torch.full((1, 10, 40), -8.0)
    anomaly_map[0, 5, :30] = 5
    candidates = select_candidates(anomaly_map, 2)
    rescored, _ = rescore_map(anomaly_map, candidates, candidates.scores + 10)
    assert rescored[0, 5, :30].tolist() == pytest.approx([15] * 30)
    assert rescored[0, :5].max() < -7.9


@pytest.mark.parametrize(("y", "x"), [(0, 0), (1, 7), (5, 3)])
def test_crops_reflect_the_image_border(y, x):
    images = torch.arange(2 * 6 * 8, dtype=torch.uint8).reshape(2, 6, 8, 1)
    crops = extract_crops(images, torch.tensor([[0, 3, 4], [1, y, x]]), 6)
    expected = np.pad(images[1].numpy(), ((3, 3), (3, 3), (0, 0)), mode="symmetric")[y : y + 6, x : x + 6]
    assert np.array_equal(crops[1], expected)
    assert torch.equal(crops[0], images[0, :, 1:7])


def test_a_candidate_does_not_represent_a_separate_defect():
    anomaly_map = torch.full((1, 10, 40), -8.0)
    anomaly_map[0, 5, [2, 30]] = torch.tensor([9.0, 8.0])
    candidates = select_candidates(anomaly_map, 1)
    memberships = rescore_map(anomaly_map, candidates, candidates.scores).memberships
    assert memberships[0, 0, 5, [2, 2 + SUPPRESSION_RADIUS, 30]].tolist() == [1, 1, 0]
