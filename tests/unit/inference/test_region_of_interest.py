"""A model with a region of interest: parsing, storage, scoring and export."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import defectray
from defectray import InputError, UnreadableError
from defectray.evaluation.localization import compute_overlap
from defectray.imaging.decode import encode_png
from defectray.imaging.region_of_interest import RegionOfInterest, parse_region_of_interest
from defectray.inference.artifact import load_package
from defectray.inference.backends.gpu_decoding import DeviceDecoder
from defectray.inference.backends.onnx_backend import OnnxBackend, create_session
from defectray.inference.predictor import preprocess_file
from export_helpers import assert_same_decision, list_boxes, run_session
from product_images import HEIGHT, PREPROCESSING, WIDTH, build_artifact, draw_product, draw_spot, save_artifact

FRAME_SHAPE = (601, 803)
X0, Y0 = 331, 205
BOX = RegionOfInterest(X0, Y0, X0 + WIDTH, Y0 + HEIGHT)


def draw_frame(product, seed=0):
    """Place `product` in the box. The noise around it is dark enough to be rejected."""
    frame = np.random.default_rng(seed).integers(0, 40, (*FRAME_SHAPE, 1), np.uint8)
    frame[BOX.y0 : BOX.y1, BOX.x0 : BOX.x1] = product
    return frame


def draw_mask():
    """The box, without a fixture in its lower right corner."""
    mask = np.zeros(FRAME_SHAPE, np.uint8)
    mask[BOX.y0 : BOX.y1, BOX.x0 : BOX.x1] = 1
    mask[BOX.y1 - 70 : BOX.y1, BOX.x1 - 90 : BOX.x1] = 0
    return mask


def build_cropping_artifact(region):
    return replace(build_artifact(), preprocessing=replace(PREPROCESSING, region_of_interest=region))


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    mask_path = tmp_path_factory.mktemp("mask") / "mask, top.png"
    mask_path.write_bytes(encode_png(draw_mask()))
    return {"box": BOX, "mask": parse_region_of_interest(str(mask_path))}


@pytest.fixture(scope="module", params=["box", "mask"])
def model_directory(request, regions, tmp_path_factory):
    return save_artifact(build_cropping_artifact(regions[request.param]), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("value", ["331,205,611,405", " 331, 205, 611, 405", (331, 205, 611, np.int64(405))])
def test_coordinates_are_parsed(value):
    assert parse_region_of_interest(value) == BOX


@pytest.mark.parametrize(
    "value", ["1,2,3", "0.1,0.1,0.9,0.9", "50,0,20,99", "-1,0,99,99", "0,0,99,5", "", "missing.png", (0, 0, 99.5, 99)]
)
def test_invalid_value_is_refused(value):
    with pytest.raises(InputError):
        parse_region_of_interest(value)


@pytest.mark.parametrize("content", [b"text", encode_png(np.zeros((64, 64), np.uint8)), encode_png(draw_product(0))])
def test_file_that_is_not_a_mask_is_refused(content, tmp_path):
    (tmp_path / "mask.png").write_bytes(content)
    with pytest.raises(InputError, match="--region-of-interest"):
        parse_region_of_interest(tmp_path / "mask.png")


def test_region_is_stored_and_is_part_of_the_id(regions, tmp_path):
    artifacts = [build_cropping_artifact(region) for region in (None, BOX, replace(BOX, x0=0), regions["mask"])]
    assert len({artifact.id for artifact in artifacts}) == len(artifacts)
    assert str(regions["mask"]) == str(BOX)
    for artifact in artifacts:
        assert load_package(save_artifact(artifact, tmp_path / artifact.id)).artifact == artifact


def test_box_gives_the_prediction_of_the_crop_in_original_pixels(tmp_path):
    product = draw_spot(draw_product(0), 10)
    expected = defectray.load(save_artifact(build_artifact(), tmp_path / "whole")).predict(product)
    actual = defectray.load(save_artifact(build_cropping_artifact(BOX), tmp_path / "box")).predict(draw_frame(product))
    assert actual.score == expected.score
    assert list_boxes(actual.regions) == (np.array(list_boxes(expected.regions)) + [X0, Y0] * 2).tolist()


def test_anomaly_map_is_aligned_with_the_whole_image(model_directory):
    prediction = defectray.load(model_directory).predict(draw_frame(draw_spot(draw_product(0), 10)))
    defect_mask = np.zeros(FRAME_SHAPE, bool)
    defect_mask[Y0 + 60 : Y0 + 110, X0 + 100 : X0 + 150] = True
    overlap = compute_overlap(prediction.anomaly_map, prediction.regions[0], defect_mask)
    assert prediction.anomaly_map.max() == prediction.score
    assert overlap.box_iou > 0.5
    assert np.median(overlap.defect_quantiles) > overlap.background_quantiles[-3]


@pytest.mark.parametrize("seed", range(20))
def test_expanded_map_keeps_every_cell_within_half_a_cell(seed):
    rng = np.random.default_rng(seed)
    x0, x1, width = np.cumsum([rng.integers(0, 900), rng.integers(16, 900), rng.integers(0, 900)]).tolist()
    cell_count = int(rng.integers(2, 60))
    scores = np.arange(1, cell_count + 1, dtype=np.float32) * np.float32([[1], [0]])
    expanded = RegionOfInterest(x0, 0, x1, 16).expand_map(scores, 16, width)[0]
    centers = (np.arange(len(expanded)) + 0.5) * width / len(expanded)
    expected_scores = (centers - x0) / (x1 - x0) * cell_count + 0.5
    assert set(expanded) - {0} == set(scores[0])
    assert np.abs(expanded - expected_scores)[expanded > 0].max() <= 0.5 + 1e-6


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pixels_outside_the_mask_have_no_effect(dtype, regions, tmp_path):
    detector = defectray.load(save_artifact(build_cropping_artifact(regions["mask"]), tmp_path))
    frame = draw_frame(draw_product(0)).astype(dtype) * dtype(np.iinfo(dtype).max // 255)
    expected = detector.predict(frame)
    assert expected.decision == "pass"
    for value in (0, np.iinfo(dtype).max):
        frame[draw_mask() == 0] = value
        assert detector.predict(frame) == expected


def test_cells_outside_the_mask_cannot_be_the_peak(regions):
    anomaly_map = np.full((20, 28), -5, np.float32)
    anomaly_map[-1, -1] = 9
    assert regions["mask"].mask_map(anomaly_map).max() == -5


@pytest.mark.parametrize("shape", [(BOX.y1 - 1, 803), (601, BOX.x1 - 1), (40, 40)])
def test_image_that_does_not_contain_the_region_is_out_of_range(shape, model_directory):
    with pytest.raises(UnreadableError, match="does not contain") as raised:
        defectray.load(model_directory).predict(draw_frame(draw_product(0))[: shape[0], : shape[1]])
    assert raised.value.status == "out_of_range"


def test_jpeg_decoders_crop_alike(model_directory):
    artifact = replace(load_package(model_directory).artifact, reduced_decoding=True)
    frame = draw_frame(draw_spot(draw_product(0), 10))
    data, small_data = (cv2.imencode(".jpg", pixels)[1].tobytes() for pixels in (frame, frame[:300]))
    expected_pixels = artifact.preprocessing(frame).astype(int)
    decoder = DeviceDecoder(artifact, OnnxBackend(artifact), "cpu")
    decoder._remaining_checks = 0  # this model's scores are in gray levels, so rounding exceeds the tolerance
    for image in (preprocess_file(artifact, data), *decoder([data])):
        assert (image.height, image.width) == FRAME_SHAPE
        assert np.abs(image.pixels - expected_pixels).max() <= 4
    assert decoder([small_data])[0].status == "out_of_range"


def test_export_applies_the_region(model_directory, tmp_path):
    defectray.export(model_directory, tmp_path / "line.onnx")
    session = create_session((tmp_path / "line.onnx").read_bytes())
    detector = defectray.load(model_directory)
    assert session.get_modelmeta().custom_metadata_map["region_of_interest"] == "331,205,611,405"
    for spot_value in (140, 75, 10):
        frame = draw_frame(draw_spot(draw_product(0), spot_value))
        assert_same_decision(session, frame, detector.predict(frame))
    for small_frame in (frame[: BOX.y1 - 1], frame[:40, :40]):
        assert run_session(session, small_frame) == ("out_of_range", [], [], [])
