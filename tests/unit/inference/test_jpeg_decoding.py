"""Reduced-size decoding and device decoding, compared with full-size decoding on the CPU."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from defectray import InputError, UnreadableError
from defectray.data.sample import Sample
from defectray.imaging.decode import decode_image
from defectray.imaging.preprocess import Preprocessing
from defectray.inference.artifact import ModelArtifact, load_package
from defectray.inference.backends.base import ModelOutput
from defectray.inference.backends.gpu_decoding import DeviceDecoder
from defectray.inference.backends.torch_backend import TorchBackend
from defectray.inference.input_range import InputRange
from defectray.inference.predictor import predict_batch, preprocess_file, preprocess_pixels, preprocess_reduced_jpeg
from defectray.training.preparation import ExampleLoader, TrainingRow
from support import ROOT, TORCH_DEVICES

ARTIFACT = ModelArtifact(
    "defect-map", {}, ["good", "pit"], Preprocessing(64**2, 1), b"", b"", InputRange(20, 0), reduced_decoding=True
)


def score_by_brightness(images, brightness):
    """A backend whose score is the brightness, as a fraction of white."""
    return [ModelOutput(np.full((1, 1), mean / 255), np.zeros((1, 1, 1))) for mean in brightness]


def make_jpeg(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(60, 200, (*rng.integers(160, 1300, 2), 3), np.uint8)
    return cv2.imencode(".jpg", cv2.blur(pixels, (5, 5)))[1].tobytes()


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_jpeg_decoders_agree_up_to_rounding(seed, device):
    preprocessing = Preprocessing(64**2, channels=3 if seed % 2 else 1, shape=None if seed % 3 else (48, 64))
    artifact = replace(ARTIFACT, preprocessing=preprocessing)
    data = make_jpeg(seed)
    expected = preprocess_pixels(artifact, decode_image(data))
    (device_image,) = DeviceDecoder(artifact, score_by_brightness, device)([data])
    for actual in (preprocess_reduced_jpeg(artifact, data), device_image):
        assert (actual.height, actual.width) == (expected.height, expected.width)
        assert np.abs(actual.pixels.astype(int) - expected.pixels).mean() < 1
    with pytest.raises(UnreadableError) as raised:
        preprocess_file(artifact, data[: len(data) // 2] + b"\xff\xd9")
    assert raised.value.status == "truncated"


@pytest.mark.parametrize("channels", [1, 3])
def test_training_and_scoring_decode_a_large_jpeg_to_the_same_pixels(channels, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelArtifact, "needs_color", True)  # as for every model that has a product check
    artifact = replace(ARTIFACT, preprocessing=Preprocessing(64**2, channels))
    data = make_jpeg(0)
    (tmp_path / "part.jpg").write_bytes(data)
    row = TrainingRow(Sample(str(tmp_path / "part.jpg"), "good"), 0, 0, 0)
    example = ExampleLoader(artifact.classes, artifact.preprocessing)(row)
    assert np.array_equal(example.pixels, preprocess_file(artifact, data).pixels)
    assert not np.array_equal(example.pixels, preprocess_pixels(artifact, decode_image(data)).pixels)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_device_decoder_gives_each_file_the_same_pixels_in_any_batch(device):
    large_pixels = decode_image(make_jpeg(0))
    images = [large_pixels, large_pixels[:100, :90], 255 - large_pixels, large_pixels[..., :1]]
    files = [cv2.imencode(".jpg", pixels)[1].tobytes() for pixels in images]
    decoder = DeviceDecoder(ARTIFACT, score_by_brightness, device)
    for data, image in zip(files, decoder(files), strict=True):
        assert np.array_equal(image.pixels, decoder([data])[0].pixels)
        assert np.abs(image.pixels.astype(int) - preprocess_file(ARTIFACT, data).pixels).mean() < 0.3


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_network_reads_decoded_pixels_from_the_device(device):
    artifact = load_package(ROOT / "tests/stored/model-3").artifact
    artifact = replace(artifact, input_range=InputRange(0, 0), score_deviation=1e9)
    backend = TorchBackend(artifact, half=False, device=device)
    backend.max_batch_pixels = 10**8
    gray_pixels = decode_image(make_jpeg(0))[..., :1].repeat(artifact.preprocessing.channels, axis=2)
    (image,) = DeviceDecoder(artifact, backend, device)([cv2.imencode(".jpg", gray_pixels)[1].tobytes()])
    images = [image._replace(pixels=np.zeros_like(image.pixels)), image._replace(device_pixels=None)]
    from_device, from_host = predict_batch(artifact, backend, images)
    assert image.device_pixels.device.type == device
    assert from_device.score == pytest.approx(from_host.score, abs=1e-3)


def test_device_decoder_rejects_a_score_difference_above_the_tolerance():
    decoder = DeviceDecoder(replace(ARTIFACT, score_deviation=1e-9), score_by_brightness, "cpu")
    with pytest.raises(InputError, match="Use --device gpu"):
        decoder([make_jpeg(0)])


def test_device_decoder_returns_an_error_for_each_invalid_file():
    black_jpeg = cv2.imencode(".jpg", np.zeros((64, 64), np.uint8))[1].tobytes()
    decoder = DeviceDecoder(ARTIFACT, score_by_brightness, "cpu")
    assert decoder([black_jpeg])[0].status == "out_of_range"
    error, image = decoder([b"not an image", make_jpeg(0)])
    assert error.status == "not_an_image"
    assert image.pixels.dtype == np.uint8
