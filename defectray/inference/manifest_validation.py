"""Validate a parsed `model.json`. Only loading a model imports this module, and with it pydantic."""

from typing import NotRequired, TypedDict

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError, with_config

from defectray.inference.manifest import (
    FIRST_FORMAT_WITH_CHECKSUM,
    ArtifactRecord,
    BaselineRecord,
    CalibrationRecord,
    FoldsRecord,
    Manifest,
    ProductCheckRecord,
    SplitRecord,
    compute_checksum,
)


class _RequiredProvenance(TypedDict, total=False):
    run: str
    cross_fitted_scores: dict[str, float]
    splits: dict[str, SplitRecord]
    folds: FoldsRecord


@with_config(ConfigDict(strict=True, allow_inf_nan=False))
class _DecisionInputs(TypedDict):
    """The entries of a `Manifest` that affect a decision. The others only inform, and vary between formats."""

    format_version: int
    id: str
    scorer: ArtifactRecord
    product_check: NotRequired[ProductCheckRecord]
    calibration: CalibrationRecord
    baselines: NotRequired[dict[str, BaselineRecord]]
    provenance: _RequiredProvenance


_DECISION_INPUTS = TypeAdapter(_DecisionInputs)
_JSON_VALUE: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)  # its recursion limit rejects deep nesting


def validate_manifest(manifest: Manifest) -> None:
    """Raise `ValueError` with the first fault."""
    try:
        _DECISION_INPUTS.validate_python(manifest)
        _JSON_VALUE.validate_python(manifest)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "recursion_loop":
            raise ValueError("it is nested too deeply") from None
        raise ValueError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    has_checksum = "checksum" in manifest or manifest["format_version"] >= FIRST_FORMAT_WITH_CHECKSUM
    if has_checksum and manifest.get("checksum") != compute_checksum(manifest):
        raise ValueError("its content does not match its checksum")
