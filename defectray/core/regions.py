"""The detected region type, shared by inference, evaluation and reports."""

from typing import NotRequired, TypedDict


class Region(TypedDict):
    """A bounding box in original image pixels. `x1` and `y1` are exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int
    label: str
    score: float
    # Both are absent or null in rows that an earlier release stored.
    area: NotRequired[int | None]  # of the region itself rather than of its box, in original pixels
    page: NotRequired[int | None]  # of a multi-page file, from 1
