"""The result of `predict`."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from defectray.core.decisions import Decision
from defectray.core.regions import Region
from defectray.imaging.inputs import ImageInput


class MapAttachment(NamedTuple):
    anomaly_map: np.ndarray
    threshold: float
    page: int  # that the map covers


class _AttachmentSlot:
    """A slot is neither a dataclass field nor in `__dict__`, so `==`, `asdict` and `vars` see no array."""

    __slots__ = ("_attachment",)
    _attachment: MapAttachment


@dataclass(frozen=True)
class Prediction(_AttachmentSlot):
    score: float
    is_defect: bool  # `decision` is `reject`
    label: str  # `good` unless rejected
    regions: list[Region]  # empty unless rejected
    decision: Decision
    suspected_label: str | None = None  # None unless `decision` is `review`
    suspected_regions: list[Region] = field(default_factory=list)  # empty unless `decision` is `review`

    @property
    def anomaly_map(self) -> np.ndarray:
        """Float32 scores on a grid that covers the highest-scoring page. The maximum is `score`."""
        return self._attachment.anomaly_map

    def attach_map(self, attachment: MapAttachment) -> Self:
        object.__setattr__(self, "_attachment", attachment)
        return self

    def plot(self, image: ImageInput) -> Image.Image:
        """Draw the anomaly map, the regions and the decision on `image`, which is what `predict` was given.

        A prediction does not keep the pixels, so that a list of many stays small.
        """
        from defectray.inference.plotting import plot_prediction

        return plot_prediction(self, self._attachment, image)

    def __setstate__(self, state: dict[str, object] | tuple[dict[str, object], dict[str, object]]) -> None:
        """Unpickling would set the slot through the frozen `__setattr__`."""
        values = state[0] | state[1] if isinstance(state, tuple) else state
        for name, value in values.items():
            object.__setattr__(self, name, value)
