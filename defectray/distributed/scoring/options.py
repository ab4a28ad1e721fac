"""The options of a scoring job. `--help` imports this module for their defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScoringOptions:
    dry_run: bool = False
    retry_broken: bool = False
    max_failures: int = 20
    max_failure_rate: float = 0.05
    device: str = "auto"
    confirm_deletions: bool = False
    moved_from: str | None = None
    new_archive: bool = False
