"""Select the reference backend, which defines a model's scores."""

from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.backends.onnx_backend import OnnxBackend
from defectray.inference.backends.torch_backend import TorchBackend


def create_reference_backend(artifact: ModelArtifact, threads: int = 0) -> Backend:
    """Return a float32 CPU backend. With `threads=0`, the library chooses the thread count."""
    if artifact.onnx_model:
        return OnnxBackend(artifact, threads)
    return TorchBackend(artifact, half=False, device="cpu", threads=threads)
