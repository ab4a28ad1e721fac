"""`train`: split by part, synthesize, train, calibrate and test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from defectray.commands.balance import BALANCE_METHODS
from defectray.commands.calibrate import ModelSummary, print_model_summary
from defectray.commands.json_output import record_result
from defectray.commands.options import BackboneOption, DataOptions, DeviceOption, SeedOption, add_data_options
from defectray.core.errors import InputError, check_choice, check_minimum, check_rate
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.storage import Location

_BALANCE_CHOICES = (*BALANCE_METHODS, "none")
_MIN_IMAGE_SIZE = 32


def train(
    data: Location | Sequence[Location],
    out: Location,
    *,
    model: str = "auto",
    init: Location | None = None,
    recipe: str = "auto",
    settings: Mapping[str, object] | Sequence[str] | None = None,
    balance: str = "poisson",
    false_reject_rate: float = 0.01,
    review_rate: float = 0.05,
    seed: int = 0,
    steps: int | None = None,
    image_size: int | None = None,
    region_of_interest: Location | Sequence[int] | None = None,
    backbone: str | None = None,
    freeze_backbone: bool | None = None,
    weights: Location | None = None,
    workers: int | None = None,
    device: str = "auto",
    **data_options: Unpack[DataOptions],
) -> ModelSummary:
    """Train a model on one or more data sources and save it in `out`.

    A repeated call with the same arguments resumes an interrupted run, or returns the finished model.
    """
    from defectray import storage
    from defectray.data.parsed_dataset import ReadOptions
    from defectray.data.sources import read_sources
    from defectray.distributed.resources import DEVICES
    from defectray.imaging.region_of_interest import parse_region_of_interest
    from defectray.inference.artifact import load_package
    from defectray.models.registry import ARCHITECTURES
    from defectray.training.request import AUTO, TrainingRequest

    configure_logging()
    check_choice("--model", model, (AUTO, *ARCHITECTURES))
    check_choice("--balance", balance, _BALANCE_CHOICES)
    check_choice("--device", device, DEVICES)
    check_minimum("--seed", seed, 0)
    check_minimum("--steps", steps, 1)
    check_minimum("--workers", workers, 1)
    check_minimum("--image-size", image_size, _MIN_IMAGE_SIZE)
    check_rate("--false-reject-rate", false_reject_rate)
    check_rate("--review-rate", review_rate)
    output_directory = storage.resolve_output(out)
    overrides = _parse_settings(settings) | {"backbone": backbone, "freeze_backbone": freeze_backbone}
    request = TrainingRequest(
        architecture=model,
        recipe=recipe,
        settings={name: value for name, value in overrides.items() if value is not None},
        balance=balance,
        false_reject_rate=false_reject_rate,
        review_rate=review_rate,
        seed=seed,
        steps=steps,
        image_size=image_size,
        region_of_interest=parse_region_of_interest(region_of_interest),
        weights_directory=weights,
        worker_count=workers,
        device=device,
    )
    initial = None if init is None else load_package(init)
    datasets = read_sources(data, ReadOptions(**data_options))
    from defectray.distributed.jobs.train import run_training  # takes seconds, so the inputs are checked first

    package = run_training(datasets, output_directory, request, initial)
    return ModelSummary(output_directory, package.artifact.id, package.calibration, package.test_metrics)


@add_data_options
def run_command(
    data: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...", description="One or more data sources. A later source's labels take precedence."
        ),
    ],
    out: Annotated[str, typer.Option(metavar="MODEL", description="A new output directory for the model.")],
    model: Annotated[
        str, typer.Option(metavar="NAME", description="The architecture. By default, it is selected from the data.")
    ] = "auto",
    init: Annotated[
        str | None,
        typer.Option(metavar="MODEL", description="Continue from this model, for a quarter of the steps."),
    ] = None,
    recipe: Annotated[
        str,
        typer.Option(
            metavar="default|fast|gpu|strong|paper",
            description="The model size and schedule. By default, it follows the device.",
        ),
    ] = "auto",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", description="Override one model setting. Repeatable."),
    ] = None,
    balance: Annotated[
        str, typer.Option(metavar="|".join(_BALANCE_CHOICES), description="The class balancing method.")
    ] = "poisson",
    false_reject_rate: Annotated[
        float, typer.Option(metavar="R", description="The fraction of good images that may be rejected.")
    ] = 0.01,
    review_rate: Annotated[
        float, typer.Option(metavar="R", description="The fraction of good images that may be reviewed or rejected.")
    ] = 0.05,
    seed: SeedOption = 0,
    steps: Annotated[
        int | None, typer.Option(metavar="N", description="The number of optimizer steps. By default, the recipe's.")
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(
            metavar="PX", description="Downscale larger images to an area of PX x PX. By default, from the data."
        ),
    ] = None,
    region_of_interest: Annotated[
        str | None,
        typer.Option(
            metavar="X0,Y0,X1,Y1|MASK", description="Inspect only this box, or the white pixels of this mask image."
        ),
    ] = None,
    backbone: BackboneOption = None,
    freeze_backbone: Annotated[bool | None, typer.Option(description="Train only the head.")] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="DIR", description="The directory that `weights` wrote. By default, the model hub."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", description="The number of Ray Train workers. By default, from the cluster."),
    ] = None,
    device: DeviceOption = "auto",
    **data_options: Unpack[DataOptions],
) -> None:
    """Split by part, synthesize, train, calibrate and test."""
    summary = train(
        data,
        out,
        model=model,
        init=init,
        recipe=recipe,
        settings=settings,
        balance=balance,
        false_reject_rate=false_reject_rate,
        review_rate=review_rate,
        seed=seed,
        steps=steps,
        image_size=image_size,
        region_of_interest=region_of_interest,
        backbone=backbone,
        freeze_backbone=freeze_backbone,
        weights=weights,
        workers=workers,
        device=device,
        **data_options,
    )
    record_result(summary)
    print_model_summary(summary)
    _print_mislabel_notice(summary.out)


def _print_mislabel_notice(model_directory: str) -> None:
    from defectray import storage
    from defectray.reports.mislabels import MISLABELS_PAGE

    page_location = storage.join(model_directory, MISLABELS_PAGE)
    if storage.is_file(page_location):
        print(f"Some good images look mislabeled. Check them in {page_location}")


def _parse_settings(settings: Mapping[str, object] | Sequence[str] | None) -> dict[str, object]:
    """Accept a mapping, one NAME=VALUE string, or a sequence of such strings. The values are not converted."""
    if isinstance(settings, Mapping):
        return dict(settings)
    assignments = [settings] if isinstance(settings, str) else settings or []
    parsed_settings: dict[str, object] = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set cannot be '{assignment}'. Use the form NAME=VALUE.")
        parsed_settings[name.strip()] = value
    return parsed_settings
