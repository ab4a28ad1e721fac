"""The command line and the Python functions have the same options, and are fast to import."""

import inspect
import subprocess
import sys
from dataclasses import fields

import pytest
import typer

import defectray
from defectray.cli import app
from defectray.commands.json_output import JSON_PARAMETER
from defectray.commands.options import DataOptions
from defectray.data.parsed_dataset import ReadOptions
from support import ROOT

COMMANDS = typer.main.get_command(app).commands


def list_parameters(name):
    """Return a command's parameters without `--json`, which has no Python equivalent."""
    return [parameter for parameter in COMMANDS[name].params if parameter.name != JSON_PARAMETER]


def get_python_defaults(function):
    """Return each parameter's default by name, with `**data_options` expanded."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    if "data_options" in defaults:
        del defaults["data_options"]
        read_defaults = {field.name: field.default for field in fields(ReadOptions)}
        defaults |= {name: read_defaults[name] for name in DataOptions.__annotations__}
    return defaults


def test_every_command_is_a_public_function():
    assert {*COMMANDS, "load", "InputError", "UnreadableError"} == set(defectray.__all__)
    assert not hasattr(defectray, "no_such_function")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_the_parameters_and_defaults_of_its_function(name):
    command_defaults = {
        parameter.name: inspect.Parameter.empty if parameter.required else parameter.default
        for parameter in list_parameters(name)
    }
    assert command_defaults == get_python_defaults(getattr(defectray, name))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_passes_every_parameter_to_its_function(name, monkeypatch):
    class FunctionCalledError(Exception):
        pass

    signature = inspect.signature(getattr(defectray, name))

    def record_call(*arguments, **keywords):
        bound_arguments = signature.bind(*arguments, **keywords).arguments
        data_options = bound_arguments.pop("data_options", {})
        raise FunctionCalledError(bound_arguments | data_options)

    module = sys.modules[f"defectray.commands.{name}"]
    monkeypatch.setattr(module, name, record_call)
    expected_arguments = {parameter.name: object() for parameter in list_parameters(name)}
    with pytest.raises(FunctionCalledError) as call:
        module.run_command(**expected_arguments)
    assert call.value.args == (expected_arguments,)


@pytest.mark.parametrize(
    ("name", "input_count"),
    [("run", 0), ("score", 2), ("audit", 1), ("balance", 1), ("train", 1), ("evaluate", 2), ("calibrate", 2)],
)
def test_an_unknown_keyword_is_a_type_error(name, input_count, tmp_path):
    with pytest.raises(TypeError, match="good_lable"):
        getattr(defectray, name)(*[tmp_path] * input_count, tmp_path / "out", good_lable="ok")


def test_help_imports_no_heavy_library_and_predict_imports_neither_ray_nor_torch():
    program = """
import contextlib, sys
import defectray
from defectray.cli import main

with contextlib.suppress(SystemExit):
    main(["train", "--help"])
assert not {"numpy", "cv2", "torch", "ray", "pyarrow", "duckdb", "boto3"} & set(sys.modules)
defectray.load("model-3").predict("archive/good-gray.png")
assert not {"ray", "torch"} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests/stored", capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "--good-label" in process.stdout
