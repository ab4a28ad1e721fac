"""Write a model as one self-contained ONNX file, after a parity check against the predictor."""

import json
from dataclasses import dataclass

import numpy as np

from defectray import storage
from defectray.core.errors import InputError
from defectray.exporters.onnx_pipeline.pipeline import DECISIONS, build_pipeline_model
from defectray.exporters.onnx_utils import serialize_model
from defectray.exporters.onnx_verification import generate_check_images, read_check_images, verify_pipeline
from defectray.inference.artifact import MANIFEST_FILE, NETWORK_FILE, ModelArtifact, ModelPackage, load_package
from defectray.inference.backends.base import Backend
from defectray.inference.backends.onnx_backend import OnnxBackend
from defectray.inference.manifest import serialize_preprocessing
from defectray.models.registry import get_model_class

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportSummary:
    out: str
    model_id: str
    checked_images: int
    largest_difference: float
    allowed_difference: float


def export_onnx(
    model: storage.Location,
    out: storage.Location,
    *,
    check_on: storage.Location | None = None,
    network_only: bool = False,
) -> ExportSummary:
    """Write `model` as one ONNX file. It is checked on generated images, and on some from the directory `check_on`.

    With `network_only`, the file has a batch axis, and no preprocessing or postprocessing.
    """
    output_path = storage.resolve_output(out)
    package = load_package(model)
    artifact = package.artifact
    _check_output_path(output_path)
    _check_exportable(artifact)
    images = list(generate_check_images(artifact))
    if check_on:
        images += read_check_images(storage.resolve(check_on), artifact.preprocessing)

    backend = OnnxBackend(artifact)
    if network_only:
        from defectray.exporters.onnx_network_file import (
            build_network_model,
            verify_network,
        )  # imports torch's exporter

        network = build_network_model(artifact)
        preprocessing_record = serialize_preprocessing(artifact.preprocessing)
        network.metadata_props.update(_build_metadata(package), preprocessing=json.dumps(preprocessing_record))
        onnx_file = serialize_model(network)
        parity = verify_network(onnx_file, package, backend, images)
    else:
        stride = _measure_stride(backend, artifact.preprocessing(images[0]))
        pipeline = build_pipeline_model(artifact, package.calibration, stride)
        pipeline.metadata_props.update(_build_metadata(package), decisions=json.dumps(DECISIONS))
        onnx_file = serialize_model(pipeline)
        parity = verify_pipeline(onnx_file, package, backend, images)
    storage.write(output_path, onnx_file)
    return ExportSummary(
        out=output_path,
        model_id=artifact.id,
        checked_images=len(images),
        largest_difference=parity.max_difference,
        allowed_difference=parity.tolerance,
    )


def _check_output_path(path: str) -> None:
    if not path.lower().endswith(".onnx"):
        raise InputError(f"{path} has no known extension. Pass an --out that ends in .onnx.")
    if path.endswith(f"/{NETWORK_FILE}") and storage.is_file(storage.join(storage.get_parent(path), MANIFEST_FILE)):
        raise InputError(f"{path} belongs to a model directory. Pass another --out.")


def _check_exportable(artifact: ModelArtifact) -> None:
    if not artifact.onnx_model:
        reason = get_model_class(artifact.architecture).onnx_unsupported_reason
        raise InputError(
            f"{artifact.architecture} cannot be exported, since {reason}. Use `defectray.load`, or another --model."
        )


def _measure_stride(backend: Backend, pixels: np.ndarray) -> int:
    """Return the number of input pixels per cell of the anomaly map."""
    (output,) = backend([pixels], [1.0])
    return pixels.shape[0] // output.anomaly_map.shape[0]


def _build_metadata(package: ModelPackage) -> dict[str, str]:
    """These keys are a stored format: programs on the production line read them."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model": package.artifact.architecture,
        "model_id": package.artifact.id,
        "threshold": repr(package.calibration.threshold),
        "review_threshold": repr(package.calibration.review_threshold),
        "classes": json.dumps(package.artifact.defect_classes),
        "white_level": str(package.artifact.preprocessing.white_level),
    }
    if package.artifact.preprocessing.region_of_interest:
        metadata["region_of_interest"] = str(package.artifact.preprocessing.region_of_interest)
    return metadata
