"""The torch backend rebuilds a stored model from its settings and weight keys, so their meaning must not change."""

import json
import zlib

import numpy as np
import pytest
import torch

from defectray.imaging.preprocess import Preprocessing
from defectray.models.registry import create_model
from support import ROOT

# Each `output` is what `compute_output` returned in the release that wrote those settings. Add cases, and change none.
CASES = json.loads((ROOT / "tests/stored/networks.json").read_text())


def generate_noise(name, shape):
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))


@torch.no_grad()
def compute_output(architecture, settings, shape):
    """Each weight is seeded by its stored key, so no weights need to be stored and a renamed key changes the output."""
    preprocessing = Preprocessing(64**2, 1, shape=shape)
    model = create_model(architecture, ["good", "pit", "unknown"], preprocessing, settings).eval()
    for state_key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            key = model.get_stored_key(state_key)
            noise = generate_noise(key, tensor.shape) ** (2 if key.endswith(("counts", "wins")) else 1)
            offset = key.endswith(("weight", "running_var", "gamma", "unit", "norms"))
            tensor.copy_(noise / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else offset + noise / 10)
    pixels = (128 + 40 * generate_noise("pixels", (1, 64, 64, 1))).clamp(0, 255).byte()
    outputs = model(pixels, torch.tensor([128.0]))
    return [float(reduce(output)) for output in outputs for reduce in (torch.amax, torch.mean)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["model"])
def test_released_settings_give_the_same_maps(case):
    output = compute_output(case["model"], case["settings"], case["shape"])
    assert output == pytest.approx(case["output"], rel=2e-4, abs=2e-4)
