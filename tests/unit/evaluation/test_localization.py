import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from defectray.evaluation.localization import compute_localization_metrics, compute_overlap, compute_recall_by_size


def test_localization_metrics_match_the_exact_values_over_all_pixels():
    rng = np.random.default_rng(0)
    masks = np.zeros((3, 64, 64), bool)  # the last image is good
    masks[0, 8:24, 16:32] = True
    masks[1, 40:48, :8] = True
    anomaly_maps = rng.normal(-4, 1, (3, 8, 8)).astype(np.float32)
    anomaly_maps[:, 1:3, 2:4] += 8  # covers only the first image's defect

    region = {"x0": 16, "y0": 8, "x1": 32, "y1": 24, "label": "pit", "score": 4.0}
    overlaps = []
    for anomaly_map, mask in zip(anomaly_maps, masks, strict=True):
        overlaps.append(compute_overlap(anomaly_map, region, mask))

    upsampled_maps = anomaly_maps.repeat(8, axis=1).repeat(8, axis=2)
    expected = {
        "pixel_auroc": roc_auc_score(masks.ravel(), upsampled_maps.ravel()),
        "located": 0.5,
        "box_iou": 0.5,
        "located_box_iou": 1,
    }
    assert compute_localization_metrics(overlaps, [True] * 3) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("box_end", "is_rejected", "expected"),
    [
        pytest.param(20, True, 1, id="rejected"),
        pytest.param(20, False, 0, id="missed"),
        pytest.param(100, True, 0, id="whole image"),
        pytest.param(80, True, 0, id="most of the image"),
    ],
)
def test_only_a_rejection_with_a_specific_box_is_located(box_end, is_rejected, expected):
    mask = np.zeros((100, 100), bool)
    mask[:20, :20] = True
    region = {"x0": 0, "y0": 0, "x1": box_end, "y1": box_end, "label": "pit", "score": 1.0}
    metrics = compute_localization_metrics([compute_overlap(np.zeros((10, 10)), region, mask)], [is_rejected])
    assert metrics["located"] == metrics["box_iou"] == expected


def test_a_size_bin_includes_its_upper_edge_and_excludes_images_without_defect_pixels():
    assert compute_recall_by_size([0, 50, 100, 101, 100_001], [True, True, False, True, False]) == [
        {"more_than_pixels": 0, "up_to_pixels": 100, "images": 2, "recall": 0.5},
        {"more_than_pixels": 100, "up_to_pixels": 1000, "images": 1, "recall": 1},
        {"more_than_pixels": 100_000, "up_to_pixels": None, "images": 1, "recall": 0},
    ]
