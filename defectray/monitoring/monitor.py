"""Publish the outcome of a run: a webhook message if it needs attention, and a Prometheus metrics file."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from defectray.core.errors import InputError
from defectray.core.progress import log
from defectray.monitoring.outcome import StationOutcome

if TYPE_CHECKING:
    from defectray.monitoring.webhook import Webhook

_METRICS_SUFFIX = ".prom"  # node_exporter reads no other files


class RunMonitor:
    def __init__(self, results_directory: str, metrics_file: str | None) -> None:
        self.results_directory = results_directory
        self.metrics_file = metrics_file
        self.webhook: Webhook | None = None
        self.has_published = False
        self._start_time = time.monotonic()

    def publish(
        self, stations: Sequence[StationOutcome], *, errors: Sequence[str] = (), report: str | None = None
    ) -> list[str]:
        """Log and return warnings: reject rate jumps, and failures of this method, which never fail the run.

        `errors` are those that belong to no single station. `report` is the location of the scoring report.
        """
        from defectray import storage
        from defectray.evaluation.drift import format_drift_warnings
        from defectray.monitoring.reject_rate import detect_reject_jumps

        self.has_published = True
        warnings: list[str] = []
        jumps: dict[str, str] = {}
        with _record_failure(warnings, "The reject rates were not compared with earlier runs"):
            jumps = detect_reject_jumps(self.results_directory, stations)
        jump_lines = [f"Station {name}: {message}" for name, message in jumps.items()]
        error_lines = [*errors]
        drift_lines = []
        for station in stations:
            error_lines += [f"Station {station.name}: {message}" for message in station.errors]
            drift_lines += [f"Station {station.name}: {message}" for message in format_drift_warnings(station.drift)]
        warnings += jump_lines

        # The message comes first, because the metrics file may be in a store that is unavailable.
        delivery_failure = None
        alert_lines = [*error_lines, *jump_lines, *drift_lines]
        if self.webhook and alert_lines:
            state = "failed" if error_lines else "needs attention"
            header_lines = [f"defectray run {state}: {self.results_directory}"]
            if report:
                header_lines.append(f"Report: {report}")
            delivery_failure = self.webhook.send_message([*header_lines, *alert_lines])
        if delivery_failure:
            warnings.append(_format_delivery_failure(delivery_failure))

        if self.metrics_file:
            from defectray.monitoring.prometheus import render_metrics

            with _record_failure(warnings, f"The metrics were not written to {self.metrics_file}"):
                content = render_metrics(
                    self.results_directory,
                    stations,
                    has_succeeded=not error_lines,
                    duration_seconds=time.monotonic() - self._start_time,
                    stations_with_jump=jumps,
                    has_notification_failed=delivery_failure is not None,
                )
                storage.write(self.metrics_file, content)
        for warning in warnings:
            log.warning(warning)
        return warnings


@contextmanager
def monitor_run(
    results_directory: str, *, webhook_url_env: str | None = None, metrics_file: str | None = None
) -> Iterator[RunMonitor]:
    """Yield a monitor. An exception before its `publish` is published as a failed run, and re-raised."""
    from defectray.monitoring.webhook import Webhook

    is_metrics_file_valid = metrics_file is None or metrics_file.endswith(_METRICS_SUFFIX)
    monitor = RunMonitor(results_directory, metrics_file if is_metrics_file_valid else None)
    try:
        if webhook_url_env is not None:
            monitor.webhook = Webhook(webhook_url_env)
        if not is_metrics_file_valid:
            raise InputError(f"metrics cannot be {metrics_file}. Name a file with the extension {_METRICS_SUFFIX}.")
        yield monitor
    except (Exception, SystemExit) as error:  # SIGTERM raises `SystemExit` in a Ray session
        if not monitor.has_published:
            monitor.publish([], errors=[_format_error(error)])
        raise


def send_startup_failure(webhook_url_env: str, error: InputError) -> None:
    """Report an `error` that precedes `monitor_run`, such as an invalid inspection file. A failure is a warning."""
    from defectray.monitoring.webhook import Webhook

    try:
        webhook = Webhook(webhook_url_env)
    except InputError:  # its message has the variable's name, which in an invalid file may be part of a secret
        log.warning(_format_delivery_failure("notify.webhook_url_env names no variable that has a URL"))
        return
    if delivery_failure := webhook.send_message(["defectray run did not start", str(error)]):
        log.warning(_format_delivery_failure(delivery_failure))


def _format_delivery_failure(cause: str) -> str:
    return f"The webhook message was not delivered ({cause}). Check the URL and the network."


@contextmanager
def _record_failure(warnings: list[str], description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.append(f"{description}: {_format_error(error)}")


def _format_error(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"The run was terminated with exit status {error.code}."
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
