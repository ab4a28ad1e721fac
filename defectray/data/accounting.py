"""Record what became of each file of a dataset, and what the readers assumed."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from defectray.core.labels import GOOD
from defectray.data.sample import ValidationIssue

FALLBACK_REASON = "no label refers to it"


class UnusedFileRecord(TypedDict):
    """One entry of `unused_files` in `audit.json`."""

    path: str
    reason: str


class AssumptionRecord(TypedDict):
    """One entry of `assumptions` in `audit.json`."""

    assumption: str
    files: int
    example: str


class FileAccounting:
    """Every reader reports here, by absolute location. A file is used, or else unused with its first reason."""

    def __init__(self) -> None:
        self.issues: list[ValidationIssue] = []
        self.used_files: set[str] = set()
        self.assumed_good_images: set[str] = set()  # good only because nothing labels them
        self.good_labels: set[str] = set()  # the data's own names of the defect-free class
        self._listed_files: set[str] = set()
        self._reason_by_file: dict[str, str] = {}
        self._files_by_assumption: dict[str, list[str]] = defaultdict(list)

    def add_files(self, locations: Iterable[str]) -> None:
        self._listed_files.update(locations)

    def mark_used(self, location: str) -> None:
        self.used_files.add(location)

    def mark_unused(self, location: str, reason: str) -> None:
        """Record the reason that applies unless a reader uses the file."""
        self._reason_by_file.setdefault(location, reason)

    def exclude_file(self, location: str, reason: str) -> None:
        """Mark a file as unused, even if a reader has used it."""
        self.used_files.discard(location)
        self._listed_files.add(location)
        self._reason_by_file[location] = reason

    def report_issue(self, issue: ValidationIssue) -> None:
        """Record `issue`, which is also the reason if its file remains unused."""
        self.issues.append(issue)
        self.mark_unused(issue.path, describe_issue_kind(issue.kind))

    def add_assumption(self, assumption: str, location: str) -> None:
        self._files_by_assumption[assumption].append(location)

    def add_good_label(self, label: str, location: str) -> None:
        """Record that the image at `location` is defect-free because of its label or directory name `label`."""
        self.good_labels.add(label)
        if label != GOOD:
            self.add_assumption(f"The label '{label}' means defect-free", location)

    def is_accounted_for(self, location: str) -> bool:
        return location in self.used_files or location in self._reason_by_file

    def list_unused_files(self) -> list[UnusedFileRecord]:
        return [
            {"path": location, "reason": self._reason_by_file.get(location, FALLBACK_REASON)}
            for location in sorted(self._listed_files - self.used_files)
        ]

    def list_assumptions(self) -> list[AssumptionRecord]:
        return [
            {"assumption": assumption, "files": len(set(locations)), "example": min(locations)}
            for assumption, locations in self._files_by_assumption.items()
        ]


def describe_issue_kind(kind: str) -> str:
    return "it has no label" if kind == "no_label" else f"it has the issue {kind}"


def format_assumption(record: AssumptionRecord) -> str:
    return f"{record['assumption']} (files: {record['files']:,}; example: {record['example']})"
