"""Progress reporting as plain log lines, which are identical in a terminal and in a job log."""

import logging
import sys
import time

log = logging.getLogger("defectray")
_LOG_INTERVAL_SECONDS = 10


def configure_logging() -> None:
    """Log to standard error, unless the calling program has already configured the `defectray` logger."""
    if not log.handlers and log.level == logging.NOTSET:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        log.propagate = False


class Progress:
    """A counter that periodically logs its value, with the rate or the estimated time remaining."""

    def __init__(self, activity: str, unit: str, total: int | None = None, completed_count: int = 0) -> None:
        self.activity = activity
        self.unit = unit
        self.total = total
        self.completed_count = completed_count
        self._initial_count = completed_count
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        log.info(activity if total is None else f"{activity}: {total - completed_count:,} {unit}")

    def advance(self, count: int = 1) -> None:
        self.completed_count += count
        now = time.monotonic()
        if now - self._last_log_time < _LOG_INTERVAL_SECONDS or self.completed_count == self._initial_count:
            return
        self._last_log_time = now
        rate = (self.completed_count - self._initial_count) / (now - self._start_time)
        if self.total is None:
            message = f"{self.completed_count:,} {self.unit}, {rate:,.0f} a second"
        else:
            remaining_seconds = (self.total - self.completed_count) / rate
            message = f"{self.completed_count:,} of {self.total:,} {self.unit}, about {remaining_seconds:,.0f} s left"
        log.info(f"{self.activity}: {message}")
