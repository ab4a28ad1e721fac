"""The GPU path's failure handling, on the CPU."""

import numpy as np
import pytest
import torch

from defectray.core.errors import DecodingParityError
from defectray.distributed import executor
from defectray.distributed.scoring import gpu_stages
from defectray.distributed.scoring.gpu_stages import _isolate_failures
from defectray.inference.artifact import load_package
from defectray.inference.backends.base import ModelOutput
from defectray.inference.backends.gpu_decoding import DeviceDecoder
from defectray.inference.backends.half_precision import CheckedHalfBackend
from defectray.inference.backends.onnx_backend import OnnxBackend
from defectray.inference.backends.torch_backend import TorchBackend
from defectray.inference.predictor import detect_files, preprocess_pages
from defectray.storage.entry import FileEntry
from stored_files import ARCHIVE_DIRECTORY, STORED_DIRECTORY
from support import TORCH_DEVICES

LOADED_FILES = [(FileEntry(name, 1, 0, ""), name.encode()) for name in ("first", "poison", "last")]


class WorkerCrash(BaseException):
    pass


def make_scorer(error):
    def score_files(files):
        if b"poison" in files:
            raise error
        return list(files)

    return score_files


def test_exception_fails_only_its_file(cluster_store):
    first, failure, last = _isolate_failures("job", make_scorer(torch.OutOfMemoryError("4 GiB")), LOADED_FILES)
    assert (first, failure.status, last) == (b"first", "failed", b"last")
    assert cluster_store == {}


def test_crash_is_attributed_to_its_file(cluster_store):
    def crash_on_poison(files):
        if b"poison" in files:
            raise WorkerCrash(dict(cluster_store))
        return list(files)

    for _ in range(3):
        with pytest.raises(WorkerCrash) as crash:
            _isolate_failures("job", crash_on_poison, LOADED_FILES)
        cluster_store.update(crash.value.args[0])  # a killed process runs no `finally`
    first, failure, last = _isolate_failures("job", crash_on_poison, LOADED_FILES)
    assert (first, failure.status, last) == (b"first", "crashed", b"last")


def test_failed_decoding_check_ends_the_run(cluster_store):
    with pytest.raises(DecodingParityError):
        _isolate_failures("job", make_scorer(DecodingParityError("differs")), LOADED_FILES)


def test_failed_decoding_check_fails_only_that_model_when_a_job_has_several(cluster_store, monkeypatch):
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    pages = list(preprocess_pages(artifact, (ARCHIVE_DIRECTORY / "pit-gray.png").read_bytes()))
    errors = [DecodingParityError("differs")]

    def fail_once(decoder, files):
        if errors:
            raise errors.pop()
        return []

    monkeypatch.setattr(DeviceDecoder, "__call__", fail_once)
    monkeypatch.setattr(executor, "get_object", lambda artifact: artifact)
    monkeypatch.setattr(executor, "map_on_tasks", lambda dataset, function: dataset)
    monkeypatch.setattr(executor, "map_on_actors", lambda dataset, create_function, *resources: create_function())
    monkeypatch.setattr(gpu_stages, "_compute_actors_per_gpu", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda thread_count: None)
    score_batch = gpu_stages.add_gpu_stages(None, "job", [artifact] * 2, int, lambda results, _: results[0], True)
    results = [score_batch(([(FileEntry("part", 1, 0, ""), pages)], index))[0] for index in (0, 1, 0)]
    assert [result.error and result.error.detail for result in results] == ["differs", None, "differs"]


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_batch_size_shrinks_to_the_memory(device):
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    backend = TorchBackend(artifact, half=False, device=device)
    images = list(np.random.default_rng(0).integers(100, 200, (9, 32, 32, artifact.preprocessing.channels), np.uint8))
    expected = [output.anomaly_map for output in backend(images, [150.0] * 9)]
    max_image_count = 3

    def limit_memory(module, inputs):
        if len(inputs[0]) > max_image_count:
            raise torch.OutOfMemoryError

    backend._model.register_forward_pre_hook(limit_memory)
    backend.max_batch_pixels = 16_000_000
    actual = [output.anomaly_map for output in backend(images, [150.0] * 9)]
    assert np.array(actual) == pytest.approx(np.array(expected), abs=1e-3)
    assert backend.max_batch_pixels == 2 * 32 * 32

    max_image_count = 0
    with pytest.raises(torch.OutOfMemoryError):
        backend(images, [150.0] * 9)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_batched_scores_match_the_reference_backend(device):
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    files = [(ARCHIVE_DIRECTORY / f"{label}-gray.png").read_bytes() for label in ("good", "pit", "chip", "scratch")]
    pages = [list(preprocess_pages(artifact, data)) for data in files]
    backend = TorchBackend(artifact, half=False, device=device)
    backend.max_batch_pixels = 16_000_000
    expected = [detection.score for _, detection in detect_files(artifact, OnnxBackend(artifact), pages)]
    actual = [detection.score for _, detection in detect_files(artifact, backend, pages)]
    assert actual == pytest.approx(expected, abs=1e-3)


class ConstantBackend:
    def __init__(self, name, score):
        self.name = name
        self.score = score

    def __call__(self, images, brightness):
        return [ModelOutput(np.full((1, 1), self.score), np.zeros((1, 1, 1))) for _ in images]


@pytest.mark.parametrize(("half_score", "expected_name"), [(1.01, "float16"), (1.2, "float32"), (np.nan, "float32")])
def test_float16_is_used_only_after_it_matches_on_the_device(half_score, expected_name):
    backends = {"float32": ConstantBackend("float32", 1.0), "float16": ConstantBackend("float16", half_score)}
    backend = CheckedHalfBackend(*backends.values(), score_deviation=1.0)
    for name in ("float32", "float32", expected_name):
        assert backend([None] * 24, [1.0] * 24)[0].anomaly_map.item() == backends[name].score
        assert backend.name == name


def test_float16_overflow_after_the_check_is_scored_in_float32():
    float16_backend = ConstantBackend("float16", 1.0)
    backend = CheckedHalfBackend(ConstantBackend("float32", 1.0), float16_backend, score_deviation=1.0)
    for _ in range(2):
        backend([None] * 48, [1.0] * 48)
    assert backend.name == "float16"
    float16_backend.score = np.inf
    assert backend([None], [1.0])[0].anomaly_map.item() == 1
    assert backend.name == "float32"
