"""The schema of `model.json`. These keys are a stored format: renaming one in `ArtifactRecord` changes model ids."""

import base64
import hashlib
import json
from typing import NotRequired, TypedDict

from defectray.evaluation.calibration import Calibration
from defectray.evaluation.drift import Baseline
from defectray.evaluation.schema import EvaluationMetrics
from defectray.imaging.preprocess import Preprocessing
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.inference.product_check import ColorMode, ProductCheck, SizeRange

FORMAT_VERSION = 4
FIRST_FORMAT_WITH_CHECKSUM = 4

type Settings = dict[str, str | int | float | bool]


class RegionOfInterestRecord(TypedDict):
    x0: int
    y0: int
    x1: int
    y1: int
    mask: NotRequired[str]  # base64 of a PNG of the whole image, white where it is inspected


class PreprocessingRecord(TypedDict):
    max_pixels: int
    channels: int
    white_level: int
    shape: NotRequired[list[int]]  # height, width
    tile: NotRequired[int]
    region_of_interest: NotRequired[RegionOfInterestRecord]  # since format 4


class FileDigests(TypedDict):
    weights: str
    graph: NotRequired[str]  # absent if the architecture has no ONNX form


class ArtifactRecord(TypedDict):
    """A `ModelArtifact`. A missing value is omitted, never null, so that a new key leaves older ids unchanged."""

    model: str
    settings: Settings
    classes: list[str]
    preprocessing: PreprocessingRecord
    least_brightness: float
    least_contrast: float
    least_sharpness: NotRequired[float]  # since format 2
    most_sharpness: NotRequired[float]  # since format 2
    most_clipped: NotRequired[float]  # since format 2
    half_precision: NotRequired[bool]
    reduced_decoding: NotRequired[bool]
    score_deviation: NotRequired[float]
    sha256: FileDigests


class SizeRangeRecord(TypedDict):
    min_height: int
    max_height: int
    min_width: int
    max_width: int


class ProductCheckRecord(TypedDict):
    sizes: list[SizeRangeRecord]
    color_mode: ColorMode
    max_distance: float
    projection: str  # base64 of a row-major, little-endian float32 matrix
    references: str  # likewise
    scales: NotRequired[str]  # likewise; absent if all are 1


class CalibrationRecord(TypedDict):
    threshold: float
    false_reject_rate: float
    supported_rate: float
    good_images: int
    good_parts: int
    review_threshold: NotRequired[float]  # since format 4
    review_rate: NotRequired[float | None]  # since format 4


class BaselineRecord(TypedDict):
    median: float
    spread: float
    margin: float
    images: int


class TrainingOptionsRecord(TypedDict):
    model: str
    recipe: str
    settings: Settings
    balance: str
    steps: int
    batch: int
    image_size: int | None
    seed: int
    region_of_interest: NotRequired[RegionOfInterestRecord]  # since format 4
    init: NotRequired[str]  # the initial model's id; since format 4


class WorkersRecord(TypedDict):
    count: int
    cpus: int  # per worker
    use_gpu: bool


class SplitRecord(TypedDict):
    groups: list[str]
    sha256: list[str]  # image digests


class FoldsRecord(TypedDict):
    weights: str  # the digest of the fold networks' file
    held_out: list[SplitRecord]  # for each fold network, the training images that it has not trained on


class Provenance(TypedDict, total=False):
    """How the model was trained. Older formats lack some keys."""

    run: str  # fingerprint of the data and the options
    options: TrainingOptionsRecord
    workers: WorkersRecord
    losses: list[tuple[int, float]]  # last step and mean loss of each interval
    cross_fitted_scores: dict[str, float]  # out-of-fold scores by image digest
    created_at: str  # ISO 8601
    versions: dict[str, str]  # by library name
    splits: dict[str, SplitRecord]  # by split name
    folds: FoldsRecord  # if the model has a verifier


class Manifest(TypedDict):
    format_version: int
    id: str
    checksum: NotRequired[str]  # of all other entries; since format 4
    scorer: ArtifactRecord
    product_check: NotRequired[ProductCheckRecord]  # since format 4; not part of the id
    calibration: CalibrationRecord
    baselines: NotRequired[dict[str, BaselineRecord]]  # since format 2
    test_metrics: EvaluationMetrics | None
    provenance: Provenance


def compute_checksum(manifest: Manifest) -> str:
    """Hash the parsed values, so that line endings, indentation and key order have no effect."""
    entries = {key: value for key, value in manifest.items() if key != "checksum"}
    normalized = json.loads(json.dumps(entries))  # every key becomes a string before it is sorted
    return hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).hexdigest()


def serialize_product_check(check: ProductCheck) -> ProductCheckRecord:
    record: ProductCheckRecord = {
        "sizes": [
            {"min_height": min_height, "max_height": max_height, "min_width": min_width, "max_width": max_width}
            for min_height, max_height, min_width, max_width in check.size_ranges
        ],
        "color_mode": check.color_mode,
        "max_distance": check.max_distance,
        "projection": base64.b64encode(check.projection_data).decode(),
        "references": base64.b64encode(check.reference_data).decode(),
    }
    if check.scale_data:
        record["scales"] = base64.b64encode(check.scale_data).decode()
    return record


def parse_product_check(record: ProductCheckRecord) -> ProductCheck:
    return ProductCheck(
        size_ranges=tuple(
            SizeRange(size["min_height"], size["max_height"], size["min_width"], size["max_width"])
            for size in record["sizes"]
        ),
        color_mode=record["color_mode"],
        max_distance=record["max_distance"],
        projection_data=base64.b64decode(record["projection"]),
        reference_data=base64.b64decode(record["references"]),
        scale_data=base64.b64decode(record.get("scales", "")),
    )


def serialize_region_of_interest(region: RegionOfInterest) -> RegionOfInterestRecord:
    record: RegionOfInterestRecord = {"x0": region.x0, "y0": region.y0, "x1": region.x1, "y1": region.y1}
    if region.mask_png:
        record["mask"] = base64.b64encode(region.mask_png).decode()
    return record


def _parse_region_record(record: RegionOfInterestRecord) -> RegionOfInterest:
    mask_png = base64.b64decode(record.get("mask", ""))
    return RegionOfInterest(record["x0"], record["y0"], record["x1"], record["y1"], mask_png)


def serialize_preprocessing(preprocessing: Preprocessing) -> PreprocessingRecord:
    record: PreprocessingRecord = {
        "max_pixels": preprocessing.max_pixels,
        "channels": preprocessing.channels,
        "white_level": preprocessing.white_level,
    }
    if preprocessing.shape is not None:
        record["shape"] = list(preprocessing.shape)
    if preprocessing.tile_size is not None:
        record["tile"] = preprocessing.tile_size
    if preprocessing.region_of_interest is not None:
        record["region_of_interest"] = serialize_region_of_interest(preprocessing.region_of_interest)
    return record


def parse_preprocessing(record: PreprocessingRecord) -> Preprocessing:
    shape = record.get("shape")
    region_record = record.get("region_of_interest")
    return Preprocessing(
        max_pixels=record["max_pixels"],
        channels=record["channels"],
        white_level=record["white_level"],
        shape=(shape[0], shape[1]) if shape else None,
        tile_size=record.get("tile"),
        region_of_interest=_parse_region_record(region_record) if region_record else None,
    )


def serialize_calibration(calibration: Calibration) -> CalibrationRecord:
    return {
        "threshold": calibration.threshold,
        "false_reject_rate": calibration.false_reject_rate,
        "supported_rate": calibration.supported_rate,
        "good_images": calibration.good_images,
        "good_parts": calibration.good_parts,
        "review_threshold": calibration.review_threshold,
        "review_rate": calibration.review_rate,
    }


def parse_calibration(record: CalibrationRecord) -> Calibration:
    return Calibration(
        threshold=record["threshold"],
        false_reject_rate=record["false_reject_rate"],
        supported_rate=record["supported_rate"],
        good_images=record["good_images"],
        good_parts=record["good_parts"],
        review_threshold=record.get("review_threshold", record["threshold"]),
        review_rate=record.get("review_rate"),
    )


def serialize_baseline(baseline: Baseline) -> BaselineRecord:
    return {"median": baseline.median, "spread": baseline.spread, "margin": baseline.margin, "images": baseline.images}


def parse_baseline(record: BaselineRecord) -> Baseline:
    return Baseline(median=record["median"], spread=record["spread"], margin=record["margin"], images=record["images"])
