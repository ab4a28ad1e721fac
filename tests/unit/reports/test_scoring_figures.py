import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

import defectray
from defectray import storage
from defectray.inference.artifact import load_package, save_package
from defectray.result_store import layout
from defectray.result_store.archive.selection import Selection
from defectray.result_store.report_data import query_report_data
from defectray.result_store.views import select_model
from report_helpers import make_scored_row
from store_helpers import start_run, write_run
from stored_files import STORED_DIRECTORY


def make_rows(directory, day, image_count, reject_count, hour=12):
    captured_at = datetime(2026, 1, day, hour, tzinfo=UTC)
    scores = [1.0] * reject_count + [-1.0] * (image_count - reject_count)
    return [
        make_scored_row(f"/archive/{directory}/{day}-{index}.png", score, captured_at=captured_at)
        for index, score in enumerate(scores)
    ]


def query_data(results, **options):
    return query_report_data(str(results), select_model(str(results), None), None, None, 4, **options)


def count_rejects(report_data):
    return {source.totals["source"]: source.totals["rejected"] for source in report_data.trends.sources}


def write_html(results, **options):
    return Path(defectray.report(results, results.parent / "report", **options).out).read_text()


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.mark.parametrize(
    "template", ["{line}/2026-01-{day:02}", "2026/01/{day:02}/{line}", "{line}/date=202601{day:02}/part-{day}"]
)
def test_rejects_are_summed_by_line_with_a_trend(results, template):
    rows = []
    for day in range(1, 18):
        rows += make_rows(template.format(line="line-1", day=day), day, 20, 2)
        rows += make_rows(template.format(line="line-2", day=day), day, 20, 8 if day == 17 else day % 5 == 0)
    write_run(str(results), "model", rows)

    report_data = query_data(results)

    assert count_rejects(report_data) == {"line-1": 34, "line-2": 11}
    assert [source.is_rising for source in report_data.trends.sources] == [False, True]
    assert [counts["rejected"] for counts in report_data.trends.days[:3]] == [10, 2, 3]


def test_sources_past_the_limit_share_a_row(results):
    write_run(str(results), "model", [row for index in range(25) for row in make_rows(f"lot-{index}", 1, 2, 1)])
    reject_counts = count_rejects(query_data(results))
    assert (reject_counts[None], sum(reject_counts.values())) == (5, 25)


def test_each_station_has_its_own_figures(results):
    for station, threshold, review_threshold in [("top", 0.0, -2.0), ("<side>", 5.0, 0.0)]:
        selection = Selection("/archive", (f"{station}/",)).to_record()
        fields = {"threshold": threshold, "review_threshold": review_threshold, "inspection_id": "1"}
        write_run(str(results), station, make_rows(station, 1, 10, 3), station=station, selection=selection, **fields)

    report_data = query_data(results)

    assert count_rejects(report_data) == {"top": 3, "<side>": 0}
    assert report_data.last_run_totals == report_data.totals
    assert [(row["station"], row["threshold"]) for row in report_data.histograms] == [("<side>", 5.0), ("top", 0.0)]
    assert [row["station"] for row in report_data.gallery[:4]] == ["<side>", "top"] * 2  # the review queue
    html = write_html(results)
    assert "Rejects by station" in html
    assert "<side>" not in html
    assert "Newly rejected" not in html


def test_a_recalibrated_model_sets_every_count(results, tmp_path):
    package = load_package(STORED_DIRECTORY / "model-3")
    calibration = replace(package.calibration, threshold=-2.0, review_threshold=-2.0)
    save_package(replace(package, calibration=calibration), str(tmp_path / "model"))
    run = start_run(str(results), package.artifact.id)
    layout.write_rows(str(results), run, run.model_id, make_rows("line", 1, 10, 3))
    summary = (STORED_DIRECTORY / "outputs-1/summary.json").read_bytes()
    storage.write(layout.get_summary_location(str(results), run), summary)

    html = write_html(results, model=tmp_path / "model")

    assert re.findall(r"Rejected in \w+</span><b>(\d+)", html) == ["10", "10"]
    assert "<td>pit</td><td>10</td><td>10</td>" in html


def test_time_zone_works_without_a_path_pattern(results):
    write_run(str(results), "model", make_rows("line", 1, 1, 1, hour=20))
    assert "<td>2026-01-02</td>" in write_html(results, time_zone="Asia/Tokyo")
    with pytest.raises(defectray.InputError, match="--time-zone cannot be Asia/Nowhere"):
        write_html(results, time_zone="Asia/Nowhere")


def test_a_run_without_rows_has_a_report(results):
    start_run(str(results), "model")
    assert "Whole archive</span><b>0</b>" in write_html(results)
