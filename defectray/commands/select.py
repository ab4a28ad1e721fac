"""`select`: write the images that are most worth labeling, or that resemble one image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from defectray.commands.json_output import record_result
from defectray.commands.options import ResultsArgument, ResultsModelOption
from defectray.core.progress import configure_logging

if TYPE_CHECKING:
    from defectray.reports.selection import SelectionSummary
    from defectray.storage import Location


def select(
    store: Location,
    out: Location,
    *,
    count: int | None = None,
    similar_to: Location | None = None,
    model: Location | None = None,
) -> SelectionSummary:
    """Write the .csv file `out`, and a review page with the same stem. `model` is a model id or directory."""
    from defectray.reports.selection import write_selection

    configure_logging()
    return write_selection(store, out, count=count, similar_to=similar_to, model=model)


def run_command(
    store: ResultsArgument,
    out: Annotated[
        str, typer.Option(metavar="FILE.csv", description="The output table. The review page is FILE.html.")
    ],
    count: Annotated[
        int | None, typer.Option(metavar="N", description="The number of images. By default 150, or 20 similar ones.")
    ] = None,
    similar_to: Annotated[
        str | None, typer.Option(metavar="IMAGE", description="List the images that most resemble this one's defect.")
    ] = None,
    model: ResultsModelOption = None,
) -> None:
    """Select the images that are most worth labeling."""
    summary = select(store, out, count=count, similar_to=similar_to, model=model)
    record_result(summary)
    print(f"Wrote {summary.selected:,} of {summary.images:,} images to {summary.out}. Review them in {summary.page}.")
