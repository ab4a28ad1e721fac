"""`compute_statistics` and `find_range_violation` as ONNX operators."""

from typing import NamedTuple

from onnxscript import OpBuilder, ir

from defectray.exporters.onnx_pipeline.preprocessing import PreprocessedValues
from defectray.imaging.statistics import SATURATION_LEVEL
from defectray.inference.input_range import InputRange

SLICE_TO_END = 2**31 - 1


class StatisticValues(NamedTuple):
    """The fields of `ImageStatistics` that `InputRange` bounds, as float64 scalars."""

    brightness: ir.Value
    contrast: ir.Value
    sharpness: ir.Value
    clipped: ir.Value


def compute_statistics(op: OpBuilder, image: PreprocessedValues) -> StatisticValues:
    pixels = op.Cast(image.pixels, to=ir.DataType.DOUBLE)  # (H, W, C)
    brightness = op.ReduceMean(pixels, keepdims=0)
    centered = op.Sub(pixels, op.ReduceMean(pixels, [0, 1]))
    channel_deviations = op.Sqrt(op.ReduceMean(op.Mul(centered, centered), [0, 1]))
    contrast = op.ReduceMean(channel_deviations, keepdims=0)

    gray = op.Cast(image.gray, to=ir.DataType.DOUBLE)  # (H, W, 1)
    total_variation = op.Add(_sum_differences(op, gray, axis=0), _sum_differences(op, gray, axis=1))
    pixel_count = op.Cast(op.Size(gray), to=ir.DataType.DOUBLE)
    sharpness = op.Div(total_variation, op.Mul(op.Mul(pixel_count, 2), op.Max(brightness, 1)))
    is_saturated = op.Cast(op.Greater(gray, SATURATION_LEVEL), to=ir.DataType.DOUBLE)
    return StatisticValues(brightness, contrast, sharpness, clipped=op.ReduceMean(is_saturated, keepdims=0))


def is_in_range(op: OpBuilder, statistics: StatisticValues, input_range: InputRange) -> ir.Value:
    """Return a bool scalar."""
    in_range = op.And(
        op.GreaterOrEqual(statistics.brightness, input_range.min_brightness),
        op.GreaterOrEqual(statistics.contrast, input_range.min_contrast),
    )
    if input_range.min_sharpness is not None:
        in_range = op.And(in_range, op.GreaterOrEqual(statistics.sharpness, input_range.min_sharpness))
    if input_range.max_sharpness is not None:
        in_range = op.And(in_range, op.LessOrEqual(statistics.sharpness, input_range.max_sharpness))
    if input_range.max_clipped is not None:
        in_range = op.And(in_range, op.LessOrEqual(statistics.clipped, input_range.max_clipped))
    return in_range


def compute_differences(op: OpBuilder, values: ir.Value, axis: int) -> ir.Value:
    """`numpy.diff` along `axis`."""
    return op.Sub(op.Slice(values, [1], [SLICE_TO_END], [axis]), op.Slice(values, [0], [-1], [axis]))


def _sum_differences(op: OpBuilder, gray: ir.Value, axis: int) -> ir.Value:
    """Sum the absolute differences between adjacent pixels along `axis`."""
    return op.ReduceL1(compute_differences(op, gray, axis), keepdims=0)
