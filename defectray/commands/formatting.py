"""Text formatting that several commands share."""

import sys
from collections.abc import Mapping

from defectray.commands.json_output import record_error


def format_counts(counts: Mapping[str, int]) -> str:
    """Format `{"pit": 1200, "scratch": 3}` as `pit 1,200, scratch 3`."""
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def print_error(message: str) -> None:
    record_error(message)
    print(f"Error: {message}", file=sys.stderr)
