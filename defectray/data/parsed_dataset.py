"""The options and the result of reading a labeled dataset."""

from dataclasses import dataclass, field

from defectray.data.accounting import FileAccounting
from defectray.data.sample import Sample, ValidationIssue

DIRECTORY_ROLES = ("auto", "classes", "parts", "other")
UNLISTED_POLICIES = ("good", "skip")
NO_GOOD_LABEL = "none"  # as --good-label, states that every class is a defect


@dataclass(frozen=True)
class ReadOptions:
    good_label: str | None = None
    group_pattern: str | None = None
    folders: str = "auto"  # one of DIRECTORY_ROLES
    ignore_split: bool = False
    label_pattern: str | None = None
    unlisted: str | None = None  # one of UNLISTED_POLICIES; None leaves it to the format
    is_later_source: bool = False  # only the first source must contain `good_label`


@dataclass
class ParsedDataset:
    format: str  # stored in audit.json
    samples: list[Sample]
    issues: list[ValidationIssue] = field(default_factory=list)
    accounting: FileAccounting = field(default_factory=FileAccounting)
    requires_good: bool = False  # a missing good class is an error
    has_inferred_classes: bool = False  # the directories were taken as classes, so one of them may hold masks
