"""The data with which a gallery lets the user label its images and save feedback.csv."""

from collections.abc import Iterable
from typing import TypedDict

from defectray.core.labels import GOOD
from defectray.reports.thumbnails import Thumbnail, get_box
from defectray.storage.tables import FORMULA_PATTERN


class FeedbackBox(TypedDict):
    corners: list[int]  # x0, y0, x1, y1
    label: str


class FeedbackRow(TypedDict):
    """What is known about an image before the user labels it."""

    image: str
    digest: str  # a stored label applies only to the content that it was given to
    predicted: str | None
    score: float | None
    group: str | None
    boxes: list[FeedbackBox]  # highest score first
    allowsBoxes: bool


class FeedbackConfig(TypedDict):
    """The argument of `createLabelStore` in label_store.js."""

    storeId: str  # pages with the same id share their labels
    runId: str  # a page with another id takes over only the unsaved labels
    formulaPattern: str
    classes: list[str]
    rows: list[FeedbackRow]  # one per card


def build_feedback_config(
    store_id: str, run_id: str, defect_classes: Iterable[str], rows: list[FeedbackRow]
) -> FeedbackConfig:
    return {
        "storeId": store_id,
        "runId": run_id,
        "formulaPattern": FORMULA_PATTERN.pattern,
        "classes": list(dict.fromkeys([GOOD, *defect_classes])),
        "rows": rows,
    }


def build_feedback_row(
    image: str, thumbnail: Thumbnail, predicted: str | None, score: float | None, group: str | None
) -> FeedbackRow:
    allows_boxes = thumbnail.overview is not None and thumbnail.page == 1  # training reads only the first page
    regions = thumbnail.regions if allows_boxes else ()
    return {
        "image": image,
        "digest": thumbnail.digest,
        "predicted": predicted,
        "score": score,
        "group": group,
        "boxes": [{"corners": list(get_box(region)), "label": region["label"]} for region in regions],
        "allowsBoxes": allows_boxes,
    }
