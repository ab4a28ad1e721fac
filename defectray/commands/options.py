"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, TypedDict

import typer

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", description="The model directory that `train` wrote.")]
ResultsArgument = Annotated[
    str, typer.Argument(metavar="RESULTS", description="The results directory that `score` wrote.")
]
DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", description="A label table, class directories, or an annotation tool's export.")
]

DeviceOption = Annotated[str, typer.Option(metavar="auto|cpu|gpu", description="The device that runs the network.")]
SeedOption = Annotated[int, typer.Option(metavar="N", description="The random seed of the split and of all sampling.")]
PerPartOption = Annotated[bool, typer.Option("--per-part", description="One row per part, aggregated over its views.")]
BackboneOption = Annotated[
    str | None, typer.Option(metavar="NAME.TAG", description="A timm model name, such as resnet18.a1_in1k.")
]
ResultsModelOption = Annotated[
    str | None,
    typer.Option(metavar="MODEL", description="A model id or directory. By default, the model of the last run."),
]
PathPatternOption = Annotated[
    str | None,
    typer.Option(
        metavar="REGEX", description="Extracts (?P<part>..), (?P<date>..) and (?P<time>..) from an image's path."
    ),
]
TimeFormatOption = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", description="The strptime format of the time in a path. By default, year first."),
]
TimeZoneOption = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", description="The time zone of the time in a path, such as Europe/Berlin. By default, UTC."
    ),
]


class DataOptions(TypedDict, total=False):
    """The keyword arguments of every Python function that reads DATA."""

    good_label: str | None
    label_pattern: str | None
    group_pattern: str | None
    folders: str
    ignore_split: bool
    unlisted: str | None


def _declare_data_options(
    *,
    good_label: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL",
            description="The defect-free label, if it is not good, ok, normal or free. `none` if there is none.",
        ),
    ] = None,
    label_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", description="Extracts the label from an image's file name.")
    ] = None,
    group_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", description="Extracts the physical part's id from an image's path.")
    ] = None,
    folders: Annotated[
        str,
        typer.Option(
            metavar="auto|classes|parts|other", description="What directory names mean, in data that has masks."
        ),
    ] = "auto",
    ignore_split: Annotated[
        bool, typer.Option("--ignore-split", description="Ignore the train, val and test splits that the data defines.")
    ] = False,
    unlisted: Annotated[
        str | None, typer.Option(metavar="good|skip", description="What images without any annotation are.")
    ] = None,
) -> None:
    """The command-line form of `DataOptions`. Only the signature is used."""


def add_data_options[Command: Callable[..., None]](command: Command) -> Command:
    """Replace `**data_options` with the six data options, in the signature that Typer reads from `command`."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "data_options"]
    parameters += inspect.signature(_declare_data_options).parameters.values()
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command
