"""`Preprocessing` as ONNX operators. The resize plan is computed in the graph, since the input size is dynamic."""

from typing import NamedTuple

from onnxscript import OpBuilder, ir

from defectray.exporters.onnx_pipeline.loops import run_loop
from defectray.exporters.onnx_pipeline.region_of_interest import crop_pixels
from defectray.imaging.preprocess import MIN_SIDE, SIDE_MULTIPLE, Preprocessing

# OpenCV's fixed-point constants.
_GRAY_WEIGHTS = [9798, 19235, 3735]  # red, green, blue
_GRAY_SCALE = 1 << 15
_INTERPOLATION_SCALE = 1 << 11


class PreprocessedValues(NamedTuple):
    pixels: ir.Value  # uint8 (H, W, C)
    gray: ir.Value  # int32 (H, W, 1)
    color: ir.Value  # int32 (H, W, 3)


class _Taps(NamedTuple):
    """For each output position along one axis: the two source indices and their fixed-point weights."""

    low_index: ir.Value
    high_index: ir.Value
    low_weight: ir.Value
    high_weight: ir.Value


def preprocess_image(op: OpBuilder, image: ir.Value, preprocessing: Preprocessing) -> PreprocessedValues:
    """`Preprocessing.__call__`, for a uint8 `image` of shape (height, width, 1 or 3)."""
    if preprocessing.region_of_interest:
        image = crop_pixels(op, image, preprocessing.region_of_interest)
    image = op.Expand(image, [1, 1, 3])
    output_shape = _compute_output_shape(op, image, preprocessing)
    halved = _halve_repeatedly(op, image, output_shape, independent_axes=preprocessing.shape is not None)
    color = _resize_bilinear(op, halved, output_shape)
    gray = _convert_to_gray(op, color)
    pixels = op.Cast(gray if preprocessing.channels == 1 else color, to=ir.DataType.UINT8)
    return PreprocessedValues(pixels, gray, color)


def _compute_output_shape(op: OpBuilder, image: ir.Value, preprocessing: Preprocessing) -> ir.Value:
    """`Preprocessing.get_output_shape`, as int64 (2,)."""
    if preprocessing.shape:
        return op.Constant(value_ints=list(preprocessing.shape))
    sides = op.Cast(op.Shape(image, end=2), to=ir.DataType.DOUBLE)
    scale = op.Min(op.Sqrt(op.Div(preprocessing.max_pixels, op.ReduceProd(sides))), 1.0)
    block_counts = op.Round(op.Div(op.Mul(sides, scale), SIDE_MULTIPLE))
    return op.Max(op.Mul(op.Cast(block_counts, to=ir.DataType.INT64), SIDE_MULTIPLE), MIN_SIDE)


def _halve_repeatedly(op: OpBuilder, image: ir.Value, output_shape: ir.Value, independent_axes: bool) -> ir.Value:
    """Apply `Preprocessing.get_halving_factors`. Return float32 (H, W, 3) with integer values."""

    def halve_once(op: OpBuilder, _index: ir.Value, pixels: ir.Value) -> tuple[ir.Value, ir.Value]:
        shape = op.Shape(pixels, end=2)
        can_halve = op.Cast(op.GreaterOrEqual(shape, op.Mul(output_shape, 2)), to=ir.DataType.INT64)  # (2,)
        can_halve_both = op.ReduceMin(can_halve)
        is_halved = can_halve if independent_axes else op.Mul(can_halve, can_halve_both)
        factors = op.Add(is_halved, 1)

        padding = op.Mod(shape, factors)
        padded = op.Pad(pixels, op.Concat([0, 0, 0], padding, [0], axis=0), mode="edge")
        halved_shape = op.Concat(op.Div(op.Add(shape, padding), factors), [3], axis=0)
        means = op.Resize(padded, None, None, halved_shape, mode="linear")

        # OpenCV rounds a mean of four pixels half up, and a mean of two pixels half to even.
        rounding_bias = op.Mul(op.Cast(can_halve_both, to=ir.DataType.FLOAT), 0.1)
        should_continue = op.Cast(op.ReduceMax(is_halved, keepdims=0), to=ir.DataType.BOOL)
        return should_continue, op.Round(op.Add(means, rounding_bias))

    (halved,) = run_loop(op, "halving", halve_once, [op.Cast(image, to=ir.DataType.FLOAT)], state_ranks=[3])
    return halved


def _resize_bilinear(op: OpBuilder, pixels: ir.Value, output_shape: ir.Value) -> ir.Value:
    """`cv2.INTER_LINEAR` in OpenCV's fixed-point arithmetic. Return int32 (H, W, 3).

    ONNX's `Resize` differs from it by one gray level in about an eighth of the pixels.
    """
    row_taps = _compute_taps(op, pixels, output_shape, axis=0)
    column_taps = _compute_taps(op, pixels, output_shape, axis=1)
    pixels = op.Cast(pixels, to=ir.DataType.INT32)

    left = op.Mul(op.Gather(pixels, column_taps.low_index, axis=1), column_taps.low_weight)
    right = op.Mul(op.Gather(pixels, column_taps.high_index, axis=1), column_taps.high_weight)
    horizontal = op.Div(op.Add(left, right), 1 << 4)

    # The two weights add 22 fractional bits, which OpenCV removes in shifts of 4, 16 and 2.
    top = op.Div(op.Mul(op.Gather(horizontal, row_taps.low_index, axis=0), row_taps.low_weight), 1 << 16)
    bottom = op.Div(op.Mul(op.Gather(horizontal, row_taps.high_index, axis=0), row_taps.high_weight), 1 << 16)
    return op.Div(op.Add(op.Add(top, bottom), 2), 1 << 2)


def _compute_taps(op: OpBuilder, pixels: ir.Value, output_shape: ir.Value, axis: int) -> _Taps:
    input_length = op.Gather(op.Shape(pixels), axis)
    output_length = op.Gather(output_shape, axis)
    scale = op.Div(op.Cast(output_length, to=ir.DataType.DOUBLE), op.Cast(input_length, to=ir.DataType.DOUBLE))
    output_centers = op.Add(op.Cast(op.Range(0, output_length, 1), to=ir.DataType.DOUBLE), 0.5)
    positions = op.Cast(op.Sub(op.Mul(output_centers, op.Reciprocal(scale)), 0.5), to=ir.DataType.FLOAT)

    floors = op.Floor(positions)
    low_index = op.Cast(floors, to=ir.DataType.INT64)
    high_weight = op.Round(op.Mul(op.Sub(positions, floors), _INTERPOLATION_SCALE))
    broadcast_shape = [-1, 1, 1] if axis == 0 else [-1, 1]
    high_weight = op.Cast(op.Reshape(high_weight, broadcast_shape), to=ir.DataType.INT32)
    return _Taps(
        low_index=op.Max(low_index, 0),
        high_index=op.Min(op.Add(low_index, 1), op.Sub(input_length, 1)),
        low_weight=op.Sub(_INTERPOLATION_SCALE, high_weight),
        high_weight=high_weight,
    )


def _convert_to_gray(op: OpBuilder, color: ir.Value) -> ir.Value:
    """`cv2.COLOR_RGB2GRAY`: int32 (H, W, 3) to (H, W, 1)."""
    weighted_sum = op.ReduceSum(op.Mul(color, _GRAY_WEIGHTS), [-1])
    return op.Div(op.Add(weighted_sum, _GRAY_SCALE // 2), _GRAY_SCALE)
