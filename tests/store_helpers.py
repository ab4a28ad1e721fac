"""Simulate `score` runs without Ray or a model. Listing, change tracking and storage are real; tests supply scores."""

import re

import duckdb
import pyarrow.parquet as pq

import defectray
from defectray.distributed.scoring.pending import ScoringRequest, find_pending
from defectray.result_store import compaction, layout
from defectray.result_store.archive.key_ranges import plan_key_ranges
from defectray.result_store.archive.selection import Selection
from defectray.result_store.schema import RunRecord
from support import ROOT


def start_run(results, model_id, archive="/archive", threshold=0.0, **fields):
    run_id = layout.create_run_id(results)
    run = RunRecord(id=run_id, model_id=model_id, model=model_id, threshold=threshold, archive=archive, **fields)
    layout.record_run(results, run)
    return run


def write_run(results, model_id, rows, **fields):
    """Record a new run of `model_id` that wrote `rows`."""
    layout.write_rows(results, start_run(results, model_id, **fields), model_id, rows)


def make_row(path, score, version="1", status="ok"):
    return {
        "path": path,
        "version": version,
        "status": status,
        "retry": status == "denied",
        "score": score,
        "likeliest_defect": None if score is None else "pit",
    }


def list_pending(results, run, range_count=1, retry_broken=False, prefixes=()):
    """Run the listing stage, which also records deletions, and return the files that need a score."""
    selection = Selection(run.archive, prefixes)
    request = ScoringRequest(results, [run], selection, retry_broken, dry_run=False)
    data_files = layout.list_data_files(results)
    pending = []
    for indexed_range in enumerate(plan_key_ranges(selection, range_count)):
        for entries, _ in find_pending(request, data_files, 1, indexed_range):
            pending += entries
    return pending


def compact_results(results):
    for group in compaction.plan_merges(layout.list_data_files(results)):
        compaction.merge_data_files(results, group)


def read_current_rows(results, output_directory, **options):
    output_file = output_directory / "current.parquet"
    defectray.results(results, output_file, **options)
    return pq.read_table(output_file).to_pylist()


def query_documented_view(results):
    """Run the SQL example in docs/results.md, and return its rows in the order of `path`."""
    sql = re.search(r"```sql\n(.*?)```", (ROOT / "docs/results.md").read_text(), re.DOTALL)[1]
    return duckdb.sql(sql.replace("RESULTS", str(results))).order("path").to_arrow_table().to_pylist()


def assert_documented_view_matches(results, output_directory):
    documented_rows = query_documented_view(results)
    rows = read_current_rows(results, output_directory)
    assert documented_rows == [{name: row[name] for name in documented_rows[0]} for row in rows]


def read_current_scores(results, output_directory, **options):
    return {row["path"]: row["score"] for row in read_current_rows(results, output_directory, **options)}
