"""Describe a model directory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from defectray import storage
from defectray.evaluation.calibration import Calibration
from defectray.evaluation.schema import EvaluationMetrics
from defectray.inference.artifact import MANIFEST_FILE, load_package
from defectray.inference.manifest import Settings


@dataclass(frozen=True)
class ModelInfo:
    location: str
    format_version: int
    model_id: str
    architecture: str
    settings: Settings
    classes: list[str]
    max_pixels: int
    channels: int
    region_of_interest: str | None  # the bounding box, as X0,Y0,X1,Y1
    has_product_check: bool
    calibration: Calibration
    test_metrics: EvaluationMetrics | None
    splits: dict[str, dict[str, int]]  # the counts of `images` and `parts`, by split name
    training_options: Mapping[str, object]
    created_at: str | None  # ISO 8601
    versions: dict[str, str]  # by library name
    kind: Literal["model"] = "model"


def read_model_info(directory: str) -> ModelInfo:
    """Load the whole model, so that one with a damaged file is reported as such."""
    package = load_package(directory)
    artifact = package.artifact
    provenance = package.provenance
    region_of_interest = artifact.preprocessing.region_of_interest
    return ModelInfo(
        location=directory,
        format_version=json.loads(storage.read(storage.join(directory, MANIFEST_FILE)))["format_version"],
        model_id=artifact.id,
        architecture=artifact.architecture,
        settings=artifact.settings,
        classes=artifact.classes,
        max_pixels=artifact.preprocessing.max_pixels,
        channels=artifact.preprocessing.channels,
        region_of_interest=None if region_of_interest is None else str(region_of_interest),
        has_product_check=artifact.product_check is not None,
        calibration=package.calibration,
        test_metrics=package.test_metrics,
        splits={
            name: {"images": len(record["sha256"]), "parts": len(record["groups"])}
            for name, record in provenance.get("splits", {}).items()
        },
        training_options=provenance.get("options", {}),
        created_at=provenance.get("created_at"),
        versions=provenance.get("versions", {}),
    )
