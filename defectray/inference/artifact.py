"""A model directory: safetensors weights, the same network as an ONNX graph, and the manifest `model.json`."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.hashing import compute_fingerprint
from defectray.core.labels import GOOD
from defectray.evaluation.calibration import DEFAULT_REVIEW_RATE, Calibration
from defectray.evaluation.drift import Baseline
from defectray.evaluation.schema import EvaluationMetrics
from defectray.imaging.preprocess import Preprocessing
from defectray.inference.input_range import InputRange
from defectray.inference.manifest import (
    FORMAT_VERSION,
    ArtifactRecord,
    FileDigests,
    Manifest,
    Provenance,
    Settings,
    compute_checksum,
    parse_baseline,
    parse_calibration,
    parse_preprocessing,
    parse_product_check,
    serialize_baseline,
    serialize_calibration,
    serialize_preprocessing,
    serialize_product_check,
)
from defectray.inference.product_check import ProductCheck

MANIFEST_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
NETWORK_FILE = "network.onnx"
FOLD_WEIGHTS_FILE = "folds.safetensors"


@dataclass(frozen=True)
class ModelArtifact:
    """Everything that affects a score."""

    architecture: str  # name in the model registry
    settings: Settings
    classes: list[str]  # `good` first, if present
    preprocessing: Preprocessing
    weights: bytes = field(repr=False)
    onnx_model: bytes = field(repr=False)  # empty if the architecture has no ONNX form
    input_range: InputRange
    half_precision: bool = False  # a GPU may use float16, after a parity check of its own
    reduced_decoding: bool = False  # JPEGs are decoded at reduced size; from format 4, in training too
    score_deviation: float | None = None  # standard deviation of the validation scores, for parity checks
    product_check: ProductCheck | None = field(default=None, repr=False)  # None before format 4; not part of `id`

    @cached_property
    def id(self) -> str:
        record = _serialize_artifact(self)
        # These entries are derived from the others, and vary with the machine that computed them.
        record.pop("half_precision", None)
        record.pop("reduced_decoding", None)
        record.pop("score_deviation", None)
        record["sha256"].pop("graph", None)
        return compute_fingerprint(record)

    @cached_property
    def input_check_id(self) -> str:
        """Identifies the product check, which is not part of `id`. Empty if the model has none."""
        return compute_fingerprint(serialize_product_check(self.product_check)) if self.product_check else ""

    @property
    def needs_color(self) -> bool:
        """Whether a decoder must keep the color of a file. The product check reads it for a gray model too."""
        return self.preprocessing.channels == 3 or self.product_check is not None

    @property
    def defect_classes(self) -> list[str]:
        return [name for name in self.classes if name != GOOD]


@dataclass(frozen=True)
class ModelPackage:
    """The contents of a model directory. Only `artifact` determines the model id."""

    artifact: ModelArtifact
    calibration: Calibration
    provenance: Provenance
    test_metrics: EvaluationMetrics | None = None
    baselines: dict[str, Baseline] = field(default_factory=dict)  # empty in format 1
    fold_weights: bytes = field(default=b"", repr=False)  # only `train --init` needs them, so the file is optional


def save_package(package: ModelPackage, directory: str) -> None:
    """Write the manifest last, so that an interrupted save leaves no loadable model."""
    artifact = package.artifact
    storage.write(storage.join(directory, WEIGHTS_FILE), artifact.weights)
    if artifact.onnx_model:
        storage.write(storage.join(directory, NETWORK_FILE), artifact.onnx_model)
    if package.fold_weights:
        storage.write(storage.join(directory, FOLD_WEIGHTS_FILE), package.fold_weights)
    manifest: Manifest = {
        "format_version": FORMAT_VERSION,
        "id": artifact.id,
        "scorer": _serialize_artifact(artifact),
        "calibration": serialize_calibration(package.calibration),
        "baselines": {name: serialize_baseline(baseline) for name, baseline in package.baselines.items()},
        "test_metrics": package.test_metrics,
        "provenance": package.provenance,
    }
    if artifact.product_check:
        manifest["product_check"] = serialize_product_check(artifact.product_check)
    manifest["checksum"] = compute_checksum(manifest)
    storage.write(storage.join(directory, MANIFEST_FILE), json.dumps(manifest, indent=1).encode())


def load_package(model: storage.Location) -> ModelPackage:
    """Read a model directory of any released format, and verify its manifest and the digests of its files."""
    from defectray.inference.manifest_validation import validate_manifest

    directory = storage.resolve(model)
    manifest_path = storage.join(directory, MANIFEST_FILE)
    if not storage.is_file(manifest_path):
        raise InputError(
            f"{directory} is not a model: {manifest_path} does not exist. Pass the output directory of `train`."
        )
    data = storage.read(manifest_path)
    try:
        manifest: Manifest = json.loads(data)
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has model format {manifest['format_version']}, but this version supports formats up to "
                f"{FORMAT_VERSION}. Upgrade defectray to open it."
            )
        validate_manifest(manifest)
        return _parse_package(manifest, directory)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{manifest_path} is damaged or was edited ({type(error).__name__}: {error}). Copy the model again. "
            "To change a threshold, use `calibrate --threshold`."
        ) from None


def _parse_package(manifest: Manifest, directory: str) -> ModelPackage:
    artifact = _load_artifact(manifest["scorer"], directory)
    if "product_check" in manifest:
        artifact = replace(artifact, product_check=parse_product_check(manifest["product_check"]))
    if artifact.id != manifest["id"]:
        raise ValueError(f"its content has the id {artifact.id}, not {manifest['id']}")
    package = ModelPackage(
        artifact=artifact,
        calibration=parse_calibration(manifest["calibration"]),
        provenance=manifest["provenance"],
        test_metrics=manifest["test_metrics"],
        baselines={name: parse_baseline(record) for name, record in manifest.get("baselines", {}).items()},
        fold_weights=_read_fold_weights(manifest["provenance"], directory),
    )
    if "review_threshold" in manifest["calibration"]:
        return package
    return replace(package, calibration=_estimate_review_threshold(package))


def _estimate_review_threshold(package: ModelPackage) -> Calibration:
    """Complete a calibration from before format 4, using what the model stored about the scores of good images."""
    if GOOD not in package.artifact.classes:
        return package.calibration
    if scores := package.provenance.get("cross_fitted_scores"):
        review_threshold = float(np.quantile(list(scores.values()), 1 - DEFAULT_REVIEW_RATE, method="weibull"))
    elif baseline := package.baselines.get("score"):
        review_threshold = baseline.median + baseline.spread * NormalDist().inv_cdf(1 - DEFAULT_REVIEW_RATE)
    else:
        return package.calibration
    return replace(package.calibration, review_threshold=review_threshold, review_rate=DEFAULT_REVIEW_RATE)


def _serialize_artifact(artifact: ModelArtifact) -> ArtifactRecord:
    digests: FileDigests = {"weights": hashlib.sha256(artifact.weights).hexdigest()}
    if artifact.onnx_model:
        digests["graph"] = hashlib.sha256(artifact.onnx_model).hexdigest()
    input_range = artifact.input_range
    record: ArtifactRecord = {
        "model": artifact.architecture,
        "settings": artifact.settings,
        "classes": artifact.classes,
        "preprocessing": serialize_preprocessing(artifact.preprocessing),
        "least_brightness": input_range.min_brightness,
        "least_contrast": input_range.min_contrast,
        "half_precision": artifact.half_precision,
        "reduced_decoding": artifact.reduced_decoding,
        "sha256": digests,
    }
    if input_range.min_sharpness is not None:
        record["least_sharpness"] = input_range.min_sharpness
    if input_range.max_sharpness is not None:
        record["most_sharpness"] = input_range.max_sharpness
    if input_range.max_clipped is not None:
        record["most_clipped"] = input_range.max_clipped
    if artifact.score_deviation is not None:
        record["score_deviation"] = artifact.score_deviation
    return record


def _load_artifact(record: ArtifactRecord, directory: str) -> ModelArtifact:
    digests = record["sha256"]
    weights = _read_verified_file(storage.join(directory, WEIGHTS_FILE), digests["weights"])
    onnx_model = b""
    if "graph" in digests:
        onnx_model = _read_verified_file(storage.join(directory, NETWORK_FILE), digests["graph"])
    return ModelArtifact(
        architecture=record["model"],
        settings=record["settings"],
        classes=record["classes"],
        preprocessing=parse_preprocessing(record["preprocessing"]),
        weights=weights,
        onnx_model=onnx_model,
        input_range=InputRange(
            min_brightness=record["least_brightness"],
            min_contrast=record["least_contrast"],
            min_sharpness=record.get("least_sharpness"),
            max_sharpness=record.get("most_sharpness"),
            max_clipped=record.get("most_clipped"),
        ),
        half_precision=record.get("half_precision", False),
        reduced_decoding=record.get("reduced_decoding", False),
        score_deviation=record.get("score_deviation"),
    )


def _read_fold_weights(provenance: Provenance, directory: str) -> bytes:
    path = storage.join(directory, FOLD_WEIGHTS_FILE)
    if "folds" not in provenance or not storage.is_file(path):
        return b""
    return _read_verified_file(path, provenance["folds"]["weights"])


def _read_verified_file(path: str, expected_digest: str) -> bytes:
    data = storage.read(path)
    if hashlib.sha256(data).hexdigest() != expected_digest:
        raise InputError(
            f"{path} is damaged or belongs to another model: its SHA-256 digest does not match {MANIFEST_FILE}. "
            "Copy the model again."
        )
    return data
