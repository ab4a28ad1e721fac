"""The whole inference path as one ONNX graph, traced with onnxscript's `GraphBuilder`.

Each function adds the operators that reproduce a function of `imaging` or `inference`, bit for bit where possible.
"""
