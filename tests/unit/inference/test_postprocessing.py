import cv2
import numpy as np
import pytest

from defectray.inference.backends.base import ModelOutput
from defectray.inference.postprocessing import extract_detection


def test_regions_are_in_original_pixels_and_sorted_by_score():
    anomaly_map = np.full((10, 20), -8, np.float32)
    anomaly_map[1:3, 2:5] = 2
    anomaly_map[9, 19] = 5
    class_logits = np.zeros((2, 10, 20), np.float32)
    class_logits[1, 9, 19] = 1
    detection = extract_detection(ModelOutput(anomaly_map, class_logits), ["cut", "pit"], 1000, 1000)
    assert detection.regions == [
        {"x0": 950, "y0": 900, "x1": 1000, "y1": 1000, "label": "pit", "score": 5, "area": 50 * 100, "page": 1},
        {"x0": 100, "y0": 100, "x1": 250, "y1": 300, "label": "cut", "score": 2, "area": 150 * 200, "page": 1},
    ]


def extract_regions(anomaly_map, cell_size=8):
    height, width = (cell_size * length for length in anomaly_map.shape)
    anomaly_map = anomaly_map.astype(np.float32)
    return extract_detection(ModelOutput(anomaly_map, anomaly_map[None]), ["pit"], height, width).regions


def overlaps_cell(region, row, column, cell_size=8):
    x, y = column * cell_size, row * cell_size
    return region["x0"] - cell_size < x < region["x1"] and region["y0"] - cell_size < y < region["y1"]


@pytest.mark.parametrize(("width", "height"), [(16, 16), (24, 160), (200, 120)])
def test_a_box_fits_a_defect_whose_map_is_dilated_and_blurred(width, height):
    mask = np.zeros((320, 320), np.uint8)
    mask[83 : 83 + height, 61 : 61 + width] = 1
    blurred = cv2.GaussianBlur(cv2.dilate(mask, np.ones((13, 13))).astype(np.float32), (0, 0), 8)
    (region,) = extract_regions(18 * cv2.resize(blurred, (40, 40), interpolation=cv2.INTER_AREA) - 8)
    box = [region[key] for key in ("x0", "y0", "x1", "y1")]
    assert box == pytest.approx([61, 83, 61 + width, 83 + height], abs=3)


def test_a_box_follows_its_defect_within_a_cell():
    y, x = (np.mgrid[:20, :20] + 0.5) * 8
    for center_x in range(76, 85):
        (region,) = extract_regions(16 * np.exp(-((x - center_x) ** 2 + (y - 60) ** 2) / 300) - 8)
        assert (region["x0"] + region["x1"]) / 2 == pytest.approx(center_x, abs=2)
        assert region["x1"] - region["x0"] <= 32


def test_the_area_of_a_diagonal_defect_is_not_that_of_its_box():
    (region,) = extract_regions(16 * np.eye(20) - 8)
    assert region["x1"] - region["x0"] > 150
    assert region["area"] == pytest.approx(20 * 64, rel=0.1)


def test_two_peaks_joined_by_a_low_ridge_are_two_regions():
    anomaly_map = np.full((10, 20), -8.0)
    anomaly_map[5, 3:16] = 0.2
    anomaly_map[5, [3, 15]] = 12, 4
    strong_region, weak_region = extract_regions(anomaly_map)[:2]
    assert overlaps_cell(strong_region, 5, 3)
    assert not overlaps_cell(strong_region, 5, 15)
    assert weak_region["score"] == 4
    assert overlaps_cell(weak_region, 5, 15)


@pytest.mark.parametrize(("strong_count", "weak_score"), [(1, -5), (20, 1), (200, 1)])
def test_stronger_regions_do_not_displace_a_weak_one(strong_count, weak_score):
    anomaly_map = np.full((60, 60), -10.0)
    rows, columns = np.divmod(np.arange(strong_count), 20)
    anomaly_map[3 * rows, 3 * columns] = 9
    anomaly_map[55, 55] = weak_score
    regions = extract_regions(anomaly_map)
    assert len(regions) <= 64
    assert any(overlaps_cell(region, 55, 55) and region["score"] >= weak_score for region in regions)


@pytest.mark.parametrize("seed", range(30))
def test_every_positive_peak_is_in_a_valid_region(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 40, 2)
    anomaly_map = cv2.GaussianBlur(rng.normal(-2, 10, (rows, columns)), (0, 0), rng.uniform(0.3, 2)).astype(np.float32)
    regions = extract_regions(anomaly_map)
    scores = [region["score"] for region in regions]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] == anomaly_map.max()
    for region in regions:
        assert 0 <= region["x0"] < region["x1"] <= 8 * columns
        assert 0 <= region["y0"] < region["y1"] <= 8 * rows
        assert 0 < region["area"] <= (region["x1"] - region["x0"]) * (region["y1"] - region["y0"])
    for row, column in np.argwhere((anomaly_map > 0) & (anomaly_map == cv2.dilate(anomaly_map, None))):
        assert any(overlaps_cell(r, row, column) and r["score"] >= anomaly_map[row, column] for r in regions)


def test_a_classifier_has_one_region_over_the_whole_image():
    (region,) = extract_regions(np.array([[2.0]]), cell_size=100)
    assert region == {"x0": 0, "y0": 0, "x1": 100, "y1": 100, "label": "pit", "score": 2, "area": 10_000, "page": 1}


@pytest.mark.parametrize(
    ("peak_scores", "expected_score"),
    [([5, 4], -8), ([-4, -5], -4), ([5, -4, -5, -6], -6), (range(100, 30, -1), 37)],
    ids=["complete", "low_top_score", "low_region_limit", "region_limit"],
)
def test_omitted_score_bounds_the_peaks_without_their_own_region(peak_scores, expected_score):
    anomaly_map = np.full((5, 300), -10, np.float32)
    anomaly_map[2, 1 : 4 * len(peak_scores) : 4] = peak_scores
    detection = extract_detection(ModelOutput(anomaly_map, anomaly_map[None]), ["pit"], 40, 2400)
    assert detection.omitted_score == expected_score
