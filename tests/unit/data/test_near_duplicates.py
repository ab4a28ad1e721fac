import cv2
import numpy as np
import pytest

from defectray.data import nearest_neighbors
from defectray.data.demo_data import draw_part
from defectray.data.groups import build_near_duplicate_sets
from defectray.data.near_duplicates import compute_signature, find_near_duplicates


def cluster_images(images):
    """Return the sorted index lists of the near-duplicate sets."""
    signatures = [compute_signature(np.atleast_3d(image)) for image in images]
    pairs = find_near_duplicates(signatures).tolist()
    return sorted(map(sorted, build_near_duplicate_sets(range(len(images)), pairs).subsets()))


def capture_part(part_id, rng):
    """Return the part's unique surface with a random crop, exposure and sensor noise."""
    part_rng = np.random.default_rng(part_id)
    shading = cv2.resize(part_rng.normal(0, 15, (4, 4)), (220, 220))
    texture = cv2.blur(part_rng.normal(0, 20, (220, 220)), (3, 3))
    surface = 100 + shading + texture
    top, left, bottom, right = rng.integers(1, 10, 4)
    crop = surface[top:-bottom, left:-right] * rng.uniform(0.5, 1.5)
    return cv2.convertScaleAbs(crop + rng.normal(0, 2, crop.shape))


@pytest.mark.parametrize(("max_leaf_size", "min_recovered_parts"), [(1024, 121), (90, 115)], ids=["exact", "trees"])
def test_exposures_and_crops_of_one_part_are_grouped(max_leaf_size, min_recovered_parts, monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "_MAX_LEAF_SIZE", max_leaf_size)
    rng = np.random.default_rng(0)
    part_ids = np.concatenate([np.arange(120).repeat(3), [120] * 20])
    clusters = cluster_images([capture_part(part_id, rng) for part_id in part_ids])
    expected_clusters = [np.flatnonzero(part_ids == part_id).tolist() for part_id in range(121)]
    assert sum(cluster in clusters for cluster in expected_clusters) >= min_recovered_parts


def test_only_a_downscaled_copy_matches_among_parts_with_one_layout():
    images = [draw_part("good", seed)[0][0] for seed in range(40)]
    downscaled_copy = cv2.resize(images[0].astype(np.uint16) * 16, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
    assert cluster_images([*images, downscaled_copy]) == [[0, 40], *([index] for index in range(1, 40))]


@pytest.mark.parametrize(("correlation", "expected_count"), [(0.15, 0), (0.5, 29)])
def test_a_chain_of_weak_matches_is_not_one_part(correlation, expected_count):
    """Each image matches only the next, as do identical parts at increasing angles, or overlapping frames."""
    texture = np.random.default_rng(0).normal(0, 20, (30, 128, 128))
    positions = np.arange(128) - 4 * np.arange(30)[:, None, None]
    images = (texture + 100 + 60 * np.exp(-((positions / 30) ** 2))).clip(0, 255).astype(np.uint8)

    def correlate(textures, pairs):
        return np.where(np.diff(pairs) == 1, correlation, 0.05).repeat(2, axis=1)

    signatures = [compute_signature(image[..., None]) for image in images]
    assert len(find_near_duplicates(signatures, correlate)) == expected_count


def test_blank_and_tiny_images_do_not_match():
    images = [np.zeros((50, 50), np.uint8), np.ones((1, 1), np.uint8), np.eye(3, 900, dtype=np.uint8)]
    assert cluster_images(images) == [[0], [1], [2]]


def test_single_image_forms_one_set():
    assert cluster_images([np.zeros((5, 5), np.uint8)]) == [[0]]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turn_count", range(4))
def test_rotated_and_mirrored_copies_are_one_part(turn_count, is_mirrored):
    images = [draw_part("good", seed)[0][0][..., 0] for seed in range(8)]
    copy = np.rot90(images[3][:, ::-1] if is_mirrored else images[3], turn_count)
    compressed_copy = cv2.imdecode(cv2.imencode(".jpg", copy, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], cv2.IMREAD_GRAYSCALE)
    assert [cluster for cluster in cluster_images([*images, compressed_copy]) if len(cluster) > 1] == [[3, 8]]
