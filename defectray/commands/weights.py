"""`weights`: download the pretrained backbone weights for offline use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.json_output import record_result
from defectray.commands.options import BackboneOption
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.storage import Location


def weights(out: Location | None = None, *, backbone: str | None = None) -> list[str]:
    """Download the pretrained weights into the model hub's cache, or into `out`, and return the files' locations."""
    from defectray.models.pretrained import download_weights

    configure_logging()
    return download_weights(out, backbone=backbone)


def run_command(
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", description="A directory to copy the weights to, for `train --weights`."),
    ] = None,
    backbone: BackboneOption = None,
) -> None:
    """Download the pretrained weights for offline use."""
    locations = weights(out, backbone=backbone)
    record_result(locations)
    for location in locations:
        print(location)
