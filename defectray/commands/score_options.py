"""The options that `run` and `score` share, and those that select rules for `compare` and `evaluate`."""

import inspect
import os
from annotationlib import Format
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Annotated, Any, TypedDict, Unpack, cast

import typer

from defectray.core.errors import InputError, check_choice, check_minimum
from defectray.distributed.scoring.options import ScoringOptions

DryRunOption = Annotated[bool, typer.Option("--dry-run", description="Count the pending images, and write nothing.")]
RulesOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", description="Acceptance rules to try: an inspection file, or only a rules mapping."),
]
StationOption = Annotated[str | None, typer.Option(metavar="NAME", description="The station that --rules is for.")]


class ScoringKeywords(TypedDict, total=False):
    """The keyword arguments and command-line options for `ScoringOptions`. `dry_run` selects an overload instead."""

    retry_broken: Annotated[bool, typer.Option("--retry-broken", description="Fetch every unscored file again.")]
    max_failures: Annotated[
        int,
        typer.Option(metavar="N", description="Exit 1 if the unscored images exceed both this and --max-failure-rate."),
    ]
    max_failure_rate: Annotated[
        float, typer.Option(metavar="R", description="The fraction of the run's images that may be unscored.")
    ]
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|gpu|gpu-decode", description="The device. gpu-decode also decodes JPEGs on a GPU."
        ),
    ]
    confirm_deletions: Annotated[
        bool, typer.Option("--confirm-deletions", description="Count the files of an emptied directory as deleted.")
    ]
    moved_from: Annotated[
        str | os.PathLike[str] | None,
        typer.Option(metavar="OLD", description="ARCHIVE's previous location, whose rows it takes over."),
    ]
    new_archive: Annotated[
        bool, typer.Option("--new-archive", description="Give a copy of a scored archive rows of its own.")
    ]


def expand_scoring_keywords[Function: Callable[..., object]](function: Function) -> Function:
    """List `ScoringKeywords` in the signature of `function` in place of its last parameter, for Typer and `help`."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = list(signature.parameters.values())[:-1]
    for field in fields(ScoringOptions):
        if keyword_type := ScoringKeywords.__annotations__.get(field.name):
            annotation = cast("Any", Annotated)[field.type, *keyword_type.__metadata__]
            parameters.append(
                inspect.Parameter(
                    field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
                )
            )
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def build_scoring_options(dry_run: bool, **keywords: Unpack[ScoringKeywords]) -> ScoringOptions:
    """Raise `InputError` for an invalid value, and `TypeError` for an unknown keyword."""
    from defectray import storage
    from defectray.distributed.resources import DEVICES, GPU_DECODE

    options = ScoringOptions(dry_run, **keywords)  # type: ignore[arg-type]  # `moved_from` is resolved below
    check_choice("--device", options.device, (*DEVICES, GPU_DECODE))
    check_minimum("--max-failures", options.max_failures, 0)
    if not 0 <= options.max_failure_rate <= 1:
        raise InputError(
            f"--max-failure-rate cannot be {options.max_failure_rate}. Pass a fraction, such as 0.05 for 5%."
        )
    if options.moved_from is None:
        return options
    if options.new_archive:
        raise InputError("--moved-from and --new-archive contradict each other. Pass one of them.")
    return replace(options, moved_from=storage.resolve(options.moved_from))
