"""`describe_image` and the `ProductCheck` as ONNX operators."""

from functools import reduce

import numpy as np
from onnxscript import OpBuilder, ir

from defectray.exporters.onnx_pipeline.input_range import SLICE_TO_END, compute_differences
from defectray.exporters.onnx_pipeline.preprocessing import PreprocessedValues
from defectray.imaging.texture import (
    CHANNEL_OFFSET,
    COLOR_STRIDE,
    FULL_SIZE_ROW_STRIDE,
    LEVEL_COUNT,
    NOISE_FLOOR,
    SIDE_DIVISOR,
)
from defectray.inference.product_check import MAX_GRAY_COLORFULNESS, MIN_COLOR_COLORFULNESS, ProductCheck


def is_trained_product(
    op: OpBuilder, image: ir.Value, preprocessed: PreprocessedValues, check: ProductCheck
) -> ir.Value:
    """Return a bool scalar. `image` is the graph's input."""
    subsampled = op.Slice(preprocessed.color, [0, 0], [SLICE_TO_END] * 2, [0, 1], [COLOR_STRIDE] * 2)
    color = op.Cast(subsampled, to=ir.DataType.FLOAT)  # (h, w, 3)
    features = op.Concat(_compute_texture(op, preprocessed.gray), _compute_color_ratios(op, color), axis=0)
    offsets = op.Sub(_create_matrix(op, check.references), op.MatMul(features, _create_matrix(op, check.projection)))
    distance = op.ReduceMin(op.Div(op.ReduceL2(offsets, [1], keepdims=0), _create_matrix(op, check.scales)), keepdims=0)

    is_accepted = op.And(_accepts_size(op, image, check), op.LessOrEqual(distance, check.max_distance))
    if check.color_mode == "any":
        return is_accepted
    chroma = op.Sub(op.Gather(color, [0, 2], axis=2), op.Gather(color, [1], axis=2))
    colorfulness = op.ReduceMean(op.Abs(chroma), keepdims=0)
    if check.color_mode == "gray":
        return op.And(is_accepted, op.LessOrEqual(colorfulness, MAX_GRAY_COLORFULNESS))
    return op.And(is_accepted, op.GreaterOrEqual(colorfulness, MIN_COLOR_COLORFULNESS))


def _accepts_size(op: OpBuilder, image: ir.Value, check: ProductCheck) -> ir.Value:
    height = op.Gather(op.Shape(image), 0)
    width = op.Gather(op.Shape(image), 1)
    matches = [
        op.And(
            op.And(op.GreaterOrEqual(height, size_range.min_height), op.LessOrEqual(height, size_range.max_height)),
            op.And(op.GreaterOrEqual(width, size_range.min_width), op.LessOrEqual(width, size_range.max_width)),
        )
        for size_range in check.size_ranges
    ]
    return reduce(op.Or, matches)


def _compute_texture(op: OpBuilder, gray: ir.Value) -> ir.Value:
    """`gray` is int32 (H, W, 1). Return the float32 texture part of `compute_features`."""
    cropped_shape = op.Mul(op.Div(op.Shape(gray, end=2), SIDE_DIVISOR), SIDE_DIVISOR)
    cropped = op.Cast(op.Slice(gray, [0, 0], cropped_shape), to=ir.DataType.FLOAT)
    level = op.Unsqueeze(op.Squeeze(cropped, [2]), [0, 1])  # (1, 1, H, W)
    brightness = op.Add(_compute_mean(op, level), 1.0)
    magnitudes = []
    for index in range(LEVEL_COUNT):
        if index:
            means = op.AveragePool(level, kernel_shape=[2, 2], strides=[2, 2])
            level = op.Floor(op.Add(means, 0.5))  # round half up, as OpenCV does
        for differences in _list_differences(op, level, row_stride=1 if index else FULL_SIZE_ROW_STRIDE):
            magnitudes.append(_compute_mean(op, op.Abs(differences)))
            if index:
                magnitudes.append(op.Sqrt(_compute_mean(op, op.Mul(differences, differences))))
    return op.Log(op.Add(op.Div(op.Concat(*magnitudes, axis=0), brightness), NOISE_FLOOR))


def _list_differences(op: OpBuilder, level: ir.Value, row_stride: int) -> list[ir.Value]:
    top = op.Slice(level, [0], [-2], [2], [row_stride])
    middle = op.Slice(level, [1], [-1], [2], [row_stride])
    bottom = op.Slice(level, [2], [SLICE_TO_END], [2], [row_stride])
    horizontal = compute_differences(op, middle, axis=3)
    vertical = op.Sub(middle, top)
    return [
        horizontal,
        vertical,
        compute_differences(op, vertical, axis=3),
        compute_differences(op, horizontal, axis=3),
        op.Sub(op.Sub(bottom, middle), vertical),
    ]


def _compute_mean(op: OpBuilder, level: ir.Value) -> ir.Value:
    """(1, 1, H, W) to (1,). Averaging the rows first limits the float32 rounding error."""
    return op.ReduceMean(op.ReduceMean(level, [3]), [1, 2, 3], keepdims=0)


def _compute_color_ratios(op: OpBuilder, color: ir.Value) -> ir.Value:
    means = op.Add(op.ReduceMean(color, [0, 1], keepdims=0), CHANNEL_OFFSET)
    return op.Log(op.Div(op.Gather(means, [0, 2]), op.Gather(means, [1])))


def _create_matrix(op: OpBuilder, matrix: np.ndarray) -> ir.Value:
    return op.Constant(value=ir.tensor(matrix))
