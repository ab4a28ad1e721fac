"""Invalid input exits with status 2 and one message, before Ray starts. A regression exits with status 1."""

import io

import pytest

from cli_helpers import assert_input_error, run_main
from defectray import storage
from defectray.cli import main
from defectray.commands import evaluate, weights
from defectray.core.errors import StorageOutageError
from defectray.evaluation.metrics import compute_metrics
from support import ROOT, run_cli

MODEL = ROOT / "tests/stored/model-3"


def test_the_process_exits_with_status_2_and_no_traceback(tmp_path):
    assert_input_error(run_cli("balance", tmp_path / "missing", "--out", tmp_path / "out"), "does not exist")


@pytest.mark.parametrize(("command", "options"), [("balance", []), ("train", ["--model=destin"])])
def test_invalid_data_is_refused(command, options, tmp_path):
    data_directory = tmp_path / "data"
    output_directory = tmp_path / "out"
    arguments = [command, data_directory, "--out", output_directory]
    assert_input_error(run_main(*arguments), "does not exist")
    data_directory.mkdir()
    assert_input_error(run_main(*arguments), "is empty")
    storage.write(f"{data_directory}/good/1.png", b"")
    assert_input_error(run_main(*arguments, *options), "only one class")
    assert not output_directory.exists()


def test_an_invalid_model_archive_or_results_directory_is_refused(tmp_path):
    output_directory = tmp_path / "out"
    assert_input_error(run_main("score", tmp_path, tmp_path, "--out", output_directory), "is not a model")
    assert_input_error(run_main("score", MODEL, tmp_path, "--out", output_directory), "is empty")
    assert_input_error(run_main("score", MODEL, MODEL, "--out", output_directory), "holds no images")
    assert_input_error(run_main("results", MODEL, "--out", tmp_path / "out.csv"), "holds no results")


@pytest.mark.parametrize(
    ("command", "option", "value"),
    [
        (["train", "data"], "--model", "nope"),
        (["train", "data"], "--false-reject-rate", "1"),
        (["train", "data"], "--steps", "0"),
        (["train", "data"], "--set", "no-equals-sign"),
        (["train", "data"], "--region-of-interest", "10,10,5,5"),
        (["balance", "data"], "--method", "none"),
        (["audit", "data"], "--folders", "nope"),
        (["evaluate", "model", "data"], "--margin", "0.1"),
        (["evaluate", "model", "data", "--against", "other"], "--margin", "2"),
        (["score", "model", "archive"], "--max-failure-rate", "5"),
    ],
)
def test_an_invalid_option_is_named(command, option, value, tmp_path):
    assert_input_error(run_main(*command, "--out", tmp_path, option, value), option)


def test_a_storage_outage_exits_with_status_1_and_one_message(monkeypatch):
    def raise_outage(*arguments, **keywords):
        raise StorageOutageError("unavailable", "Cannot read s3://plant/weights: connection refused")

    monkeypatch.setattr(weights, "weights", raise_outage)
    process = run_main("weights")
    assert process.returncode == 1
    assert process.stderr == "Error: Cannot read s3://plant/weights: connection refused\n"


def test_output_that_the_encoding_cannot_represent_is_escaped(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", stdout)
    monkeypatch.setattr(weights, "weights", lambda *arguments, **keywords: ["\u6743\u91cd"])
    with pytest.raises(SystemExit, match="0"):
        main(["weights"])
    assert stdout.buffer.getvalue().strip() == rb"\u6743\u91cd"


def test_demo_refuses_a_directory_with_other_files(tmp_path):
    (tmp_path / "README.txt").write_text("The user's own file.")
    assert_input_error(run_main("demo", "--out", tmp_path), "already holds other files")
    assert (tmp_path / "README.txt").read_text() == "The user's own file."


@pytest.mark.parametrize(("regressions", "expected_status"), [([], 0), (["recall is low"], 1)])
def test_evaluate_exits_with_status_1_on_a_regression(regressions, expected_status, monkeypatch):
    metrics = {"parts": 2, **compute_metrics(["good", "pit"], ["good", "good"], scores=[0, 1], part_ids=["a", "b"])}
    report = metrics | {"against": metrics | {"model_id": "0123"}, "regressions": regressions}
    monkeypatch.setattr(evaluate, "evaluate", lambda *arguments, **keywords: report)
    process = run_main("evaluate", "new", "data", "--out", "out", "--against", "old")
    assert process.returncode == expected_status
    assert "Against 0123: On 2 images of 2 parts: AUROC 1.000" in process.stdout
    assert ("worse than old: recall is low" in process.stderr) == bool(regressions)
