"""Assemble the graph: preprocessing, the input checks, the stored network and postprocessing."""

import math

import numpy as np
import onnx
from onnxscript import GraphBuilder, OpBuilder, ir

from defectray.core.decisions import PASS, REJECT, REVIEW
from defectray.evaluation.calibration import Calibration
from defectray.exporters.onnx_pipeline.input_range import compute_statistics, is_in_range
from defectray.exporters.onnx_pipeline.postprocessing import compute_class_scores, find_regions
from defectray.exporters.onnx_pipeline.preprocessing import preprocess_image
from defectray.exporters.onnx_pipeline.product_check import is_trained_product
from defectray.exporters.onnx_pipeline.region_of_interest import fits_in_image, mask_map
from defectray.exporters.onnx_pipeline.tiling import run_tiled
from defectray.exporters.onnx_utils import IR_VERSION, OPSET_VERSION, clear_intermediate_types
from defectray.inference.artifact import ModelArtifact

DECISIONS = (PASS, REVIEW, REJECT, "out_of_range")  # by the value of the `decision` output


def build_pipeline_model(artifact: ModelArtifact, calibration: Calibration, stride: int) -> ir.Model:
    """`stride` is the number of input pixels per cell of the network's output maps."""
    graph = ir.Graph(inputs=[], outputs=[], nodes=[], name="defectray", opset_imports={"": OPSET_VERSION})
    builder = GraphBuilder(graph)
    op = builder.op
    class_count = len(artifact.defect_classes)
    area = artifact.preprocessing.region_of_interest

    image = builder.input("image", ir.DataType.UINT8, ["height", "width", "channels"])
    preprocessed = preprocess_image(op, image, artifact.preprocessing)
    statistics = compute_statistics(op, preprocessed)
    in_range = is_in_range(op, statistics, artifact.input_range)
    if artifact.product_check:
        in_range = op.And(in_range, is_trained_product(op, image, preprocessed, artifact.product_check))
    if area:
        in_range = op.And(in_range, fits_in_image(op, image, area))

    brightness = op.Cast(statistics.brightness, to=ir.DataType.FLOAT)
    maps = _compute_maps(op, artifact, preprocessed.pixels, brightness, stride)
    # The result of ReduceMax for a NaN depends on the runtime, but a comparison with a NaN is always false.
    is_finite = op.Cast(op.Less(op.Abs(maps), math.inf), to=ir.DataType.INT32)
    in_range = op.And(in_range, op.Cast(op.ReduceMin(is_finite, keepdims=0), to=ir.DataType.BOOL))
    anomaly_map = op.Gather(maps, 0)
    if area and area.mask_png:
        input_height, input_width = artifact.preprocessing.get_output_shape(*area.shape)
        anomaly_map = mask_map(op, anomaly_map, area, (input_height // stride, input_width // stride))
    class_logits = op.Slice(maps, [1], [1 + class_count])
    peak = op.ReduceMax(anomaly_map, keepdims=0)
    score = op.Where(in_range, peak, math.inf)  # an out-of-range image must not pass any threshold
    class_scores = compute_class_scores(op, anomaly_map, peak, class_logits)

    decision, region_threshold = _decide(op, score, in_range, calibration)
    inspected_shape = op.Constant(value_ints=list(area.shape)) if area else op.Shape(image, end=2)
    regions = find_regions(op, anomaly_map, class_logits, class_scores, inspected_shape, region_threshold)
    boxes = op.Add(regions.boxes, [area.x0, area.y0] * 2) if area else regions.boxes

    _add_output(builder, score, "score", ir.DataType.FLOAT, [])
    _add_output(builder, class_scores, "class_scores", ir.DataType.FLOAT, [class_count])
    _add_output(builder, anomaly_map, "map", ir.DataType.FLOAT, ["rows", "columns"])
    _add_output(builder, in_range, "in_range", ir.DataType.BOOL, [])
    _add_output(builder, decision, "decision", ir.DataType.INT64, [])
    _add_output(builder, boxes, "boxes", ir.DataType.INT64, ["box_count", 4])
    _add_output(builder, regions.scores, "box_scores", ir.DataType.FLOAT, ["box_count"])
    _add_output(builder, regions.class_indices, "box_classes", ir.DataType.INT64, ["box_count"])
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="defectray")


def _decide(op: OpBuilder, score: ir.Value, in_range: ir.Value, calibration: Calibration) -> tuple[ir.Value, ir.Value]:
    """Return an index into `DECISIONS`, and the score that a region must exceed to be an output."""
    threshold = op.Constant(value_float=_round_down(calibration.threshold))
    review_threshold = op.Constant(value_float=_round_down(calibration.review_threshold))
    is_rejected = op.Greater(score, threshold)
    decision = op.Where(op.Greater(score, review_threshold), DECISIONS.index(REVIEW), DECISIONS.index(PASS))
    decision = op.Where(is_rejected, DECISIONS.index(REJECT), decision)
    decision = op.Where(in_range, decision, DECISIONS.index("out_of_range"))
    return decision, op.Where(in_range, op.Where(is_rejected, threshold, review_threshold), math.inf)


def _round_down(threshold: float) -> float:
    """Return the float32 value that a float32 score exceeds exactly if it exceeds `threshold`."""
    nearest = np.float32(threshold)
    return float(nearest if float(nearest) <= threshold else np.nextafter(nearest, np.float32(-np.inf)))


def _compute_maps(
    op: OpBuilder, artifact: ModelArtifact, pixels: ir.Value, brightness: ir.Value, stride: int
) -> ir.Value:
    """Return the anomaly map followed by the class logits: (1 + defect classes, rows, columns)."""

    def run_network(op: OpBuilder, tile: ir.Value) -> ir.Value:
        # ONNX Runtime optimizes a convolution only if its weights are in the same graph, which may be a loop body.
        network = _import_network(op.builder.graph, artifact.onnx_model)
        inputs = [op.Unsqueeze(tile, [0])]
        if len(network.inputs) > 1:  # graphs before model format 3 have only the `images` input
            inputs.append(op.Unsqueeze(brightness, [0]))
        anomaly_maps, class_logits = op.call_inline(network, *inputs)
        return op.Concat(anomaly_maps, op.Squeeze(class_logits, [0]), axis=0)

    tile_size = artifact.preprocessing.tile_size
    if tile_size is None:
        return run_network(op, pixels)
    return run_tiled(op, pixels, run_network, tile_size, stride, map_count=1 + len(artifact.defect_classes))


def _import_network(graph: ir.Graph, onnx_model: bytes) -> ir.Function:
    """Return a stored network as a function for inlining, and move its weights into `graph`."""
    proto = onnx.load_from_string(onnx_model)
    proto = onnx.version_converter.convert_version(proto, OPSET_VERSION)  # older models were stored with opset 17
    network = ir.from_proto(proto).graph
    clear_intermediate_types(network)  # symbolic dimensions, such as "height", would collide with those of `graph`
    for name in list(network.initializers):
        weight = network.initializers.pop(name)
        weight.name = f"network.{name}"
        graph.register_initializer(weight)
    return ir.Function(domain="defectray", name="network", graph=network, attributes=[])


def _add_output(builder: GraphBuilder, value: ir.Value, name: str, dtype: ir.DataType, shape: list[int | str]) -> None:
    value.dtype = dtype
    value.shape = ir.Shape(shape)
    builder.add_output(value, name)
