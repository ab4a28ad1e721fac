import math
from dataclasses import replace

import numpy as np
import pytest

from defectray.imaging.decode import encode_png
from defectray.inference import parity
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.backends.torch_backend import restore_model
from defectray.inference.predictor import detect_file
from small_models import make_examples, train_small_model


@pytest.mark.parametrize(
    ("difference", "score_deviation", "min_tolerance", "expected"),
    [
        (0.09, 2.0, 0.0, True),
        (-0.11, 2.0, 0.0, False),
        (0.0005, 0.0, 0.001, True),
        (0.002, 0.0, 0.001, False),
        (math.nan, 2.0, 0.0, False),
    ],
)
def test_tolerance_scales_with_the_score_deviation(difference, score_deviation, min_tolerance, expected):
    result = parity.check_parity(
        np.array([1.0, 3.0 + difference]), np.array([1.0, 3.0]), score_deviation, min_tolerance
    )
    assert result.passed is expected


FILES = [b"not an image", *(encode_png(example.pixels) for example in make_examples(range(4)))]


def test_optimizations_record_the_score_deviation_and_keep_the_id():
    artifact = train_small_model("defect-map")
    backend = create_reference_backend(artifact)
    scores = [detect_file(artifact, backend, data)[1].score for data in FILES[1:]]
    optimized = parity.enable_optimizations(artifact, FILES)
    assert optimized.half_precision
    assert optimized.score_deviation == pytest.approx(np.std(scores), rel=1e-3)
    assert optimized.id == artifact.id


def test_graph_that_differs_from_the_weights_is_rejected():
    artifact = train_small_model("defect-map")
    model = restore_model(artifact).requires_grad_(False)
    for parameter in model.parameters():
        parameter *= 1.1
    with pytest.raises(RuntimeError, match="ONNX graph and the torch model differ"):
        parity.enable_optimizations(replace(artifact, weights=model.serialize_weights()), FILES)
