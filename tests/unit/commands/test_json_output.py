"""With `--json`, standard output is one JSON document for every outcome, and the exit status is unchanged."""

import json
import pkgutil
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, datetime

import numpy as np
import pytest
import typer

import defectray
from cli_helpers import run_main
from defectray.cli import app, main
from defectray.commands import audit, weights
from defectray.commands.json_output import serialize_json
from defectray.core.errors import InputError, StorageOutageError
from defectray.core.progress import log
from support import ROOT

COMMANDS = typer.main.get_command(app).commands
# A result's keys are the fields of its class. Renaming one breaks the programs that parse `--json`.
RESULT_KEYS = {
    "commands.balance.BalanceSummary": "table real synthetic held_out contact_sheet blends",
    "commands.calibrate.ModelSummary": "out model_id calibration test_metrics",
    "commands.demo.DemoSummary": "balance train metrics score results report",
    "commands.score.DryRun": "model_id new changed retried bytes already_scored deleted restored other_files errors",
    "commands.score.ScoreSummary": """out model_id statuses defective already_scored other_files seconds
        images_per_second labels deleted restored score_quantiles drift unlisted warnings errors run_id threshold
        summary_file decisions review_threshold empty_directories""",
    "evaluation.calibration.Calibration": """threshold false_reject_rate supported_rate good_images good_parts
        review_threshold review_rate""",
    "evaluation.drift.Drift": "calibration run allowed drifted",
    "exporters.onnx_file.ExportSummary": "out model_id checked_images largest_difference allowed_difference",
    "inference.model_info.ModelInfo": """kind location format_version model_id architecture settings classes max_pixels
        channels region_of_interest has_product_check calibration test_metrics splits training_options created_at
        versions""",
    "reports.scoring.ReportSummary": "out model_id images pictures",
    "result_store.comparison.CompareSummary": """out old_model_id new_model_id per_part changes unchanged not_compared
        first_rows""",
    "result_store.current.ResultsSummary": "out model_id images defective unscored parts review pending",
    "result_store.inventory.ResultsInfo": "kind location format_version images last_run live models",
    "result_store.inventory.LiveModel": """station archive filters model_id model threshold review_threshold statuses
        decisions last_run""",
    "result_store.inventory.ModelHistory": "model_id model runs last_started_at",
    "result_store.inventory.RunInfo": "run_id started_at state",
}


def parse_document(text):
    assert text.count("\n") == 1
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not valid JSON"))


def patch_weights_to_raise(monkeypatch, error):
    def raise_error(*arguments, **keywords):
        raise error

    monkeypatch.setattr(weights, "weights", raise_error)


def test_version_is_printed():
    process = run_main("--version")
    assert (process.returncode, process.stdout) == (0, f"defectray {defectray.__version__}\n")


def test_a_successful_command_reports_its_result_and_warnings(monkeypatch):
    def download_weights(*arguments, **keywords):
        log.info("Downloading")
        log.warning("The cache is %s.", "full")
        return ["\u6743\u91cd\n"]

    monkeypatch.setattr(weights, "weights", download_weights)
    process = run_main("weights", "--json")
    assert process.returncode == 0
    assert parse_document(process.stdout) == {
        "format_version": 1,
        "version": defectray.__version__,
        "command": "weights",
        "exit_status": 0,
        "result": ["\u6743\u91cd\n"],
        "warnings": ["The cache is full."],
        "errors": [],
    }
    assert "Downloading\nThe cache is full.\n" in process.stderr
    assert run_main("weights").stdout == "\u6743\u91cd\n\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_reports_the_return_value_of_its_function(name, monkeypatch, capsys):
    """The value is not a real summary, so the command may fail when it prints it, after it has recorded it."""
    monkeypatch.setattr(sys.modules[f"defectray.commands.{name}"], name, lambda *arguments, **keywords: ["result"])
    arguments = [name, "--json"]
    for parameter in COMMANDS[name].params:
        if parameter.required:
            arguments += [parameter.opts[0], "value"] if parameter.param_type_name == "option" else ["value"]
    with pytest.raises((SystemExit, AttributeError, TypeError)):
        main(arguments)
    assert parse_document(capsys.readouterr().out)["result"] == ["result"]


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_message"),
    [
        (InputError("Invalid input."), 2, "Invalid input."),
        (StorageOutageError("unavailable", "No connection."), 1, "No connection."),
        (KeyboardInterrupt(), 130, "The command was terminated with exit status 130."),
        (SystemExit(143), 143, "The command was terminated with exit status 143."),
    ],
)
def test_an_error_is_reported_with_the_same_exit_status(error, expected_status, expected_message, monkeypatch):
    patch_weights_to_raise(monkeypatch, error)
    process = run_main("weights", "--json")
    document = parse_document(process.stdout)
    assert process.returncode == document["exit_status"] == run_main("weights").returncode == expected_status
    assert (document["result"], document["errors"]) == (None, [expected_message])


def test_an_unexpected_exception_is_reported_and_propagates(monkeypatch, capsys):
    patch_weights_to_raise(monkeypatch, ZeroDivisionError("division by zero"))
    with pytest.raises(ZeroDivisionError):
        main(["weights", "--json"])
    document = parse_document(capsys.readouterr().out)
    assert (document["exit_status"], document["errors"]) == (1, ["ZeroDivisionError: division by zero"])


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [(["score"], "Missing argument"), (["weights", "--nope"], "--nope"), (["nope"], "No such command")],
)
def test_a_usage_error_is_reported(arguments, expected_text):
    process = run_main(*arguments, "--json")
    document = parse_document(process.stdout)
    assert process.returncode == document["exit_status"] == 2
    assert expected_text in document["errors"][0]


def test_a_failed_audit_keeps_its_result(monkeypatch):
    report = {"problems": [{"is_error": True, "message": "Unreadable mask."}]}
    monkeypatch.setattr(audit, "audit", lambda *arguments, **keywords: report)
    monkeypatch.setattr(audit, "print_audit_report", print)
    document = parse_document(run_main("audit", "data", "--json").stdout)
    assert (document["exit_status"], document["result"]) == (2, report)


def test_output_of_native_code_goes_to_standard_error():
    program = """
import os, sys
from defectray.cli import main
from defectray.commands import weights

def download_weights(*arguments, **keywords):
    os.write(1, b"descriptor")
    sys.__stdout__.write("stream")
    return []

weights.weights = download_weights
main(["weights", "--json"])
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert parse_document(process.stdout)["exit_status"] == 0
    assert process.stderr == "descriptorstream"


def test_values_are_converted_to_standard_json():
    value = {
        "numbers": [float("nan"), -float("inf"), np.float32("nan"), np.int64(3), 0.1, np.bool_(True)],
        "time": datetime(2026, 1, 2, tzinfo=UTC),
        "NaN": "Infinity \udcff",
    }
    text = serialize_json(value)
    assert text.isascii()
    assert json.loads(text) == {
        "numbers": [None, None, None, 3, 0.1, True],
        "time": "2026-01-02T00:00:00+00:00",
        "NaN": "Infinity \udcff",
    }


@pytest.mark.parametrize("class_path", RESULT_KEYS)
def test_result_keys_are_stable(class_path):
    result_class = pkgutil.resolve_name(f"defectray.{class_path}")
    assert set(RESULT_KEYS[class_path].split()) <= {field.name for field in fields(result_class)}
