"""`extract_detection` as ONNX operators. An anomaly map is (rows, columns), and logits (classes, rows, columns)."""

import math
from typing import NamedTuple

from onnxscript import OpBuilder, ir

from defectray.exporters.onnx_pipeline.input_range import SLICE_TO_END
from defectray.exporters.onnx_pipeline.loops import run_loop
from defectray.exporters.onnx_pipeline.morphology import (
    convert_to_mask,
    dilate_map,
    flood_fill,
    has_any_cell,
    mark_first_maximum,
)
from defectray.inference.postprocessing import (
    CONTOUR_FRACTION,
    INSET_PER_BLUR,
    MAX_INSET,
    MAX_LOW_REGIONS,
    MAX_REGIONS,
    MIN_CONTOUR_DEPTH,
    MIN_EDGE_DISTANCE,
    MIN_PEAK_HEIGHT,
    MIN_SECONDARY_SCORE,
    REGION_SCORE_MARGIN,
)

_REGION_COLUMN_COUNT = 6  # x0, y0, x1, y1, score, class index


class RegionValues(NamedTuple):
    boxes: ir.Value  # int64 (N, 4): x0, y0, x1, y1
    scores: ir.Value  # float32 (N,)
    class_indices: ir.Value  # int64 (N,)


def compute_class_scores(op: OpBuilder, anomaly_map: ir.Value, peak: ir.Value, class_logits: ir.Value) -> ir.Value:
    """Return the softmax of the mean logits in the region around `peak`."""
    min_score = op.Min(op.Sub(peak, REGION_SCORE_MARGIN), 0.0)
    foreground = convert_to_mask(op, op.GreaterOrEqual(anomaly_map, min_score))
    mask = flood_fill(op, "label_fill", mark_first_maximum(op, anomaly_map), foreground)
    masked_means = op.ReduceMean(op.Mul(class_logits, mask), [1, 2], keepdims=0)
    return op.Softmax(op.Div(masked_means, op.ReduceMean(mask, keepdims=0)))


def find_regions(
    op: OpBuilder,
    anomaly_map: ir.Value,
    class_logits: ir.Value,
    class_scores: ir.Value,
    image_shape: ir.Value,
    threshold: ir.Value,
) -> RegionValues:
    """Return the regions that score above `threshold`, in the pixels of an image of `image_shape` (int64 (2,))."""
    top_score = op.ReduceMax(anomaly_map, keepdims=0)
    background = _compute_background(op, anomaly_map)
    min_peak_score = op.Min(op.Add(background, MIN_PEAK_HEIGHT), 0.0)
    is_peak = op.And(op.Equal(anomaly_map, dilate_map(op, anomaly_map)), op.Greater(anomaly_map, min_peak_score))
    is_peak = op.And(is_peak, op.GreaterOrEqual(top_score, MIN_SECONDARY_SCORE))
    secondary_peaks = op.Where(is_peak, anomaly_map, -math.inf)

    def add_region(
        op: OpBuilder, index: ir.Value, peaks: ir.Value, claimed: ir.Value, table: ir.Value
    ) -> tuple[ir.Value, ...]:
        score = op.ReduceMax(peaks, keepdims=0)
        drop = op.Sub(anomaly_map, score)
        is_available = op.And(op.Equal(claimed, 0.0), op.LessOrEqual(drop, 0.0))
        seed = mark_first_maximum(op, peaks)
        mask, depth = _claim_component(op, drop, seed, is_available, claimed, op.Sub(score, background))

        # The last region covers all remaining peaks.
        is_last = op.Equal(index, MAX_REGIONS - 1)
        last_level = op.Min(op.Max(min_peak_score, MIN_SECONDARY_SCORE), score)
        remaining = convert_to_mask(op, op.And(is_available, op.GreaterOrEqual(anomaly_map, last_level)))
        mask = op.Where(is_last, remaining, mask)
        level = op.Where(is_last, last_level, op.Sub(score, depth))

        logit_sums = op.ReduceSum(op.Mul(class_logits, mask), [1, 2], keepdims=0)
        class_index = op.ArgMax(op.Where(op.Equal(index, 0), class_scores, logit_sums))  # (1,)
        box = _compute_box(op, anomaly_map, mask, level, score, image_shape)
        row = op.Concat(box, op.Unsqueeze(score, [0]), op.Cast(class_index, to=ir.DataType.FLOAT), axis=0)
        table = op.Concat(table, op.Unsqueeze(row, [0]), axis=0)

        claimed = op.Max(claimed, mask)
        next_peaks = op.Where(op.Equal(claimed, 0.0), secondary_peaks, -math.inf)
        next_score = op.ReduceMax(next_peaks, keepdims=0)
        is_low = convert_to_mask(op, op.Less(op.Gather(table, 4, axis=1), MIN_SECONDARY_SCORE))
        is_within_limit = op.Less(op.ReduceSum(is_low, keepdims=0), float(MAX_LOW_REGIONS))
        return op.And(op.Greater(next_score, threshold), is_within_limit), next_peaks, claimed, table

    initial_states = [
        anomaly_map,
        op.ConstantOfShape(op.Shape(anomaly_map)),
        op.ConstantOfShape([0, _REGION_COLUMN_COUNT]),
    ]
    has_regions = op.Greater(top_score, threshold)
    _, _, table = run_loop(op, "regions", add_region, initial_states, [2, 2, 2], MAX_REGIONS, has_regions)
    return RegionValues(
        boxes=op.Cast(op.Slice(table, [0], [4], [1]), to=ir.DataType.INT64),
        scores=op.Gather(table, 4, axis=1),
        class_indices=op.Cast(op.Gather(table, 5, axis=1), to=ir.DataType.INT64),
    )


def _compute_background(op: OpBuilder, anomaly_map: ir.Value) -> ir.Value:
    """The upper median of every second row and column, but at most 0."""
    samples = op.Reshape(op.Slice(anomaly_map, [0, 0], [SLICE_TO_END] * 2, [0, 1], [2, 2]), [-1])
    lower_half, _ = op.TopK(samples, op.Add(op.Div(op.Shape(samples), 2), 1), largest=0, _outputs=2)
    return op.Min(op.ReduceMax(lower_half, keepdims=0), 0.0)


def _claim_component(
    op: OpBuilder, drop: ir.Value, seed: ir.Value, is_available: ir.Value, claimed: ir.Value, peak_height: ir.Value
) -> list[ir.Value]:
    """Return the component's mask and its depth below the peak. `drop` is the map minus the peak's score."""
    beside_claimed = dilate_map(op, claimed)

    def fill_at_half_depth(op: OpBuilder, _index: ir.Value, _mask: ir.Value, depth: ir.Value) -> tuple[ir.Value, ...]:
        depth = op.Mul(depth, 0.5)
        foreground = convert_to_mask(op, op.And(is_available, op.GreaterOrEqual(drop, op.Neg(depth))))
        mask = flood_fill(op, "region_fill", seed, foreground)
        is_touching = has_any_cell(op, op.Mul(mask, beside_claimed))
        return op.And(is_touching, op.Greater(depth, MIN_CONTOUR_DEPTH)), mask, depth

    first_depth = op.Max(op.Mul(peak_height, CONTOUR_FRACTION), MIN_CONTOUR_DEPTH)
    return run_loop(op, "depths", fill_at_half_depth, [seed, op.Mul(first_depth, 2.0)], state_ranks=[2, 0])


def _compute_box(
    op: OpBuilder, anomaly_map: ir.Value, mask: ir.Value, level: ir.Value, score: ir.Value, image_shape: ir.Value
) -> ir.Value:
    """Return float32 (4,): x0, y0, x1, y1."""
    scores = op.Max(anomaly_map, op.Sub(op.Mul(level, 2.0), score))
    height, width = (op.Gather(image_shape, [axis]) for axis in (0, 1))
    y0, y1 = _compute_row_range(op, scores, mask, level, score, height)
    x0, x1 = _compute_row_range(op, op.Transpose(scores), op.Transpose(mask), level, score, width)
    return op.Cast(op.Concat(x0, y0, x1, y1, axis=0), to=ir.DataType.FLOAT)


def _compute_row_range(
    op: OpBuilder, scores: ir.Value, mask: ir.Value, level: ir.Value, score: ir.Value, height: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Return the first and the exclusive last pixel row of `mask`, each as float64 (1,)."""
    height = op.Cast(height, to=ir.DataType.DOUBLE)
    cell_height = op.Div(height, op.Cast(op.Shape(mask, end=1), to=ir.DataType.DOUBLE))
    is_occupied = op.ReduceMax(mask, [1], keepdims=0)  # (rows,)
    first_row, last_row = (op.ArgMax(is_occupied, keepdims=0, select_last_index=is_last) for is_last in (0, 1))
    half_span = op.Mul(op.Cast(op.Sub(last_row, first_row), to=ir.DataType.FLOAT), 0.5)
    # A row outside the map then behaves like a cell of another region.
    padded_scores = op.Pad(scores, [1, 0, 1, 0], math.inf)

    def compute_edge(row: ir.Value, direction: int) -> ir.Value:
        """`_locate_edge`, converted to pixels."""
        row_scores = op.Where(op.Greater(op.Gather(mask, row), 0.0), op.Gather(scores, row), -math.inf)
        column = op.ArgMax(row_scores, keepdims=0)
        inner_score = op.Gather(row_scores, column)
        outer_score = op.Gather(op.Gather(padded_scores, op.Add(row, 1 + direction)), column)
        slope = op.Sub(inner_score, outer_score)
        contour_distance = op.Div(op.Relu(op.Sub(inner_score, level)), slope)
        blur = op.Sub(op.Div(op.Sub(score, level), slope), 0.5)
        inset = op.Min(op.Mul(blur, INSET_PER_BLUR), MAX_INSET, op.Mul(op.Add(contour_distance, half_span), 0.5))
        distance = op.Max(op.Sub(contour_distance, inset), MIN_EDGE_DISTANCE)
        distance = op.Cast(op.Where(op.GreaterOrEqual(outer_score, level), 0.5, distance), to=ir.DataType.DOUBLE)
        center = op.Add(op.Cast(row, to=ir.DataType.DOUBLE), 0.5)
        return op.Round(op.Mul(op.Add(center, op.Mul(distance, float(direction))), cell_height))

    start = op.Min(compute_edge(first_row, -1), op.Sub(height, 1.0))
    return start, op.Max(compute_edge(last_row, 1), op.Add(start, 1.0))
