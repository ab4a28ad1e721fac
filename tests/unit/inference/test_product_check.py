from dataclasses import replace

import cv2
import numpy as np
import pytest
import simplejpeg

import defectray
from defectray import UnreadableError
from defectray.data.demo_data import draw_part
from defectray.imaging.decode import decode_image
from defectray.imaging.preprocess import convert_channels
from defectray.imaging.texture import FEATURE_COUNT, compute_features
from defectray.inference.artifact import load_package
from defectray.inference.backends.gpu_decoding import DeviceDecoder
from defectray.inference.backends.onnx_backend import OnnxBackend, create_session
from defectray.inference.predictor import preprocess_pixels, preprocess_reduced_jpeg
from defectray.inference.product_check import (
    ImageDescriptor,
    describe_image,
    find_format_violation,
    find_texture_violation,
)
from defectray.inference.product_check_fitting import compute_stained_features, extend_product_check, fit_product_check
from product_images import GRAY_AS_RGB, REFUSED_IMAGES, build_artifact, describe, draw_product, fit_check, save_artifact

TINT = [1.1, 1.0, 0.8]


@pytest.fixture(scope="module")
def check():
    return fit_check([draw_product(seed) for seed in range(30)])


def find_violation(check, pixels):
    descriptor = describe(pixels)
    return find_format_violation(check, descriptor) or find_texture_violation(check, descriptor)


def export_session(artifact, tmp_path):
    defectray.export(save_artifact(artifact, tmp_path / "model"), tmp_path / "line.onnx")
    return create_session((tmp_path / "line.onnx").read_bytes())


@pytest.mark.parametrize("name", REFUSED_IMAGES)
def test_image_of_another_product_is_out_of_range_with_its_cause(name, check, tmp_path):
    pixels, cause = REFUSED_IMAGES[name]
    with pytest.raises(UnreadableError, match=cause) as raised:
        defectray.load(save_artifact(build_artifact(check), tmp_path)).predict(pixels)
    assert raised.value.status == "out_of_range"


@pytest.mark.parametrize("part_count", [1, 2, 5, 30])
def test_new_images_are_accepted_for_any_training_set_size(part_count):
    check = fit_check([draw_product(seed) for seed in range(part_count)])
    assert [find_violation(check, draw_product(seed)) for seed in range(100, 120)] == [None] * 20
    assert find_violation(check, REFUSED_IMAGES["strip"][0])


def test_gray_as_rgb_other_exposure_and_a_large_defect_are_accepted(check):
    stained = draw_product(100)
    stained[20:180, 40:200] = stained[20:180, 40:200] * 0.85
    for pixels in (GRAY_AS_RGB, (draw_product(100) * 0.7).astype(np.uint8), stained):
        assert find_violation(check, pixels) is None


def test_varying_sizes_give_a_range():
    rng = np.random.default_rng(0)
    images = [draw_product(seed, *rng.integers(150, 300, 2)) for seed in range(50)]
    check = fit_check(images[:30])
    assert [find_violation(check, pixels) for pixels in images[30:]] == [None] * 20
    assert "24 pixels" in find_violation(check, images[0][:24])


def test_color_product_refuses_a_gray_image_and_another_hue():
    check = fit_check([draw_product(seed, tint=TINT) for seed in range(30)])
    assert find_violation(check, draw_product(100, tint=TINT)) is None
    assert "is gray" in find_violation(check, GRAY_AS_RGB)
    assert "does not resemble" in find_violation(check, draw_product(100, tint=[0.4, 1.0, 1.2]))


@pytest.mark.parametrize("shape", [(32, 32, 1), (33, 47, 3), (32, 640, 1)])
@pytest.mark.parametrize("value", [0, 255])
def test_features_of_a_constant_image_are_finite(shape, value):
    features = compute_features(np.full(shape, value, np.uint8))
    assert features.shape == (FEATURE_COUNT,)
    assert np.isfinite(features).all()


def test_large_training_set_is_accepted_with_a_bounded_number_of_references():
    features = np.random.default_rng(0).standard_t(3, (600, FEATURE_COUNT))
    images = [ImageDescriptor(64, 64, 0.0, row) for row in features]
    check = fit_product_check(images, [str(index // 2) for index in range(len(images))])
    assert len(check.references) == 256
    assert extend_product_check(check, images) == check


def test_recalibration_never_narrows_the_check(check):
    assert extend_product_check(check, [describe(draw_product(100))]) == check
    new_image = draw_product(0, 120, 160, grain=(1.5, 9.0), tint=TINT)
    extended = extend_product_check(check, [describe(new_image)])
    assert find_violation(extended, new_image) is None
    assert find_violation(extended, draw_product(100)) is None
    assert find_violation(extended, REFUSED_IMAGES["empty_belt"][0])
    assert find_violation(extended, draw_product(100, 150, 200))


def test_check_is_stored_and_has_its_own_id(check, tmp_path):
    artifact = load_package(save_artifact(build_artifact(check), tmp_path)).artifact
    assert artifact.product_check == check
    assert artifact.id == build_artifact().id
    assert build_artifact().input_check_id == ""
    assert artifact.input_check_id not in ("", build_artifact(replace(check, max_distance=9.0)).input_check_id)


@pytest.mark.parametrize("name", ["gray", "gray_as_rgb", "color", "other_product", "one_more_column"])
def test_reduced_and_device_decoding_give_the_same_outcome(name, check):
    accepted_images = {"gray": draw_product(100), "gray_as_rgb": GRAY_AS_RGB}
    pixels = accepted_images[name] if name in accepted_images else REFUSED_IMAGES[name][0]
    data = simplejpeg.encode_jpeg(pixels, 95, "GRAY" if pixels.shape[2] == 1 else "RGB")
    artifact = build_artifact(check)

    def decode_on_device():
        (result,) = DeviceDecoder(replace(artifact, score_deviation=100.0), OnnxBackend(artifact), "cpu")([data])
        if isinstance(result, UnreadableError):
            raise result
        return result

    for preprocess in (
        lambda: preprocess_pixels(artifact, decode_image(data)),
        lambda: preprocess_reduced_jpeg(artifact, data),
        decode_on_device,
    ):
        if name in accepted_images:
            assert preprocess().pixels.shape == (80, 112, 1)
        else:
            with pytest.raises(UnreadableError, match=REFUSED_IMAGES[name][1]):
                preprocess()


def test_export_refuses_the_same_images(check, tmp_path):
    session = export_session(build_artifact(check), tmp_path)
    score, in_range = session.run(["score", "in_range"], {"image": GRAY_AS_RGB})
    assert in_range
    assert score == pytest.approx(defectray.load(tmp_path / "model").predict(GRAY_AS_RGB).score, abs=1e-3)
    for pixels, _ in REFUSED_IMAGES.values():
        assert session.run(["score", "in_range"], {"image": convert_channels(pixels, 3)}) == [np.inf, False]


@pytest.mark.parametrize("factor", [0.999, 1.001])
def test_export_computes_the_same_distance(factor, tmp_path):
    check = fit_check([draw_product(seed, tint=TINT) for seed in range(5)])
    check = extend_product_check(check, [describe(draw_product(0, 120, 160, tint=TINT))])
    pixels = cv2.blur(draw_product(100, tint=[1.0, 1.0, 0.7]), (3, 3))
    check = replace(check, max_distance=factor * check.compute_distance(describe(pixels).features))
    session = export_session(build_artifact(check), tmp_path)
    assert session.run(["in_range"], {"image": pixels}) == [factor > 1]


def test_rough_patch_on_a_uniform_product_is_accepted():
    images = [draw_part("good", seed)[0][0] for seed in range(41)]
    pixels = images.pop()
    check = fit_product_check(
        [describe_image(image, *image.shape[:2]) for image in images],
        [str(index) for index in range(len(images))],
        [compute_stained_features(image) for image in images],
    )
    pixels[50:95, 70:130] = pixels[50:95, 70:130] * np.random.default_rng(0).uniform(0.4, 1.3, (45, 60, 1))
    assert check.compute_distance(describe_image(pixels, *pixels.shape[:2]).features) < check.max_distance


def test_dark_disc_on_plain_noise_is_accepted():
    images = list(np.random.default_rng(0).normal(150, 5, (17, 64, 64, 1)).astype(np.uint8))
    pixels = images.pop()
    check = fit_product_check(
        [describe_image(image, 64, 64) for image in images],
        [str(index) for index in range(len(images))],
        [compute_stained_features(image) for image in images],
    )
    pixels[cv2.circle(np.zeros((64, 64), np.uint8), (30, 25), 9, 1, -1) > 0] //= 3
    assert check.compute_distance(describe_image(pixels, 64, 64).features) < check.max_distance


def test_references_of_common_images_have_a_lower_limit_than_rare_ones():
    rng = np.random.default_rng(0)

    def draw_features(count):
        is_rare = rng.random((count, 1)) < 0.3
        return np.where(is_rare, rng.normal(3, 1, (count, FEATURE_COUNT)), rng.normal(0, 0.01, (count, FEATURE_COUNT)))

    images = [ImageDescriptor(64, 64, 0.0, row) for row in draw_features(300)]
    check = fit_product_check(images, [str(index) for index in range(len(images))])
    assert max(map(check.compute_distance, draw_features(400))) <= check.max_distance
    is_common = np.abs(check.references).max(axis=1) < 0.1
    assert check.scales[is_common].max() < check.scales[~is_common].min() / 2
    nearby_features = rng.normal(0, 0.2, FEATURE_COUNT)
    unscaled_distance = replace(check, scale_data=b"").compute_distance(nearby_features)
    assert check.compute_distance(nearby_features) > 2 * unscaled_distance
