"""Extract the examples from Markdown pages, and check shell examples against the command line."""

import re
import shlex

import typer.main

from defectray.cli import app
from support import ROOT

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_COMMAND_LINE = re.compile(r"(?:^defectray |python jobs/)(\w+)(?:\.py)?(.*)", re.MULTILINE)
_OPTIONAL_ARGUMENT = re.compile(r"\[(--[\w-]+).*?\]")
_OPTION_NAME = re.compile(r"--[\w-]+")


def extract_code_blocks(markdown, language):
    return [code for block_language, code in _CODE_BLOCK.findall(markdown) if block_language == language]


def extract_shell_text(markdown):
    """Return the code blocks that have no language tag, with continuation lines joined."""
    return "".join(extract_code_blocks(markdown, "")).replace("\\\n", "")


def extract_commands(markdown):
    """Return (command name, argument text) for each `defectray` or `jobs/` invocation."""
    return _COMMAND_LINE.findall(extract_shell_text(markdown))


def extract_scripts(markdown):
    """Return (script path, argument text) for each `python SCRIPT` invocation."""
    return re.findall(r"python (\S+\.py)(.*)", extract_shell_text(markdown))


def assert_command_parses(name, argument_text):
    command = typer.main.get_group(app).commands[name]
    # A bracketed option has a placeholder for its value, so only its name can be checked.
    option_names = {option for parameter in command.params for option in parameter.opts}
    assert set(_OPTIONAL_ARGUMENT.findall(argument_text)) <= option_names
    command.make_context(name, shlex.split(_OPTIONAL_ARGUMENT.sub("", argument_text), comments=True))


def assert_script_accepts_options(script, argument_text):
    """Check a benchmark's options against its source, because running it starts the benchmark."""
    assert (ROOT / script).is_file()
    if script.startswith("benchmarks/"):
        source = (ROOT / script).read_text()
        for option in _OPTION_NAME.findall(argument_text):
            assert f'"{option}"' in source
