import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from defectray import storage

ROOT = Path(__file__).parent.parent
DEFECTRAY = [sys.executable, "-m", "defectray"]
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Two networks without the verifier train in a third of the default's time. test_default_detector.py has the default.
TRAINING = {"recipe": "fast", "settings": {"members": 2}, "steps": 200, "workers": 2, "device": "cpu"}
RESUMED_STEP_COUNT = 60  # in four checkpoint intervals
RESUMED_TRAINING_ARGUMENTS = [
    "--recipe=fast",
    "--set=members=2",
    f"--steps={RESUMED_STEP_COUNT}",
    "--workers=2",
    "--device=cpu",
]


def run_cli(*arguments, **environment):
    command = [*DEFECTRAY, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=1200)


def read_csv_rows(location):
    return list(csv.DictReader(io.StringIO(storage.read(str(location)).decode(), newline="")))


def read_files(directory):
    return {
        entry.path.removeprefix(str(directory)): storage.read(entry.path)
        for entry in storage.list_files(str(directory))
    }


def read_checkpoint_step(model):
    """Return the step of the latest checkpoint in the directory `model`, or 0."""
    snapshots = (entry.path for entry in storage.list_files(model) if entry.path.endswith("snapshot.json"))
    results = (json.loads(storage.read(path))["latest_checkpoint_result"] for path in snapshots)
    return max((result["metrics"]["step"] for result in results if result), default=0)
