"""The input of the webhook and of the Prometheus metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from defectray.evaluation.drift import Drift


@dataclass(frozen=True)
class StationOutcome:
    """The counts cover the images that this run processed. A station that did not start has only `errors`."""

    name: str
    run_id: str | None = None
    model_id: str | None = None
    statuses: Mapping[str, int] = field(default_factory=dict)
    decisions: Mapping[str, int] = field(default_factory=dict)
    drift: Mapping[str, Drift] = field(default_factory=dict)
    errors: Sequence[str] = ()
