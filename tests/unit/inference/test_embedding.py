from dataclasses import replace

import cv2
import numpy as np
import pytest

from defectray.imaging.decode import encode_png
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.imaging.texture import compute_features
from defectray.inference.artifact import load_package
from defectray.inference.backends.base import ModelOutput
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.backends.torch_backend import TorchBackend
from defectray.inference.embedding import EMBEDDING_BLOCKS, EMBEDDING_SIZE, compute_embedding
from defectray.inference.predictor import detect_file, detect_files, preprocess_pages
from stored_files import STORED_DIRECTORY


def embed_box(pixels, box):
    embedding = compute_embedding(pixels, compute_features(pixels), pixels.mean(), box)
    return np.frombuffer(embedding, np.uint8).astype(int)


def draw_scratch(seed, start, end):
    pixels = np.random.default_rng(seed).normal(120, 4, (160, 160, 1)).astype(np.uint8)
    return cv2.line(pixels, start, end, 40, 2)


def test_the_region_block_depends_on_the_defect_but_not_on_its_position_or_the_exposure():
    def embed_region(pixels, box):
        return embed_box(pixels, box)[EMBEDDING_BLOCKS[1]]

    query = embed_region(draw_scratch(0, (20, 40), (60, 40)), (20, 36, 60, 44))
    moved_and_darker = embed_region(
        (draw_scratch(1, (100, 120), (140, 120)) * 0.6).astype(np.uint8), (100, 116, 140, 124)
    )
    rotated = embed_region(draw_scratch(0, (40, 20), (40, 60)), (36, 20, 44, 60))
    assert np.linalg.norm(query - moved_and_darker) < np.linalg.norm(query - rotated) / 3


@pytest.mark.parametrize("channels", [1, 3])
def test_any_box_in_any_image_has_an_embedding(channels):
    rng = np.random.default_rng(channels)
    for _ in range(30):
        height, width = rng.integers(32, 200, 2)
        pixels = rng.integers(0, rng.choice([1, 256]), (height, width, channels), np.uint8)
        x0, x1 = np.sort(rng.uniform(0, width, 2))
        y0, y1 = np.sort(rng.uniform(0, height, 2))
        assert len(embed_box(pixels, (x0, y0, x1, y1))) == EMBEDDING_SIZE == 55


def test_every_backend_and_entry_point_gives_the_same_embedding():
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    content = (STORED_DIRECTORY / "archive/scratch-gray.png").read_bytes()
    _, expected = detect_file(artifact, create_reference_backend(artifact), content)
    torch_backend = TorchBackend(artifact, half=False, device="cpu")
    ((_, actual),) = detect_files(artifact, torch_backend, [list(preprocess_pages(artifact, content))])
    assert len(expected.embedding) == EMBEDDING_SIZE
    assert actual.embedding == expected.embedding


def test_a_region_of_interest_gives_the_embedding_of_its_crop():
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    crop = cv2.imread(str(STORED_DIRECTORY / "archive/scratch-gray.png"), cv2.IMREAD_GRAYSCALE)[..., None]
    area = RegionOfInterest(50, 70, 50 + crop.shape[1], 70 + crop.shape[0])
    cropping_artifact = replace(artifact, preprocessing=replace(artifact.preprocessing, region_of_interest=area))

    def find_corner_peak(images, brightness):
        anomaly_map = np.zeros((8, 8), np.float32)
        anomaly_map[1, 2] = 5
        return [ModelOutput(anomaly_map, anomaly_map[None])]

    _, expected = detect_file(artifact, find_corner_peak, encode_png(crop))
    _, actual = detect_file(cropping_artifact, find_corner_peak, encode_png(np.pad(crop, [(70, 9), (50, 9), (0, 0)])))
    assert actual.embedding == expected.embedding
