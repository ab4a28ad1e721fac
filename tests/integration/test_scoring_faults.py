"""`score` with S3 errors and a file that crashes its worker."""

import json

import defectray
from defectray import storage
from defectray.data.demo_data import draw_part
from defectray.imaging.decode import encode_png
from faulty_s3 import run_faulty_s3_proxy
from store_helpers import read_current_rows
from support import ROOT, run_cli

S3_ERROR_BY_STATUS = {
    "denied": (403, "AccessDenied"),
    "archived": (403, "InvalidObjectState"),
    "vanished": (404, "NoSuchKey"),
}


def test_every_file_gets_a_status_and_the_next_run_retries_storage_errors(trained_model, bucket, tmp_path):
    archive = f"{bucket}/faulty-archive"
    results = f"{bucket}/faulty-results"
    (pixels,), _ = draw_part("good", 1)
    image = encode_png(pixels)
    storage.write(f"{archive}/locked/old.png", image)
    defectray.score(trained_model.out, archive, results)
    for name in [*range(20), *S3_ERROR_BY_STATUS]:
        storage.write(f"{archive}/open/{name}.png", image)
    storage.write(f"{archive}/open/10-poison.png", image + b"POISON")

    with run_faulty_s3_proxy() as proxy:
        proxy.error_responses = {f"{status}.png": error for status, error in S3_ERROR_BY_STATUS.items()}
        proxy.error_responses["locked/"] = S3_ERROR_BY_STATUS["denied"]
        environment = {"AWS_ENDPOINT_URL": proxy.endpoint, "PYTHONPATH": str(ROOT / "tests/poison")}
        process = run_cli("score", trained_model.out, archive, "--out", results, "--max-failures=3", **environment)

    assert process.returncode == 1, process.stderr
    assert "4 of 24 images got no score" in process.stderr
    assert "could not be listed in full" in process.stderr
    summary_location = process.stdout.rpartition("Summary: ")[2].strip()
    summary = json.loads(storage.read(summary_location))
    assert summary["statuses"] == {"ok": 20, "crashed": 1, "denied": 1, "archived": 1, "vanished": 1}
    assert list(summary["unlisted"]) == [f"{archive}/locked/"]
    assert summary["deleted"] == 0
    assert not [request for request in proxy.fetched_paths if "old.png" in request]

    next_summary = defectray.score(trained_model.out, archive, results)

    assert next_summary.statuses == {"ok": 3}
    assert next_summary.already_scored == 22
    assert next_summary.errors == []
    unscored_paths = [row["path"] for row in read_current_rows(results, tmp_path) if row["label"] is None]
    assert unscored_paths == [f"{archive}/open/10-poison.png"]
