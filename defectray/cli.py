"""The command-line entry point: registers the commands, and maps errors to exit statuses."""

import gc
import io
import sys
from collections.abc import Callable
from contextlib import nullcontext
from itertools import takewhile
from typing import Annotated

import typer

from defectray.commands import (
    audit,
    balance,
    calibrate,
    compare,
    demo,
    evaluate,
    export,
    info,
    report,
    results,
    run,
    score,
    select,
    train,
    weights,
)
from defectray.commands.formatting import print_error
from defectray.commands.json_output import JSON_OPTION, add_json_option, print_json_document
from defectray.core.errors import InputError, StorageOutageError
from defectray.core.version import VERSION

_OUTAGE_EXIT_STATUS = 1
_INPUT_ERROR_EXIT_STATUS = 2
_GC_THRESHOLD = 50_000  # at Python's default, collections take a sixth of the time to import Ray and torch

app = typer.Typer(
    description="Surface-defect inspection as Ray batch jobs. Every location is a local path or an s3:// URL.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# `--help` lists the commands in this order.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_command,
    "audit": audit.run_command,
    "balance": balance.run_command,
    "train": train.run_command,
    "evaluate": evaluate.run_command,
    "calibrate": calibrate.run_command,
    "run": run.run_command,
    "score": score.run_command,
    "results": results.run_command,
    "compare": compare.run_command,
    "report": report.run_command,
    "select": select.run_command,
    "info": info.run_command,
    "export": export.run_command,
    "weights": weights.run_command,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(add_json_option(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"defectray {VERSION}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, description="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of the process. Raises `SystemExit` on success too."""
    gc.set_threshold(_GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output has a legacy encoding, which cannot represent every class name and path.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    is_json = JSON_OPTION in takewhile(lambda argument: argument != "--", arguments)
    with print_json_document(arguments[0]) if is_json else nullcontext():
        _run_app(arguments)


def _run_app(arguments: list[str]) -> None:
    try:
        # On Windows, Typer would expand the patterns of `--glob` and `--exclude` in the working directory.
        app(arguments, prog_name="defectray", windows_expand_args=False)
    except StorageOutageError as error:
        print_error(str(error))
        sys.exit(_OUTAGE_EXIT_STATUS)
    except InputError as error:
        print_error(str(error))
        sys.exit(_INPUT_ERROR_EXIT_STATUS)
