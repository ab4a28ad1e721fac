"""A labeled image, a validation issue, and the normalization of label and split names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TypedDict

from defectray.core.labels import GOOD
from defectray.data.shapes import Shape

FROM_MASK = ""  # placeholder label, replaced once the mask has been decoded
SPLITS = ("train", "val", "test")
_GOOD_NAMES = {GOOD, "ok", "normal", "free", "正常", "无缺陷", "良品", "合格"}
_NEGATED_DEFECT_PATTERN = re.compile(r"(no|non|not|without) ?defect(s|ive)?|defect ?free")
_ZERO_WIDTH_PATTERN = re.compile("[\0\u200b\ufeff]")
_SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

type MaskLegend = tuple[tuple[str, str], ...]  # (gray level or "#rrggbb", class name); the background's name is `GOOD`


@dataclass(frozen=True)
class ClassAnnotation:
    """One class in one image, with the mask or shapes that localize it."""

    label: str
    mask: str = ""
    value: str = ""  # the class's gray level or color in a multi-class mask
    shapes: tuple[Shape, ...] = ()


@dataclass(frozen=True)
class Sample:
    """One labeled image. `label`, `mask`, `value` and `shapes` describe its main class."""

    image: str  # location of the image, or of a labelme file that embeds it
    label: str
    mask: str = ""
    group: str = ""  # id of the physical part; empty if unknown
    split: str = ""
    synthetic: bool = False
    source_group: str = ""  # synthetic images: the part that supplied the defect
    background_group: str = ""  # synthetic images: the part that supplied the background
    extra: dict[str, str] = field(default_factory=dict, compare=False)  # unrecognized table columns
    value: str = ""
    shapes: tuple[Shape, ...] = ()
    other_annotations: tuple[ClassAnnotation, ...] = ()  # the classes after the main one
    annotated_size: tuple[int, int] | None = None  # (height, width) recorded by the annotation tool
    white_mask_background: bool = False  # the mask is known to be black on white
    mask_legend: MaskLegend = ()
    mask_labels: tuple[str, ...] = ()  # with `FROM_MASK`: the class of each mask, if there is one mask per class
    empty_mask_label: str = GOOD  # replaces `FROM_MASK` if the mask marks nothing
    feedback: bool = False  # selected by its score, so used for training and never for calibration
    false_positive_box: tuple[int, ...] = ()  # good images: (x0, y0, x1, y1) of a model's false detection

    @property
    def is_good(self) -> bool:
        return self.label == GOOD

    @property
    def class_annotations(self) -> tuple[ClassAnnotation, ...]:
        return ClassAnnotation(self.label, self.mask, self.value, self.shapes), *self.other_annotations

    @property
    def labels(self) -> tuple[str, ...]:
        return self.label, *(annotation.label for annotation in self.other_annotations)

    @property
    def files(self) -> list[str]:
        """The locations of the image and of its masks."""
        masks = [self.mask, *(annotation.mask for annotation in self.other_annotations)]
        return [self.image, *filter(None, masks)]

    @property
    def is_localized(self) -> bool:
        return bool(self.mask or self.shapes)

    def with_annotations(self, class_annotations: Iterable[ClassAnnotation]) -> Sample:
        """Return a copy with `class_annotations`, of which the first is the main class.

        Annotations with the same label, mask and value are merged.
        """
        merged: dict[tuple[str, str, str], ClassAnnotation] = {}
        for annotation in class_annotations:
            key = (annotation.label, annotation.mask, annotation.value)
            if key in merged:
                unique_shapes = tuple(dict.fromkeys(merged[key].shapes + annotation.shapes))
                merged[key] = replace(annotation, shapes=unique_shapes)
            else:
                merged[key] = annotation
        main_annotation, *other_annotations = merged.values()
        return replace(
            self,
            label=main_annotation.label,
            mask=main_annotation.mask,
            value=main_annotation.value,
            shapes=main_annotation.shapes,
            other_annotations=tuple(other_annotations),
        )

    def with_main_class(self, label: str) -> Sample:
        """Return a copy whose annotations of `label` come first."""
        return self.with_annotations(sorted(self.class_annotations, key=lambda annotation: annotation.label != label))

    def with_renamed_labels(self, new_labels: dict[str, str]) -> Sample:
        """Return a copy with each label replaced by its entry in `new_labels`."""
        return self.with_annotations(
            replace(annotation, label=new_labels[annotation.label]) for annotation in self.class_annotations
        )


class ValidationIssueRecord(TypedDict):
    """One entry of `problems` in `audit.json`."""

    kind: str
    path: str
    message: str
    is_error: bool


@dataclass(frozen=True)
class ValidationIssue:
    kind: str
    path: str
    message: str  # names the file, the cause and the fix
    is_error: bool = True  # an error stops every command; `audit` first completes its report

    def to_record(self) -> ValidationIssueRecord:
        return {"kind": self.kind, "path": self.path, "message": self.message, "is_error": self.is_error}


def expand_by_class(samples: Sequence[Sample]) -> list[Sample]:
    """Return one sample per (image, class), with that class as the main class."""
    return [sample.with_main_class(label) for sample in samples for label in dict.fromkeys(sample.labels)]


def normalize_name(name: str) -> str:
    """Fold case and full-width characters, collapse whitespace, and strip trailing periods."""
    visible_text = _ZERO_WIDTH_PATTERN.sub("", unicodedata.normalize("NFKC", name))
    return " ".join(visible_text.casefold().split()).rstrip(".。")


@lru_cache(4096)
def is_good_name(label: str, good_label: str | None = None) -> bool:
    """Whether `label` is `good_label` or a common name of the defect-free class."""
    normalized_label = normalize_name(label)
    words = re.sub("[-_]", " ", normalized_label)
    if words in _GOOD_NAMES or _NEGATED_DEFECT_PATTERN.fullmatch(words):
        return True
    return normalized_label == normalize_name(good_label or GOOD)


@lru_cache(4096)
def parse_split_name(name: str) -> str | None:
    """Return the member of `SPLITS` that `name` spells, or None."""
    return _SPLIT_BY_NAME.get(normalize_name(name))


def get_class_names(samples: Sequence[Sample]) -> list[str]:
    """Return the sorted labels of `samples`, with `good` first."""
    labels = {label for sample in samples for label in sample.labels}
    return sorted(labels, key=lambda label: (label != GOOD, label))
