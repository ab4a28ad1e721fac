"""The exported decision and boxes, compared with `extract_detection` and `predict`."""

import cv2
import numpy as np
import pytest
from onnxscript import GraphBuilder, ir

import defectray
from defectray.exporters.onnx_pipeline.postprocessing import compute_class_scores, find_regions
from defectray.exporters.onnx_utils import IR_VERSION, OPSET_VERSION, serialize_model
from defectray.imaging.preprocess import convert_channels
from defectray.inference.backends.base import ModelOutput
from defectray.inference.backends.onnx_backend import create_session
from defectray.inference.postprocessing import MAX_REGIONS, extract_detection
from export_helpers import assert_same_decision, list_boxes
from product_images import build_artifact, draw_product, draw_spot, save_artifact

CLASSES = ["chip", "pit", "scratch"]


def create_regions_session():
    graph = ir.Graph(inputs=[], outputs=[], nodes=[], name="regions", opset_imports={"": OPSET_VERSION})
    builder = GraphBuilder(graph)
    op = builder.op
    anomaly_map = builder.input("map", ir.DataType.FLOAT, ["rows", "columns"])
    logits = builder.input("logits", ir.DataType.FLOAT, [len(CLASSES), "rows", "columns"])
    shape = builder.input("shape", ir.DataType.INT64, [2])
    threshold = builder.input("threshold", ir.DataType.FLOAT, [])
    class_scores = compute_class_scores(op, anomaly_map, op.ReduceMax(anomaly_map, keepdims=0), logits)
    for name, value in find_regions(op, anomaly_map, logits, class_scores, shape, threshold)._asdict().items():
        builder.add_output(value, name)
    return create_session(serialize_model(ir.Model(graph, ir_version=IR_VERSION)))


def test_regions_match_extract_detection_on_random_maps():
    session = create_regions_session()
    region_counts = set()
    for seed in range(80):
        rng = np.random.default_rng(seed)
        map_shape = (1, 1) if seed < 5 else tuple(rng.integers(1, 48, 2))
        noise = cv2.GaussianBlur(rng.normal(0, 1, map_shape), (0, 0), rng.uniform(0.3, 3))
        anomaly_map = (noise / (noise.std() or 1) * rng.uniform(0.5, 6) + rng.uniform(-9, 2)).astype(np.float32)
        if seed % 4 == 0:
            anomaly_map = anomaly_map.round()  # plateaus and ties
        logits = rng.normal(0, 1, (len(CLASSES), *map_shape)).astype(np.float32)
        image_shape = rng.integers(20, 3000, 2)
        threshold = np.array(rng.uniform(-10, 4), np.float32)

        inputs = {"map": anomaly_map, "logits": logits, "shape": image_shape, "threshold": threshold}
        boxes, scores, class_indices = session.run(None, inputs)
        detection = extract_detection(ModelOutput(anomaly_map, logits), CLASSES, *image_shape.tolist())
        regions = [region for region in detection.regions if region["score"] > threshold]
        assert scores.tolist() == [region["score"] for region in regions], seed
        assert [CLASSES[index] for index in class_indices] == [region["label"] for region in regions], seed
        np.testing.assert_allclose(boxes.tolist(), list_boxes(regions), atol=1, err_msg=f"{seed=}")
        region_counts.add(len(regions))
    assert region_counts >= {0, 1, 2, MAX_REGIONS}


@pytest.fixture(scope="module")
def session_and_detector(tmp_path_factory):
    directory = save_artifact(build_artifact(), tmp_path_factory.mktemp("model"))
    defectray.export(directory, directory / "line.onnx")
    return create_session((directory / "line.onnx").read_bytes()), defectray.load(directory)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("spot_value", "expected_decision"), [(140, "pass"), (75, "review"), (10, "reject")])
def test_gray_and_rgb_inputs_get_the_decision_of_predict(channels, spot_value, expected_decision, session_and_detector):
    session, detector = session_and_detector
    image = convert_channels(draw_spot(draw_product(0), spot_value), channels)
    prediction = detector.predict(image)
    assert prediction.decision == expected_decision
    assert_same_decision(session, image, prediction)
