"""`RegionOfInterest` as ONNX operators."""

import math

import numpy as np
from onnxscript import OpBuilder, ir

from defectray.imaging.region_of_interest import RegionOfInterest


def fits_in_image(op: OpBuilder, image: ir.Value, area: RegionOfInterest) -> ir.Value:
    """Return a bool scalar."""
    spare_pixels = op.Sub(op.Shape(image, end=2), [area.y1, area.x1])
    return op.GreaterOrEqual(op.ReduceMin(spare_pixels, keepdims=0), 0)


def crop_pixels(op: OpBuilder, image: ir.Value, area: RegionOfInterest) -> ir.Value:
    """Crop a uint8 (H, W, C) `image`. One that is too small is padded, because a graph cannot raise an error."""
    padding = op.Max(op.Sub([area.y1, area.x1], op.Shape(image, end=2)), 0)
    padded = op.Pad(image, op.Concat([0, 0, 0], padding, [0], axis=0))
    cropped = op.Slice(padded, [area.y0, area.x0], [area.y1, area.x1], [0, 1])
    if area.mask is None:
        return cropped
    mask = op.Constant(value=ir.tensor(area.mask[..., None]))
    inside_values = op.Mul(op.Cast(cropped, to=ir.DataType.INT64), op.Cast(mask, to=ir.DataType.INT64))
    means = op.Div(op.ReduceSum(inside_values, [0, 1]), int(np.count_nonzero(area.mask)))
    return op.Where(mask, cropped, op.Cast(means, to=ir.DataType.UINT8))


def mask_map(op: OpBuilder, anomaly_map: ir.Value, area: RegionOfInterest, map_shape: tuple[int, ...]) -> ir.Value:
    is_inside = op.Constant(value=ir.tensor(area.get_cell_mask(map_shape)))
    min_score = op.ReduceMin(op.Where(is_inside, anomaly_map, math.inf), keepdims=0)
    return op.Where(is_inside, anomaly_map, min_score)
