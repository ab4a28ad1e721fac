"""Time `report` on a large synthetic results store, with one and two models, against a plain count of its paths.

    python benchmarks/morning.py MODEL IMAGES WORK [--rows 10000000]

The JPEGs below IMAGES are scored with MODEL and fill the gallery. WORK is a new directory.
"""

import argparse
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pyarrow as pa

import defectray
from defectray.result_store import layout
from measure import DEFECTRAY_COMMAND, run_command

_ROWS_PER_DATA_FILE = 1_000_000
_SYNTHETIC_ROWS_QUERY = """
    SELECT printf('s3://plant/archive/line-%d/day-%04d/part-%09d.jpg', n % 4, n // 20000, n) AS path, 'v1' AS version,
           'ok' AS status, false AS retry, $threshold - 8 + 8.2 * (hash(n, $model) % 10000) / 10000 AS score,
           'synthetic' AS likeliest_defect, $model AS model_id, $run AS run_id, now() AS scored_at,
           [{x0: 0, y0: 0, x1: 8, y1: 8, label: 'synthetic', score: score}] AS candidates,
           TIMESTAMPTZ '2025-01-01 00:00:00+00' + to_days((n // 20000)::INT) AS captured_at
    FROM range($start, $stop) AS numbers(n)
"""


def write_synthetic_run(
    results: str,
    model_id: str,
    threshold: float,
    row_count: int,
    day: int,
    add_columns: Callable[[pa.Table], pa.Table] = lambda table: table,
) -> None:
    """Add a run that started on `day` of January 2026."""
    started_at = datetime(2026, 1, day, tzinfo=UTC)
    run = layout.RunRecord(f"{started_at:%Y%m%dT%H%M%S%f}-000000", model_id, "missing", threshold, "s3://plant/archive")
    layout.record_run(results, run)
    for start in range(0, row_count, _ROWS_PER_DATA_FILE):
        stop = min(start + _ROWS_PER_DATA_FILE, row_count)
        parameters = {"model": model_id, "run": run.id, "threshold": threshold, "start": start, "stop": stop}
        table = duckdb.sql(_SYNTHETIC_ROWS_QUERY, params=parameters).to_arrow_table()
        layout.write_data_file(results, model_id, layout.MERGED_PREFIX, add_columns(table))


def measure_count_seconds(results: str) -> float:
    start_time = time.perf_counter()
    duckdb.execute("SELECT count(DISTINCT path) FROM read_parquet(?)", [f"{results}/scores/*/*.parquet"]).fetchall()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()
    work_directory = arguments.work.resolve()
    report_directory = work_directory / "page"
    summary = defectray.score(arguments.model, arguments.images, work_directory / "results", glob="*.jpg")
    for day, model_id, title in ((2, summary.model_id, "one model"), (1, "earlier", "two models")):
        write_synthetic_run(summary.out, model_id, summary.threshold, arguments.rows, day)
        count_seconds = measure_count_seconds(summary.out)
        usage = run_command(*DEFECTRAY_COMMAND, "report", summary.out, "--out", report_directory)
        page_megabytes = (report_directory / "index.html").stat().st_size / 1e6
        print(
            f"{arguments.rows:,} rows, {title}: {usage.seconds:.1f} s, {usage.seconds / count_seconds:.1f} times a "
            f"plain count of the paths; {usage.driver_gb:.2f} GB; page size {page_megabytes:.1f} MB"
        )


if __name__ == "__main__":
    main()
