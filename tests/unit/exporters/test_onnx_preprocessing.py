"""The graph computes the resize plan itself, so it must be tested against `Preprocessing`."""

import numpy as np
import pytest
from onnxscript import GraphBuilder, ir

from defectray.exporters.onnx_pipeline.preprocessing import preprocess_image
from defectray.exporters.onnx_utils import IR_VERSION, OPSET_VERSION, serialize_model
from defectray.imaging.preprocess import Preprocessing
from defectray.inference.backends.onnx_backend import create_session


def create_preprocessing_session(preprocessing):
    graph = ir.Graph(inputs=[], outputs=[], nodes=[], name="preprocessing", opset_imports={"": OPSET_VERSION})
    builder = GraphBuilder(graph)
    image = builder.input("image", ir.DataType.UINT8, ["height", "width", 3])
    builder.add_output(preprocess_image(builder.op, image, preprocessing).pixels, "pixels")
    return create_session(serialize_model(ir.Model(graph, ir_version=IR_VERSION)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [None, (48, 64)])
def test_graph_reproduces_preprocessing_exactly(channels, shape):
    preprocessing = Preprocessing(64**2, channels, shape=shape)
    session = create_preprocessing_session(preprocessing)
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (21, 37), (64, 64), (128, 128), (40, 901), *rng.integers(20, 600, (10, 2))]:
        image = rng.integers(0, 256, (height, width, 3), np.uint8)
        (pixels,) = session.run(None, {"image": image})
        np.testing.assert_array_equal(pixels, preprocessing(image), err_msg=f"{height=}, {width=}")
