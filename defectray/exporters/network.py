"""Export a model's forward pass as the ONNX graph that is stored beside its weights."""

import logging
import math
import warnings

import torch
from onnxscript import FLOAT, ir, values

from defectray.exporters.onnx_utils import OPSET_VERSION, clear_intermediate_types, serialize_model
from defectray.imaging.preprocess import MIN_SIDE, SIDE_MULTIPLE
from defectray.models.base import DefectModel

_EXAMPLE_SHAPE = (64, 96)
_EXAMPLE_BATCH_SIZE = 5  # torch would specialize the graph to a size of 1


def export_network(model: DefectModel) -> bytes:
    """Return the serialized graph for a batch of one image, or empty bytes if the architecture has no ONNX form."""
    if model.onnx_unsupported_reason:
        return b""
    return serialize_model(trace_network(model, has_batch_axis=False))


def trace_network(model: DefectModel, has_batch_axis: bool) -> ir.Model:
    """Without `has_batch_axis`, the batch size is 1."""
    height, width = model.spec.shape or _EXAMPLE_SHAPE
    batch_size = _EXAMPLE_BATCH_SIZE if has_batch_axis else 1
    images = torch.zeros(batch_size, height, width, model.spec.channels, dtype=torch.uint8)
    brightness = torch.ones(batch_size)
    batch_axes = {0: torch.export.Dim("batch")} if has_batch_axis else {}
    warnings.filterwarnings("ignore", "# The axis name: batch")  # both inputs have that axis, as intended
    side_axes = {} if model.spec.shape else {1: _create_dynamic_side("height"), 2: _create_dynamic_side("width")}
    image_axes = batch_axes | side_axes
    dynamic_shapes = (image_axes, batch_axes or None) if image_axes else None
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns about a constant output of a branch
    program = torch.onnx.export(
        model.eval(),
        (images, brightness),
        dynamo=True,
        dynamic_shapes=dynamic_shapes,
        custom_translation_table={torch.ops.aten.gelu.default: _translate_gelu},
        opset_version=OPSET_VERSION,
        input_names=["images", "brightness"],
        output_names=["heat", "classes"],
        verbose=False,
    )
    assert program is not None
    # With these annotations, ONNX Runtime applies layout changes and fusions that make a transformer slower.
    clear_intermediate_types(program.model.graph)
    return program.model


def _create_dynamic_side(name: str) -> torch.export.Dim:
    """Return a symbolic length that is a multiple of `SIDE_MULTIPLE` and at least `MIN_SIDE`."""
    return SIDE_MULTIPLE * torch.export.Dim(f"{name}_blocks", min=MIN_SIDE // SIDE_MULTIPLE)


def _translate_gelu(x: FLOAT, approximate: str = "none") -> FLOAT:
    """Emit GELU in an operator order that ONNX Runtime fuses into one kernel; it does not fuse torch's default."""
    op = values.Opset("", OPSET_VERSION)
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715))
        gate = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(gate, 1.0)), 0.5)
