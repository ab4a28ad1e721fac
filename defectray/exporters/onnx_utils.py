"""The operator set and the serialization that all exported ONNX graphs share."""

from onnxscript import ir

OPSET_VERSION = 18  # the lowest that torch's exporter implements
IR_VERSION = 8  # the lowest that supports OPSET_VERSION, so that older runtimes can load the graphs


def clear_intermediate_types(graph: ir.Graph) -> None:
    """Remove the type and shape annotations of all node outputs but the graph's outputs."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = None
                value.shape = None


def serialize_model(model: ir.Model) -> bytes:
    """Serialize `model` after clearing its graph metadata in place: that holds stack traces with local paths."""
    model.ir_version = IR_VERSION
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values()):
            value.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
            node.doc_string = None
            for value in node.outputs:
                value.metadata_props.clear()
    return ir.to_proto(model).SerializeToString()
