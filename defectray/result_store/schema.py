"""The stored formats of a results directory: run records and the Parquet columns of data files.

Every stored name is a literal here. Changing one breaks existing results.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NotRequired, Self, TypedDict

import pyarrow as pa

from defectray.core.decisions import Decision
from defectray.core.regions import Region
from defectray.inference.score_map import ScoreMap

FORMAT_VERSION = 3
RUN_ID_TIME_FORMAT = "%Y%m%dT%H%M%S%f"

_TIMESTAMP_TYPE = pa.timestamp("us", tz="UTC")
REGION_TYPE = pa.struct(
    [
        ("x0", pa.int32()),
        ("y0", pa.int32()),
        ("x1", pa.int32()),
        ("y1", pa.int32()),
        ("label", pa.string()),
        ("score", pa.float64()),
        # Since format version 3.
        ("area", pa.int64()),
        ("page", pa.int32()),
    ]
)
SCHEMA = pa.schema(
    [
        ("path", pa.string()),
        ("version", pa.string()),
        ("status", pa.string()),
        ("detail", pa.string()),
        ("retry", pa.bool_()),
        ("score", pa.float64()),
        ("likeliest_defect", pa.string()),
        ("candidates", pa.list_(REGION_TYPE)),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("model_id", pa.string()),
        ("runtime", pa.string()),
        ("run_id", pa.string()),
        ("captured_at", _TIMESTAMP_TYPE),
        ("scored_at", _TIMESTAMP_TYPE),
        # Image statistics. Files of format version 1 lack these columns, which then read as null.
        ("brightness", pa.float32()),
        ("contrast", pa.float32()),
        ("sharpness", pa.float32()),
        ("clipped", pa.float32()),
        ("centre_x", pa.float32()),
        ("centre_y", pa.float32()),
        # Since format version 3.
        ("decoder_version", pa.int32()),
        ("input_check_id", pa.string()),
        ("omitted_score", pa.float64()),
        ("score_map", pa.struct([("level", pa.float64()), ("png", pa.binary())])),
        ("embedding", pa.binary()),
    ],
    metadata={"defectray_format_version": str(FORMAT_VERSION)},
)


class ResultRow(TypedDict, total=False):
    """One row of `SCHEMA`. Missing keys are stored as null."""

    path: str
    version: str  # `FileEntry.version` at the time of scoring
    status: str
    detail: str | None  # the error message, if the image has no score
    retry: bool  # whether the next run fetches the file again
    score: float | None
    likeliest_defect: str | None
    candidates: list[Region] | None  # regions before thresholding
    width: int | None
    height: int | None
    model_id: str
    runtime: str | None
    run_id: str
    captured_at: datetime | None
    scored_at: datetime
    brightness: float | None
    contrast: float | None
    sharpness: float | None
    clipped: float | None
    centre_x: float | None
    centre_y: float | None
    decoder_version: int | None
    input_check_id: str | None
    omitted_score: float | None  # an upper bound on the peaks that are not in `candidates`
    score_map: ScoreMap | None  # only if the score was above the review threshold
    embedding: bytes | None  # see `inference/embedding.py`


class StoredPathPattern(TypedDict):
    expression: str
    time_format: str | None
    time_zone: str


class StoredSelection(TypedDict):
    """A run's filters, and the RE2 expressions that they compile to. All are relative to the archive."""

    prefixes: list[str]
    globs: list[str]
    excludes: list[str]
    include_regex: str
    exclude_regex: str | None


class StoredClassRule(TypedDict):
    min_area: int | None
    threshold: float | None
    review_threshold: float | None
    decision: Decision | None


class StoredRules(TypedDict):
    ignore_mask: str | None  # the SHA-256 digest of the file in `_masks/`
    min_area: int | None
    classes: dict[str, StoredClassRule]


class StoredRun(TypedDict):
    """The content of `_runs/<run id>.json`, except for its `checksum`."""

    id: str
    model_id: str
    model: str
    threshold: float
    archive: str
    path_pattern: NotRequired[StoredPathPattern | None]  # missing in format version 1
    format_version: int
    # Since format version 3.
    review_threshold: NotRequired[float | None]
    input_check_id: NotRequired[str]
    selection: NotRequired[StoredSelection | None]
    station: NotRequired[str | None]
    inspection_id: NotRequired[str | None]
    rules: NotRequired[StoredRules | None]
    required_stations: NotRequired[list[str]]
    other_stations_regex: NotRequired[str | None]


@dataclass(frozen=True)
class RunRecord:
    """The parameters of one `score` run, or of one station in a `run`."""

    id: str  # sorts by start time
    model_id: str
    model: str  # the model directory
    threshold: float
    archive: str
    path_pattern: StoredPathPattern | None = None
    format_version: int = FORMAT_VERSION
    review_threshold: float | None = None  # None sends no image to review
    input_check_id: str = ""
    selection: StoredSelection | None = None  # None covers the whole archive
    station: str | None = None
    inspection_id: str | None = None  # common to the stations of one `run`
    rules: StoredRules | None = None
    required_stations: tuple[str, ...] = ()  # a part seen here passes only with an image from each
    other_stations_regex: str | None = None  # relative to the archive; a path that matches it is ambiguous

    @property
    def started_at(self) -> datetime:
        timestamp = self.id.partition("-")[0]
        return datetime.strptime(timestamp, RUN_ID_TIME_FORMAT).replace(tzinfo=UTC)

    def to_record(self) -> StoredRun:
        return {
            "id": self.id,
            "model_id": self.model_id,
            "model": self.model,
            "threshold": self.threshold,
            "archive": self.archive,
            "path_pattern": self.path_pattern,
            "format_version": self.format_version,
            "review_threshold": self.review_threshold,
            "input_check_id": self.input_check_id,
            "selection": self.selection,
            "station": self.station,
            "inspection_id": self.inspection_id,
            "rules": self.rules,
            "required_stations": list(self.required_stations),
            "other_stations_regex": self.other_stations_regex,
        }

    @classmethod
    def from_record(cls, record: StoredRun) -> Self:
        return cls(
            id=record["id"],
            model_id=record["model_id"],
            model=record["model"],
            threshold=record["threshold"],
            archive=record["archive"],
            path_pattern=record.get("path_pattern"),
            format_version=record["format_version"],
            review_threshold=record.get("review_threshold"),
            input_check_id=record.get("input_check_id", ""),
            selection=record.get("selection"),
            station=record.get("station"),
            inspection_id=record.get("inspection_id"),
            rules=record.get("rules"),
            required_stations=tuple(record.get("required_stations", ())),
            other_stations_regex=record.get("other_stations_regex"),
        )
