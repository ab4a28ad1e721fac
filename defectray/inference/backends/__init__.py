"""Backends that run a stored model: ONNX Runtime and torch."""
