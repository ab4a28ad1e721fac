"""`--json`: collect a command's result, warnings and errors, and print them as one JSON document."""

import dataclasses
import functools
import inspect
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from datetime import datetime
from typing import Annotated, TypedDict

import typer

from defectray.core.progress import log
from defectray.core.version import VERSION

JSON_OPTION = "--json"
JSON_PARAMETER = "json_output"
_FORMAT_VERSION = 1
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class _Document(TypedDict):
    format_version: int
    version: str
    command: str
    exit_status: int
    result: object  # the return value of the command's Python function, or None if it raised
    warnings: list[str]
    errors: list[str]


_current_document: ContextVar[_Document | None] = ContextVar("current_document", default=None)


def record_result(result: object) -> None:
    """Set the document's `result`. Has no effect without `--json`."""
    if document := _current_document.get():
        document["result"] = result


def record_error(message: str) -> None:
    """Append to the document's `errors`. Has no effect without `--json`."""
    if document := _current_document.get():
        document["errors"].append(message)


def add_json_option(command: Callable[..., None]) -> Callable[..., None]:
    """Make Typer accept and list `--json`. `cli.main` applies it, since usage errors precede the command."""

    @functools.wraps(command)
    def call_command(**arguments: object) -> None:
        del arguments[JSON_PARAMETER]
        command(**arguments)

    option = typer.Option(JSON_OPTION, description="Print one JSON document. All other output goes to standard error.")
    parameter = inspect.Parameter(
        JSON_PARAMETER, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option]
    )
    signature = inspect.signature(command, eval_str=True)
    parameters = [*signature.parameters.values(), parameter]
    call_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call_command


@contextmanager
def print_json_document(command_name: str) -> Iterator[None]:
    """Redirect standard output to standard error, and print the document on exit. Exceptions propagate."""
    document: _Document = {
        "format_version": _FORMAT_VERSION,
        "version": VERSION,
        "command": command_name,
        "exit_status": 0,
        "result": None,
        "warnings": [],
        "errors": [],
    }

    def record_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            document["warnings"].append(record.getMessage())
        return True

    log.addFilter(record_warning)
    try:
        with _current_document.set(document), _redirect_stdout_to_stderr():
            yield
    except BaseException as error:
        _record_exit(document, error)
        raise
    finally:
        log.removeFilter(record_warning)
        print(serialize_json(document), flush=True)


def serialize_json(value: object) -> str:
    """Return one line of ASCII JSON, with null for NaN and infinity."""
    text = json.dumps(value, default=_convert_object)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), allow_nan=False)


def _convert_object(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, datetime):
        return value.isoformat()
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        return value.tolist()
    return str(value)


def _record_exit(document: _Document, error: BaseException) -> None:
    if not isinstance(error, SystemExit):
        document["exit_status"] = 1
        document["errors"].append(f"{type(error).__name__}: {error}")
        return
    if not error.code:
        return
    document["exit_status"] = error.code if isinstance(error.code, int) else 1
    if isinstance(error.__context__, typer.TyperException):  # Typer exits from its handler for usage errors
        document["errors"].append(error.__context__.format_message())
    elif not document["errors"]:
        document["errors"].append(f"The command was terminated with exit status {document['exit_status']}.")


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Also redirect the file descriptor, which native code and child processes write to."""
    original_stream = sys.stdout
    original_stream.flush()
    original_descriptor = os.dup(_STDOUT_DESCRIPTOR)
    try:
        if sys.stderr is not None:  # a service may have no standard error
            os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        original_stream.flush()  # a logging handler may hold a reference to it
        os.dup2(original_descriptor, _STDOUT_DESCRIPTOR)
        os.close(original_descriptor)
