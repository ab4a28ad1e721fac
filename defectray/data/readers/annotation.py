"""The format-independent annotation of one image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from defectray.data.sample import MaskLegend
from defectray.data.shapes import Shape

DEFAULT_LABEL = "defect"  # for a shape or a mask value that has no class name
IGNORE_LABEL = "__ignore__"  # as a tag, excludes the image
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class AmbiguousNumberError(ValueError):
    """A number has two readings."""


class LabeledShape(NamedTuple):
    label: str
    shape: Shape


@dataclass
class Annotation:
    image_name: str = ""  # as recorded by the annotation tool
    size: tuple[int, int] | None = None  # (height, width)
    shapes: list[LabeledShape] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # image-level labels
    split: str = ""
    embeds_image: bool = False
    is_pending: bool = False  # the file lists the image, but nobody has labeled it
    fallback_name: str = ""  # tried if `image_name` matches no image
    mask: str = ""  # the recorded name of a mask file; matching replaces it with the file's path
    mask_legend: MaskLegend = ()


def parse_size(height: object, width: object) -> tuple[int, int] | None:
    """Return None if either value is missing or 0, which tools write for an unknown size."""
    size = (_parse_dimension(height), _parse_dimension(width))
    return size if min(size) > 0 else None


def parse_label(value: object) -> str:
    label = "" if value is None else str(value).strip()
    if not label:
        raise ValueError("a shape has no label")
    return label


def parse_corners(texts: Sequence[str]) -> list[float]:
    """Parse left, top, right and bottom, with a decimal point or comma. Refuse what may be a thousands separator."""
    x0, y0, x1, y1 = (float(text.replace(",", ".")) for text in texts)
    is_degenerate = x1 - x0 < 1 or y1 - y0 < 1
    for text in texts:
        if _THOUSANDS_PATTERN.fullmatch(text) and ("," in text or is_degenerate):
            raise AmbiguousNumberError(f"the coordinate '{text}' may have a thousands or a decimal separator")
    return [x0, y0, x1, y1]


def _parse_dimension(value: object) -> int:
    text = str(value or "").strip()
    return round(float(text)) if text else 0
