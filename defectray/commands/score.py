"""`score`: score the images of an archive that have no current result, and summarize the run."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Unpack, overload

import typer

from defectray.commands.formatting import print_error
from defectray.commands.json_output import record_result
from defectray.commands.options import ModelArgument, PathPatternOption, TimeFormatOption, TimeZoneOption
from defectray.commands.score_options import (
    DryRunOption,
    ScoringKeywords,
    build_scoring_options,
    expand_scoring_keywords,
)
from defectray.commands.score_summary import (
    DryRun,
    ScoreSummary,
    build_dry_run,
    build_summary,
    print_dry_run,
    print_score_summary,
    write_summary,
)
from defectray.core.progress import configure_logging, log

if TYPE_CHECKING:
    from defectray.storage import Location


class _ScoreOptions(ScoringKeywords, total=False):
    """The keyword arguments of `score` other than `dry_run`, for its overloads."""

    prefix: str | Sequence[str] | None
    glob: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    path_pattern: str | None
    time_format: str | None
    time_zone: str | None


@overload
def score(
    model: Location, archive: Location, out: Location, *, dry_run: Literal[True], **options: Unpack[_ScoreOptions]
) -> DryRun: ...
@overload
def score(
    model: Location,
    archive: Location,
    out: Location,
    *,
    dry_run: Literal[False] = ...,
    **options: Unpack[_ScoreOptions],
) -> ScoreSummary: ...
@overload
def score(
    model: Location, archive: Location, out: Location, *, dry_run: bool, **options: Unpack[_ScoreOptions]
) -> ScoreSummary | DryRun: ...
@expand_scoring_keywords
def score(
    model: Location,
    archive: Location,
    out: Location,
    *,
    prefix: str | Sequence[str] | None = None,
    glob: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    dry_run: bool = False,
    path_pattern: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> ScoreSummary | DryRun:
    """Score the images below `archive` that are new or changed for this model, and add their rows to `out`."""
    from defectray import storage
    from defectray.distributed.jobs.scoring_run import run_scoring
    from defectray.distributed.scoring.stations import Station
    from defectray.inference.artifact import load_package
    from defectray.result_store.archive.selection import Selection
    from defectray.result_store.path_pattern import parse_path_pattern, validate_path_pattern

    configure_logging()
    start_time = time.monotonic()
    options = build_scoring_options(dry_run, **keywords)
    results_directory = storage.resolve_output(out)
    selection = Selection(storage.resolve(archive), _to_list(prefix), _to_list(glob), _to_list(exclude))
    pattern = parse_path_pattern(path_pattern, time_format, time_zone)
    validate_path_pattern(pattern)
    station = Station(name=None, selection=selection, model=storage.resolve(model), package=load_package(model))
    (run,) = run_scoring([station], selection, results_directory, pattern, options)
    if dry_run:
        return build_dry_run(run)

    summary = build_summary(run, time.monotonic() - start_time, options)
    write_summary(summary, run.record)
    for warning in summary.warnings:
        log.warning(warning)
    return summary


@expand_scoring_keywords
def run_command(
    model: ModelArgument,
    archive: Annotated[
        str, typer.Argument(metavar="ARCHIVE", description="A directory of images, searched recursively.")
    ],
    out: Annotated[
        str, typer.Option(metavar="RESULTS", description="The results directory, new or from earlier runs.")
    ],
    prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", description="Only paths below ARCHIVE with this prefix. Repeatable."),
    ] = None,
    glob: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", description="Only matching directories or files. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", description="Skip matching directories or files. Repeatable.")
    ] = None,
    dry_run: DryRunOption = False,
    path_pattern: PathPatternOption = None,
    time_format: TimeFormatOption = None,
    time_zone: TimeZoneOption = None,
    **keywords: Unpack[ScoringKeywords],
) -> None:
    """Score the images that are new or changed for this model."""
    summary = score(
        model,
        archive,
        out,
        prefix=prefix,
        glob=glob,
        exclude=exclude,
        dry_run=dry_run,
        path_pattern=path_pattern,
        time_format=time_format,
        time_zone=time_zone,
        **keywords,
    )
    record_result(summary)
    if isinstance(summary, DryRun):
        print_dry_run(summary)
    else:
        print_score_summary(summary)
    for error in summary.errors:
        print_error(error)
    if summary.errors:
        raise typer.Exit(1)


def _to_list(patterns: str | Sequence[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())
