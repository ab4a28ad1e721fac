"""Run the command line in the test process, which avoids a second interpreter and a second Ray."""

import logging
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from subprocess import CompletedProcess

import pytest

from defectray.cli import main
from defectray.core.progress import log


def run_main(*arguments):
    """Call `main`, and return its exit status and its output as `support.run_cli` does."""
    stdout = StringIO()
    stderr = StringIO()
    original_level = log.level
    with pytest.MonkeyPatch.context() as monkeypatch, redirect_stdout(stdout), redirect_stderr(stderr):
        monkeypatch.setattr(log, "handlers", [logging.StreamHandler(stderr)])
        log.setLevel(logging.INFO)
        try:
            with pytest.raises(SystemExit) as exit_info:
                main([str(argument) for argument in arguments])
        finally:
            log.setLevel(original_level)
    return CompletedProcess(arguments, exit_info.value.code, stdout.getvalue(), stderr.getvalue())


def assert_input_error(process, expected_text):
    """Assert exit status 2, and that standard error is one line that contains `expected_text`."""
    assert process.returncode == 2, process.stderr
    (message,) = process.stderr.splitlines()
    assert expected_text in message
