"""`defectray.run` on Ray and S3: two models in one actor pool, a broken station, and a rule change."""

import yaml

import defectray
from defectray import storage
from store_helpers import read_current_rows
from stored_files import ARCHIVE_DIRECTORY, STORED_DIRECTORY, read_expected_predictions

MODEL_BY_STATION = {"top": "model-3", "side": "model-2"}


def test_stations_share_one_job_and_one_store(ray_cluster, bucket, tmp_path):
    directory = f"{bucket}/stations"
    for name in ("A_top", "A_side", "A_rear", "unmatched"):
        storage.write(f"{directory}/archive/{name}.png", (ARCHIVE_DIRECTORY / "pit-gray.png").read_bytes())
    stations = [
        {"name": name, "glob": f"*_{name}.png", "model": str(STORED_DIRECTORY / model_name)}
        for name, model_name in (MODEL_BY_STATION | {"rear": "missing"}).items()
    ]

    def run_stations():
        document = {"archive": "archive", "results": "results", "stations": stations}
        storage.write(f"{directory}/inspection.yaml", yaml.safe_dump(document).encode())
        return defectray.run(f"{directory}/inspection.yaml")

    summary = run_stations()
    assert [station.statuses for station in summary.stations.values()] == [{"ok": 1}, {"ok": 1}]
    assert (list(summary.broken_stations), summary.unmatched) == (["rear"], 1)

    stations[0]["rules"] = {"min_area": 100_000}
    assert [station.statuses for station in run_stations().stations.values()] == [{}, {}]
    rows = read_current_rows(f"{directory}/results", tmp_path)
    assert [(row["station"], row["rule"]) for row in rows] == [("side", None), ("top", "min_area")]
    for row in rows:
        assert row["model_id"] == read_expected_predictions(MODEL_BY_STATION[row["station"]])["model_id"]
