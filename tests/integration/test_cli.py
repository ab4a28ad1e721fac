"""The command line with S3 and Ray."""

import os
import socket

import pytest

from cli_helpers import assert_input_error, run_main
from defectray.commands import demo
from support import run_cli


def test_a_missing_bucket_or_prefix_is_refused(bucket, tmp_path):
    assert_input_error(run_main("train", f"{bucket}-not/data", "--out", tmp_path), "does not exist")
    assert_input_error(run_main("train", f"{bucket}/nothing", "--out", tmp_path), "does not exist")


def test_wrong_credentials_are_refused(bucket, data):
    if os.environ.get("DEFECTRAY_TEST_ANY_KEYS_WORK"):
        pytest.skip("moto accepts any keys")
    process = run_cli("train", data, "--out", f"{bucket}/model", AWS_SECRET_ACCESS_KEY="wrong")
    assert_input_error(process, "credentials")


def test_an_unreachable_endpoint_is_named(bucket, tmp_path):
    with socket.socket() as bound_socket:  # never listens, so connections are refused
        bound_socket.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        process = run_cli("train", f"{bucket}/data", "--out", tmp_path, AWS_ENDPOINT_URL=endpoint)
    assert process.returncode == 1
    assert f"Cannot reach the S3 endpoint {endpoint}" in process.stderr
    assert "Traceback" not in process.stderr


def test_demo_runs_every_stage(ray_cluster, tmp_path, monkeypatch):
    # The test checks the outputs, not the model's accuracy, so a small demo is sufficient.
    monkeypatch.setattr(demo, "GOOD_PART_COUNT", 16)
    monkeypatch.setattr(demo, "PARTS_PER_DEFECT", 4)
    monkeypatch.setattr(demo, "ARCHIVE_IMAGE_COUNT", 12)
    monkeypatch.setattr(demo, "TRAINING_STEPS", 4)
    process = run_main("demo", "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    for expected_text in (
        "Contact sheet: ",
        "Threshold ",
        "AUROC ",
        "Station bottom",
        "Scored 6 images",
        "Wrote 12 rows",
    ):
        assert expected_text in process.stdout
    assert (tmp_path / "evaluation/metrics.json").exists()
    assert (tmp_path / "balanced/contact-sheet.png").exists()
    assert "Gallery" in (tmp_path / "report/index.html").read_text()
