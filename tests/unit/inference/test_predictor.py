"""Decisions, multi-page files and non-finite outputs."""

import io

import numpy as np
import pytest
from PIL import Image

import defectray
from defectray import UnreadableError
from defectray.imaging.decode import encode_png
from defectray.imaging.preprocess import convert_channels
from defectray.inference.backends.onnx_backend import OnnxBackend, create_session
from defectray.inference.predictor import detect_file, detect_files, preprocess_pages
from product_images import REVIEW_THRESHOLD, build_artifact, draw_product, draw_spot, save_artifact

GOOD_IMAGE = draw_product(0)
SUSPECT_IMAGE = draw_spot(GOOD_IMAGE, 75)
DEFECT_IMAGE = draw_spot(GOOD_IMAGE, 10)
NAN_IMAGE = draw_spot(GOOD_IMAGE, 255)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return defectray.load(save_artifact(build_artifact(), tmp_path_factory.mktemp("model")))


def encode_tiff(*pages):
    first_page, *other_pages = [Image.fromarray(pixels[..., 0]) for pixels in pages]
    file = io.BytesIO()
    first_page.save(file, "TIFF", save_all=True, append_images=other_pages)
    return file.getvalue()


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (GOOD_IMAGE, ("pass", False, "good", 0, None, 0)),
        (SUSPECT_IMAGE, ("review", False, "good", 0, "pit", 1)),
        (DEFECT_IMAGE, ("reject", True, "pit", 1, None, 0)),
    ],
    ids=["pass", "review", "reject"],
)
def test_prediction_has_the_fields_of_its_decision(pixels, expected, detector):
    prediction = detector.predict(pixels)
    assert detector.review_threshold == REVIEW_THRESHOLD
    assert expected == (
        prediction.decision,
        prediction.is_defect,
        prediction.label,
        len(prediction.regions),
        prediction.suspected_label,
        len(prediction.suspected_regions),
    )


def test_worst_page_decides_and_regions_name_their_page(detector):
    prediction = detector.predict(encode_tiff(GOOD_IMAGE, draw_spot(GOOD_IMAGE, 30), DEFECT_IMAGE, GOOD_IMAGE))
    assert prediction.decision == "reject"
    assert prediction.score == detector.predict(DEFECT_IMAGE).score
    assert [region["page"] for region in prediction.regions] == [3, 2]


@pytest.mark.parametrize(
    ("pixels", "status", "message"), [(GOOD_IMAGE // 64, "out_of_range", "page 2"), (NAN_IMAGE, "failed", "NaN")]
)
def test_page_without_a_score_never_lets_the_file_pass(pixels, status, message, detector):
    with pytest.raises(UnreadableError, match=message) as raised:
        detector.predict(encode_tiff(GOOD_IMAGE, pixels, GOOD_IMAGE))
    assert raised.value.status == status


def test_batch_matches_single_files_and_isolates_a_failure():
    artifact = build_artifact()
    backend = OnnxBackend(artifact)
    files = [encode_tiff(NAN_IMAGE, GOOD_IMAGE), encode_tiff(GOOD_IMAGE, DEFECT_IMAGE), encode_png(SUSPECT_IMAGE)]
    error, *results = detect_files(artifact, backend, [list(preprocess_pages(artifact, data)) for data in files])
    assert error.status == "failed"
    assert [image.page for image, _ in results] == [2, 1]
    assert [detection for _, detection in results] == [detect_file(artifact, backend, data)[1] for data in files[1:]]


@pytest.mark.parametrize("faulty_output", ["heat", "classes"])
def test_nan_in_an_output_map_never_passes(faulty_output, tmp_path):
    model_directory = save_artifact(build_artifact(faulty_output=faulty_output), tmp_path / "model")
    with pytest.raises(UnreadableError) as raised:
        defectray.load(model_directory).predict(NAN_IMAGE)
    assert raised.value.status == "failed"

    defectray.export(model_directory, tmp_path / "line.onnx")
    session = create_session((tmp_path / "line.onnx").read_bytes())
    assert session.run(["score", "in_range"], {"image": convert_channels(NAN_IMAGE, 3)}) == [np.inf, False]
    assert float(session.get_modelmeta().custom_metadata_map["review_threshold"]) == REVIEW_THRESHOLD
