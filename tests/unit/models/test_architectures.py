"""The contract of every architecture in the registry."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import defectray
from defectray.imaging.preprocess import Preprocessing
from defectray.inference.artifact import load_package
from defectray.inference.backends.base import compute_maps
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.backends.torch_backend import TorchBackend, restore_model
from defectray.models.layers.cbam import Cbam
from defectray.models.registry import ARCHITECTURES
from small_models import make_config, make_examples, save_model, train_small_model

CASES = [(architecture, {}) for architecture in ARCHITECTURES] + [
    ("defect-map", {"channels": 3, "freeze_backbone": True, "members": 2}),
    ("defect-map", {"masks": False, "head_first": True}),
    pytest.param("patch-svdd", {"channels": 3}, marks=pytest.mark.slow),
]


def compute_scores(artifact, backend, examples):
    images = [example.pixels for example in examples]
    outputs = compute_maps(artifact, backend, images, [example.brightness for example in examples])
    return np.array([output.anomaly_map.max() for output in outputs])


def create_meta_model(architecture, recipe="default", **settings):
    config = make_config(architecture, recipe, **settings)
    with torch.device("meta"):
        return config.create_model(Preprocessing(0, 3, shape=(config.image_size, config.image_size)))


def count_modules(model, module_types):
    return sum(isinstance(module, module_types) for module in model.modules())


@pytest.mark.parametrize(("architecture", "options"), CASES, ids=str)
def test_model_learns_round_trips_and_scores_equally_in_every_backend_and_batch(architecture, options, tmp_path):
    original = train_small_model(architecture, **options)
    artifact = load_package(save_model(original, tmp_path)).artifact
    assert artifact == original
    assert artifact.id == original.id

    examples = make_examples(range(100, 120), artifact.preprocessing.channels)
    expected = compute_scores(artifact, create_reference_backend(artifact), examples)
    assert np.mean(expected[1::2, None] > expected[::2]) > 0.9
    assert defectray.load(tmp_path).predict(examples[3].pixels).score == pytest.approx(expected[3], abs=1e-4)

    images = torch.tensor(np.stack([example.pixels for example in examples]))
    with torch.no_grad():
        anomaly_maps, _ = restore_model(artifact)(images, torch.tensor([example.brightness for example in examples]))
    assert anomaly_maps.amax((1, 2)).numpy() == pytest.approx(expected, abs=0.01 * float(expected.std()))


@pytest.mark.parametrize("architecture", ["defect-map", "unet-softmax", "patch-memory"])
def test_map_model_detects_a_defect_in_a_corner_and_on_a_tile_boundary(architecture, tmp_path):
    artifact = train_small_model(architecture)
    artifact = replace(artifact, preprocessing=replace(artifact.preprocessing, max_pixels=10**6, tile_size=160))
    detector = defectray.load(save_model(artifact, tmp_path))
    good, defective = make_examples([200, 201])
    y, x = np.argwhere(defective.mask).mean(0).astype(int)
    for top, left in ((0, 0), (96 - y, 192 - x), (128, 320)):
        image = np.tile(good.pixels, (3, 6, 1))
        image[top : top + 64, left : left + 64][defective.mask > 0] //= 3
        box = detector.predict(image).regions[0]
        assert box["x0"] <= left + x <= box["x1"]
        assert box["y0"] <= top + y <= box["y1"]


def test_patch_memory_stored_without_the_early_block_setting_uses_no_early_block():
    artifact = train_small_model("patch-memory", early_block=0)
    older = replace(artifact, settings={name: artifact.settings[name] for name in ("backbone", "blocks", "bank")})
    examples = make_examples(range(100, 104))
    expected = compute_scores(artifact, create_reference_backend(artifact), examples)
    actual = compute_scores(older, TorchBackend(older, half=False, device="cpu"), examples)
    assert actual == pytest.approx(expected, abs=0.01)


def test_paper_recipes_build_the_published_networks():
    assert create_meta_model("attention-cnn", "paper").head[1].in_features == 14 * 14 * 64
    cbam_counts = [count_modules(create_meta_model("vgg13-cbam", variant=variant), Cbam) for variant in range(6)]
    assert cbam_counts == [0, 5, 4, 3, 2, 1]
    vgg = create_meta_model("vgg13-cbam", "paper", variant=0)
    assert count_modules(vgg, torch.nn.Conv2d) == 10
    assert [layer.out_features for layer in vgg.head[1::3]] == [2048, 2048, 2]
    unet = create_meta_model("unet-softmax", "paper")
    assert count_modules(unet, (torch.nn.Conv2d, torch.nn.ConvTranspose2d)) == 23
    for architecture in ("attention-cnn", "vgg13-cbam"):
        model = create_meta_model(architecture, "paper")
        pixels = torch.zeros(2, 3, model.input_size, model.input_size, device="meta")
        assert model.compute_logits(pixels).shape == (2, 2)
