"""Operations on (rows, columns) maps. Masks are float32, because ONNX pools no booleans."""

from onnxscript import OpBuilder, ir

from defectray.exporters.onnx_pipeline.loops import run_loop


def convert_to_mask(op: OpBuilder, condition: ir.Value) -> ir.Value:
    return op.Cast(condition, to=ir.DataType.FLOAT)


def has_any_cell(op: OpBuilder, mask: ir.Value) -> ir.Value:
    return op.Greater(op.ReduceMax(mask, keepdims=0), 0.0)


def dilate_map(op: OpBuilder, values: ir.Value) -> ir.Value:
    """Return the maximum of each 3x3 neighborhood."""
    pooled = op.MaxPool(op.Unsqueeze(values, [0, 1]), kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    return op.Squeeze(pooled, [0, 1])


def mark_first_maximum(op: OpBuilder, values: ir.Value) -> ir.Value:
    """Return a mask of the one cell that `numpy.argmax` selects."""
    index = op.ArgMax(op.Reshape(values, [-1]), keepdims=0)
    return convert_to_mask(op, op.Reshape(op.Equal(op.Range(0, op.Size(values), 1), index), op.Shape(values)))


def flood_fill(op: OpBuilder, name: str, seed: ir.Value, foreground: ir.Value) -> ir.Value:
    """ONNX has no connected-components operator, so dilate `seed` within `foreground` until convergence."""

    def dilate_mask(op: OpBuilder, _index: ir.Value, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        dilated = op.Mul(dilate_map(op, mask), foreground)
        return has_any_cell(op, op.Sub(dilated, mask)), dilated

    (mask,) = run_loop(op, name, dilate_mask, [seed], state_ranks=[2])
    return mask
