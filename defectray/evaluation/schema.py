"""The stored form of evaluation metrics, in `metrics.json` and in a model manifest's `test_metrics`.

A metric is None where the data does not define it, such as AUROC without good images.
The `NotRequired` keys of the metrics are absent from version 1, which released models store.
"""

from typing import NotRequired, TypedDict

METRICS_FORMAT_VERSION = 2

type ConfidenceInterval = list[float]  # [low, high], at 95%


class OverallIntervals(TypedDict):
    image_auroc: ConfidenceInterval | None
    average_precision: ConfidenceInterval | None
    recall: ConfidenceInterval | None
    false_reject_rate: ConfidenceInterval | None
    accuracy: ConfidenceInterval | None
    macro_f1: ConfidenceInterval | None
    false_pass_rate: NotRequired[ConfidenceInterval | None]
    good_review_rate: NotRequired[ConfidenceInterval | None]


class ClassIntervals(TypedDict):
    precision: ConfidenceInterval | None
    recall: ConfidenceInterval | None
    f1: ConfidenceInterval | None
    rejected: ConfidenceInterval | None
    reviewed: NotRequired[ConfidenceInterval | None]
    passed: NotRequired[ConfidenceInterval | None]
    auroc: ConfidenceInterval | None


class ClassMetrics(TypedDict):
    images: int
    precision: float
    recall: float
    f1: float
    rejected: float | None  # fraction of the class's images predicted as any defect
    reviewed: NotRequired[float | None]  # fraction with the decision `review`
    passed: NotRequired[float | None]  # fraction with the decision `pass`
    auroc: float | None  # of this class against the good images
    intervals: ClassIntervals


class ConfusionMatrix(TypedDict):
    labels: list[str]
    counts: list[list[int]]  # [true class][predicted class]


class ClassificationMetrics(TypedDict):
    images: int
    image_auroc: float | None
    average_precision: float | None
    recall: float | None
    false_reject_rate: float | None
    accuracy: float | None
    macro_f1: float | None
    false_pass_rate: NotRequired[float | None]  # fraction of defective images with the decision `pass`
    good_review_rate: NotRequired[float | None]  # fraction of good images with the decision `review`
    intervals: OverallIntervals
    per_class: dict[str, ClassMetrics]
    confusion_matrix: ConfusionMatrix


class LocalizationMetrics(TypedDict):
    pixel_auroc: float | None
    located: float | None  # fraction of annotated defect images that are rejected with a box on the defect
    box_iou: float | None  # mean over annotated defect images; 0 for one that is not located
    located_box_iou: NotRequired[float | None]  # mean over the located ones


class SizeBinRecall(TypedDict):
    more_than_pixels: int
    up_to_pixels: int | None
    images: int
    recall: float


class EvaluationMetrics(ClassificationMetrics, LocalizationMetrics):
    """The metrics of one model on one set of images."""

    threshold: float
    review_threshold: NotRequired[float]
    parts: int
    unscored: int
    recall_by_size: list[SizeBinRecall]


class ModelMetrics(EvaluationMetrics):
    model_id: str


class SeenImageCount(TypedDict, total=False):
    """The number of images that a model was trained or calibrated on, under exactly one of these keys."""

    seen_images_included: int
    seen_images_left_out: int


class MetricsReport(ModelMetrics, SeenImageCount):
    """The content of `metrics.json`."""

    format_version: int
    against: NotRequired[ModelMetrics]
    regressions: NotRequired[list[str]]
