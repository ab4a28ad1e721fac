"""The last stage of `score`: write scoring results as rows of the result store."""

import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

from defectray.core.errors import StorageError
from defectray.distributed.scoring.file_processing import ScoringResult
from defectray.distributed.scoring.pending import BatchMetadata
from defectray.distributed.session import require_shared_location
from defectray.inference.score_map import encode_score_map
from defectray.result_store import layout
from defectray.storage.entry import escape_path

_FLUSH_INTERVAL_SECONDS = 20  # bounds the work that a crash can lose
_MAX_TIMESTAMP_SECONDS = 2**63 // 10**9  # the years 1677 to 2262, which pandas can represent


def write_results(
    results_directory: str, runs: Sequence[layout.RunRecord], results: Iterable[ScoringResult], metadata: BatchMetadata
) -> tuple[int, BatchMetadata]:
    """Write one row per result, and return the row count with the batch's `metadata`."""
    run = runs[metadata.run_index]
    require_shared_location(layout.get_run_location(results_directory, run))
    review_threshold = run.threshold if run.review_threshold is None else run.review_threshold
    rows = []
    row_count = 0
    flush_deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS
    for result in results:
        rows.append(_build_row(result, review_threshold))
        row_count += 1
        if time.monotonic() > flush_deadline:
            layout.write_rows(results_directory, run, run.model_id, rows)
            rows = []
            flush_deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS
    if rows:
        layout.write_rows(results_directory, run, run.model_id, rows)
    return row_count, metadata


def _build_row(result: ScoringResult, review_threshold: float) -> dict[str, object]:
    detection = result.detection
    error = result.error
    statistics = result.statistics.to_record() if result.statistics else {}
    return {
        "path": escape_path(result.entry.path),
        "version": result.entry.version,
        "status": error.status if error else layout.OK,
        "detail": escape_path(error.detail) if error else None,
        "retry": isinstance(error, StorageError) or (error is not None and error.status == layout.FAILED),
        "score": detection.score if detection else None,
        "likeliest_defect": detection.likeliest_defect if detection else None,
        "candidates": detection.regions if detection else None,
        "omitted_score": detection.omitted_score if detection else None,
        "score_map": encode_score_map(detection.anomaly_map, review_threshold) if detection else None,
        "embedding": detection.embedding if detection else None,
        "width": result.width,
        "height": result.height,
        "runtime": result.runtime,
        "captured_at": _convert_timestamp(result.entry.modified),
        **statistics,
    }


def _convert_timestamp(seconds: float) -> datetime | None:
    """Return None for an implausible modification time, such as the year 30828, the maximum on NTFS."""
    if abs(seconds) >= _MAX_TIMESTAMP_SECONDS:
        return None
    # `fromtimestamp` rejects negative values on Windows.
    return datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
