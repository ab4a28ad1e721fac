"""`export`: write a model as one ONNX file that includes its preprocessing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.json_output import record_result
from defectray.commands.options import ModelArgument
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.exporters.onnx_file import ExportSummary
    from defectray.storage import Location


def export(
    model: Location, out: Location, *, check_on: Location | None = None, network_only: bool = False
) -> ExportSummary:
    """Write `model` as one ONNX file, after a parity check on generated images and on images from `check_on`."""
    from defectray.exporters.onnx_file import export_onnx

    configure_logging()
    return export_onnx(model, out, check_on=check_on, network_only=network_only)


def run_command(
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="FILE", description="The .onnx output file.")],
    check_on: Annotated[
        str | None, typer.Option(metavar="DIR", description="Also run the parity check on images from this directory.")
    ] = None,
    network_only: Annotated[
        bool,
        typer.Option(
            "--network-only", description="Write only the network, with a batch axis, for TensorRT or OpenVINO."
        ),
    ] = False,
) -> None:
    """Write one ONNX file that includes the preprocessing."""
    summary = export(model, out, check_on=check_on, network_only=network_only)
    record_result(summary)
    print_export_summary(summary)


def print_export_summary(summary: ExportSummary) -> None:
    print(
        f"Wrote {summary.out}. On {summary.checked_images:,} images its scores are within "
        f"{summary.largest_difference:.2g} of the model's; {summary.allowed_difference:.2g} is allowed."
    )
