"""Render the metrics of one run in Prometheus's text exposition format."""

import time
from collections.abc import Collection, Iterable, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from defectray.monitoring.outcome import StationOutcome
from defectray.storage.entry import escape_path

# Dashboards and alert rules depend on these names.
_DESCRIPTIONS = {
    "defectray_run_success": "1 if the last run had no error.",
    "defectray_run_end_timestamp_seconds": "The Unix time at which the last run ended.",
    "defectray_run_duration_seconds": "The duration of the last run.",
    "defectray_notification_failed": "1 if the last run could not deliver its webhook message.",
    "defectray_station_success": "1 if the station had no error in the last run.",
    "defectray_station_model_info": "The station's model.",
    "defectray_station_images": "The images that the last run processed, by status.",
    "defectray_station_decisions": "The images that the last run scored, by decision.",
    "defectray_station_drift": "1 if the statistic drifted in the last run.",
    "defectray_station_reject_jump": "1 if the reject rate jumped in the last run.",
}


class _Gauges(Collector):
    """Every sample has the label `results`, so that several jobs can share one textfile directory."""

    def __init__(self, results_directory: str) -> None:
        self._results_directory = results_directory
        self._families = {name: GaugeMetricFamily(name, description) for name, description in _DESCRIPTIONS.items()}

    def add_sample(self, name: str, value: float, **labels: str) -> None:
        labels = {"results": self._results_directory, **labels}
        self._families[name].add_sample(name, {key: escape_path(text) for key, text in labels.items()}, float(value))

    def collect(self) -> Iterable[Metric]:
        return [family for family in self._families.values() if family.samples]


def render_metrics(
    results_directory: str,
    stations: Sequence[StationOutcome],
    *,
    has_succeeded: bool,
    duration_seconds: float,
    stations_with_jump: Collection[str],
    has_notification_failed: bool,
) -> bytes:
    gauges = _Gauges(results_directory)
    gauges.add_sample("defectray_run_success", has_succeeded)
    gauges.add_sample("defectray_run_end_timestamp_seconds", time.time())
    gauges.add_sample("defectray_run_duration_seconds", duration_seconds)
    gauges.add_sample("defectray_notification_failed", has_notification_failed)
    for station in stations:
        name = station.name
        gauges.add_sample("defectray_station_success", not station.errors, station=name)
        gauges.add_sample("defectray_station_reject_jump", name in stations_with_jump, station=name)
        if station.model_id:
            gauges.add_sample("defectray_station_model_info", 1, station=name, model_id=station.model_id)
        for status, image_count in station.statuses.items():
            gauges.add_sample("defectray_station_images", image_count, station=name, status=status)
        for decision, image_count in station.decisions.items():
            gauges.add_sample("defectray_station_decisions", image_count, station=name, decision=decision)
        for statistic, drift in station.drift.items():
            gauges.add_sample("defectray_station_drift", drift.drifted, station=name, statistic=statistic)
    registry = CollectorRegistry()
    registry.register(gauges)
    return generate_latest(registry)
