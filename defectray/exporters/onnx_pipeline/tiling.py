"""`Tiling` as ONNX operators. Positions and lengths are int64 (2,) vectors: height, then width."""

from collections.abc import Callable

from onnxscript import OpBuilder, ir

from defectray.exporters.onnx_pipeline.loops import run_loop
from defectray.imaging.preprocess import SIDE_MULTIPLE
from defectray.imaging.tiling import compute_margin


def run_tiled(
    op: OpBuilder,
    pixels: ir.Value,
    run_network: Callable[[OpBuilder, ir.Value], ir.Value],
    tile_size: int,
    stride: int,
    map_count: int,
) -> ir.Value:
    """Apply `run_network` to each tile of `pixels`, and merge the maps into (map_count, H / stride, W / stride)."""
    margin = compute_margin(tile_size)
    shape = op.Shape(pixels, end=2)
    grid_shape = _count_tiles(op, shape, tile_size, margin)
    column_count = op.Gather(grid_shape, [1])

    def get_boundary(op: OpBuilder, grid_position: ir.Value) -> ir.Value:
        block_counts = op.Div(shape, SIDE_MULTIPLE)
        return op.Mul(op.Div(op.Mul(block_counts, grid_position), grid_shape), SIDE_MULTIPLE)

    def add_tile(op: OpBuilder, tile_index: ir.Value, merged_maps: ir.Value) -> tuple[ir.Value, ir.Value]:
        grid_position = op.Concat(op.Div(tile_index, column_count), op.Mod(tile_index, column_count), axis=0)
        core_start = get_boundary(op, grid_position)  # the core is the tile without its margins
        core_stop = get_boundary(op, op.Add(grid_position, 1))
        tile_start = op.Max(op.Sub(core_start, margin), 0)
        tile_maps = run_network(op, op.Slice(pixels, tile_start, op.Add(core_stop, margin), [0, 1]))

        crop_start = op.Div(op.Sub(core_start, tile_start), stride)
        crop_stop = op.Div(op.Sub(core_stop, tile_start), stride)
        core_maps = op.Slice(tile_maps, crop_start, crop_stop, [1, 2])
        padding_before = op.Div(core_start, stride)
        padding_after = op.Div(op.Sub(shape, core_stop), stride)
        padded_maps = op.Pad(core_maps, op.Concat([0], padding_before, [0], padding_after, axis=0))
        return op.Identity(True), op.Add(merged_maps, padded_maps)

    zeros = op.ConstantOfShape(op.Concat([map_count], op.Div(shape, stride), axis=0))
    tile_count = op.ReduceProd(grid_shape, keepdims=0)
    (maps,) = run_loop(op, "tiling", add_tile, [zeros], state_ranks=[3], max_iterations=tile_count)
    return maps


def _count_tiles(op: OpBuilder, shape: ir.Value, tile_size: int, margin: int) -> ir.Value:
    """Return the number of tiles along each axis. An image within the area of one tile is not split."""
    is_split = op.And(op.Greater(op.ReduceProd(shape), tile_size**2), op.Greater(shape, tile_size))
    core_size = tile_size - 2 * margin
    return op.Where(is_split, op.Div(op.Add(shape, core_size - 1), core_size), 1)
