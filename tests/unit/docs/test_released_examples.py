"""The examples that version 0.1.0 documented still work. `examples-0.1.0.txt` is a fixed copy of them."""

import ast
import inspect
import re
from pathlib import Path
from typing import get_type_hints

import pytest

import defectray
from doc_examples import (
    assert_command_parses,
    assert_script_accepts_options,
    extract_code_blocks,
    extract_commands,
    extract_scripts,
    extract_shell_text,
)
from support import ROOT

EXAMPLES = Path(__file__).with_name("examples-0.1.0.txt").read_text()
COMMANDS = extract_commands(EXAMPLES)
SCRIPTS = extract_scripts(EXAMPLES)
PYTHON_BLOCKS = extract_code_blocks(EXAMPLES, "python")


def extract_calls(receiver):
    """Return the syntax node of each `receiver.function(...)` call in the Python examples."""
    nodes = ast.walk(ast.parse("".join(PYTHON_BLOCKS)))
    return [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(f"{receiver}.")]


def assert_call_binds(function, call, *bound_arguments):
    signature = inspect.signature(function)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    signature.bind(*bound_arguments, *call.args, **keywords)
    # `**data_options` binds any keyword, so also require a parameter of that name.
    assert keywords.keys() <= signature.parameters.keys()


def test_every_example_is_extracted():
    assert len(COMMANDS) == 39
    assert len(SCRIPTS) == 14
    assert len(PYTHON_BLOCKS) == 3
    assert len(extract_calls("defectray")) == 10


@pytest.mark.parametrize(("name", "argument_text"), COMMANDS)
def test_command_parses(name, argument_text):
    assert_command_parses(name, argument_text)


@pytest.mark.parametrize(("script", "argument_text"), SCRIPTS)
def test_script_accepts_its_options(script, argument_text):
    assert_script_accepts_options(script, argument_text)


def test_make_targets_exist():
    targets = re.findall(r"^make (\w+)", extract_shell_text(EXAMPLES), re.MULTILINE)
    assert targets == ["demo", "test"]
    assert set(targets) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@pytest.mark.parametrize("call", extract_calls("defectray"), ids=lambda call: call.func.attr)
def test_python_call_binds(call):
    assert_call_binds(getattr(defectray, call.func.attr), call)


def test_predict_call_binds():
    (call,) = extract_calls("detector")
    detector_class = get_type_hints(defectray.load)["return"]
    assert_call_binds(getattr(detector_class, call.func.attr), call, "self")
