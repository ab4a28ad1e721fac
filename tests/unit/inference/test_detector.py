"""The inputs and outputs of `predict`, and pickling."""

import dataclasses
import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import defectray
from defectray import UnreadableError
from defectray.imaging.decode import decode_image, encode_png
from defectray.imaging.inputs import read_image_input
from defectray.imaging.orientation import ORIENTATION_TAG
from defectray.inference.predictor import Prediction
from product_images import HEIGHT, WIDTH, build_artifact, draw_product, draw_spot, save_artifact

GOOD_IMAGE = draw_product(0)
DEFECT_IMAGE = draw_spot(GOOD_IMAGE, 10)
COLOR_IMAGE = Image.fromarray(draw_product(0, tint=[1.1, 1.0, 0.8]))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return defectray.load(save_artifact(build_artifact(), tmp_path_factory.mktemp("model")), threads=1)


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def assert_pil_image_equals_file(data, tolerance=0):
    actual = read_image_input(Image.open(io.BytesIO(data)))
    expected = decode_image(data)
    assert (actual.dtype, actual.shape[:2]) == (expected.dtype, expected.shape[:2])
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_pil_image_is_oriented_like_its_file(file_format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    assert_pil_image_equals_file(encode_image(COLOR_IMAGE, file_format, exif=exif), 2 * (file_format == "JPEG"))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_pil_mode_gives_the_pixels_of_its_file(mode):
    assert_pil_image_equals_file(encode_image(COLOR_IMAGE.convert(mode), "PNG"))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
def test_pil_image_keeps_16_bits(file_format):
    assert_pil_image_equals_file(encode_image(Image.fromarray(GOOD_IMAGE[..., 0] * np.uint16(200)), file_format))


def test_unusable_pil_image_gets_a_status(detector):
    page = Image.fromarray(GOOD_IMAGE[..., 0])
    images = [
        (Image.open(io.BytesIO(encode_image(page, "TIFF", save_all=True, append_images=[page]))), "unsupported"),
        (page.convert("F"), "unsupported"),
        (Image.open(io.BytesIO(encode_image(page, "PNG")[:2000])), "truncated"),
    ]
    for image, expected_status in images:
        with pytest.raises(UnreadableError) as raised:
            detector.predict(image)
        assert raised.value.status == expected_status


def test_list_gives_predictions_in_order_and_an_error_names_its_index(detector):
    predictions = detector.predict([Image.fromarray(DEFECT_IMAGE[..., 0]), GOOD_IMAGE, encode_png(DEFECT_IMAGE)])
    assert predictions == [detector.predict(pixels) for pixels in (DEFECT_IMAGE, GOOD_IMAGE, DEFECT_IMAGE)]
    assert detector.predict([]) == []
    with pytest.raises(UnreadableError, match="at index 1, the file is empty"):
        detector.predict((GOOD_IMAGE, b""))


def test_anomaly_map_is_not_a_field(detector):
    prediction = detector.predict(DEFECT_IMAGE)
    assert prediction.anomaly_map.max() == prediction.score
    assert Prediction(**json.loads(json.dumps(dataclasses.asdict(prediction)))) == prediction
    assert vars(prediction) == dataclasses.asdict(prediction)


def test_plot_marks_the_defect_on_the_worst_page(detector):
    good_page, defect_page = (Image.fromarray(pixels[..., 0]) for pixels in (GOOD_IMAGE, DEFECT_IMAGE))
    data = encode_image(good_page, "TIFF", save_all=True, append_images=[defect_page])
    plot = Image.open(io.BytesIO(detector.predict(data).plot(data)._repr_png_()))
    scale = plot.width / WIDTH
    defect_red, defect_green, _ = plot.getpixel((round(125 * scale), round(85 * scale)))
    assert defect_red > 100
    assert defect_green < 60
    assert len(set(plot.getpixel((round(250 * scale), round((HEIGHT - 20) * scale))))) == 1  # still gray


def test_detector_and_prediction_survive_pickling(detector):
    restored_detector = pickle.loads(pickle.dumps(detector))
    prediction = pickle.loads(pickle.dumps(restored_detector.predict(DEFECT_IMAGE)))
    assert (restored_detector.id, prediction) == (detector.id, detector.predict(DEFECT_IMAGE))
    assert prediction.anomaly_map.max() == prediction.score
