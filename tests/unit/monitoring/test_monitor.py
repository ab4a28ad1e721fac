"""The webhook, against a loopback server, and the Prometheus metrics file."""

import json
import logging
import threading
import time
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

import defectray
from defectray import storage
from defectray.core.errors import InputError
from defectray.core.progress import log
from defectray.evaluation.drift import Drift
from defectray.monitoring import webhook
from defectray.monitoring.monitor import monitor_run
from defectray.monitoring.outcome import StationOutcome
from defectray.result_store import layout
from store_helpers import start_run

TOKEN = "t0ken-in-the-url"
FAILED_STATION = StationOutcome("top", errors=["The model is damaged."])


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.payloads.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        response = self.server.responses.pop(0) if self.server.responses else 200
        if response == "slow":
            with suppress(OSError):
                while not self.server.stop_event.wait(0.02):
                    self.wfile.write(b"H")
        elif response == "malformed":
            self.wfile.write(f"{self.path}\r\n".encode())
        else:
            self.send_response(response, self.path)
            self.send_header("Location", self.path)
            self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.payloads = []
        server.responses = []
        server.stop_event = threading.Event()
        monkeypatch.setenv("WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/{TOKEN}\n")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(webhook, "_RETRY_DELAYS_SECONDS", (0, 0))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.stop_event.set()
        server.shutdown()


def monitor_directory(directory):
    return monitor_run(str(directory), webhook_url_env="WEBHOOK_URL", metrics_file=str(directory / "run.prom"))


def publish_outcomes(directory, *stations, **keywords):
    with monitor_directory(directory) as monitor:
        return monitor.publish(stations, **keywords)


def read_metrics(directory):
    """Return each value by metric name and the values of its labels other than `results`, sorted by label name."""
    values = {}
    for family in text_string_to_metric_families((directory / "run.prom").read_text(encoding="utf-8")):
        for sample in family.samples:
            assert sample.labels.pop("results") == str(directory)
            label_values = [value for _, value in sorted(sample.labels.items())]
            values[sample.name.removeprefix("defectray_"), *label_values] = sample.value
    return values


def test_a_normal_run_writes_metrics_and_sends_nothing(server, tmp_path):
    name = 'top "1"\\n\n\u5de5'
    station = StationOutcome(
        name,
        model_id="0123",
        statuses={"ok": 9, "corrupt": 1},
        decisions={"pass": 8, "reject": 1},
        drift={"score": Drift(0, 0, 1, drifted=False)},
    )
    assert publish_outcomes(tmp_path, station) == []
    assert server.payloads == []
    metrics = read_metrics(tmp_path)
    assert metrics.pop(("run_end_timestamp_seconds",)) == pytest.approx(time.time(), abs=60)
    assert metrics.pop(("run_duration_seconds",)) >= 0
    assert metrics == {
        ("run_success",): 1,
        ("notification_failed",): 0,
        ("station_success", name): 1,
        ("station_reject_jump", name): 0,
        ("station_model_info", "0123", name): 1,
        ("station_images", name, "ok"): 9,
        ("station_images", name, "corrupt"): 1,
        ("station_decisions", "pass", name): 8,
        ("station_decisions", "reject", name): 1,
        ("station_drift", name, "score"): 0,
    }
    assert [path.name for path in tmp_path.iterdir()] == ["run.prom"]


def test_drift_and_a_reject_jump_are_sent_in_one_message(server, tmp_path):
    earlier_run = start_run(str(tmp_path), "model", station="top")
    storage.write(layout.get_summary_location(str(tmp_path), earlier_run), b'{"decisions": {"pass": 99, "reject": 1}}')
    top = StationOutcome("top", decisions={"pass": 50, "reject": 50})
    side = StationOutcome("side", drift={"brightness": Drift(100, 50, 3, drifted=True)})
    warnings = publish_outcomes(tmp_path, top, side, report="/report/index.html")
    (payload,) = server.payloads
    title, report_line, jump_line, drift_line = payload["text"].splitlines()
    assert (title, report_line) == (f"defectray run needs attention: {tmp_path}", "Report: /report/index.html")
    assert jump_line.startswith("Station top: The reject rate jumped to 50%")
    assert drift_line.startswith("Station side: Drift: the median brightness is 50")
    assert warnings == [jump_line]
    metrics = read_metrics(tmp_path)
    assert metrics["run_success",] == metrics["station_reject_jump", "top"] == 1
    assert metrics["station_drift", "side", "brightness"] == 1


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [(InputError("No images."), "No images."), (KeyError("x"), "KeyError: 'x'"), (SystemExit(143), "exit status 143")],
)
def test_an_exception_is_sent_and_propagates(error, expected_text, server, tmp_path):
    with pytest.raises(type(error)), monitor_directory(tmp_path):
        raise error
    (payload,) = server.payloads
    assert payload["text"].startswith("defectray run failed")
    assert expected_text in payload["text"]
    assert read_metrics(tmp_path)["run_success",] == 0


def test_user_text_adds_no_markup_mention_or_line():
    payload = webhook.build_payload(["<!channel> <@U1> <http://a|b> R&D *x*\n@here a@b \udcff"])
    assert payload["text"] == "&lt;!channel&gt; &lt;@U1&gt; &lt;http://a|b&gt; R&amp;D *x* @\u200bhere a@b \\udcff"
    assert (payload["mrkdwn"], payload["parse"]) == (False, "none")


def test_a_long_message_stays_within_the_slack_limit():
    text = webhook.build_payload(["&" * 10_000] * 100)["text"]
    assert len(text) < 40_000
    assert text.endswith("&amp;\u2026\n86 more lines are in the log.")


def test_a_transient_failure_is_retried(server, tmp_path):
    server.responses = [429, 503]
    assert publish_outcomes(tmp_path, FAILED_STATION) == []
    assert len(server.payloads) == 3
    assert "Station top: The model is damaged." in server.payloads[-1]["text"]


@pytest.mark.parametrize(
    ("responses", "expected_cause"),
    [([404], "HTTP status 404"), ([302], "HTTP status 302"), ([500] * 3, "500"), (["malformed"] * 3, "BadStatusLine")],
)
def test_a_failed_delivery_is_a_warning_without_the_url(
    responses, expected_cause, server, tmp_path, caplog, monkeypatch
):
    server.responses = list(responses)
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.DEBUG)
    (warning,) = publish_outcomes(tmp_path, FAILED_STATION)
    assert expected_cause in warning
    assert warning in caplog.text
    assert len(server.payloads) == len(responses)
    assert TOKEN not in caplog.text + (tmp_path / "run.prom").read_text()
    assert read_metrics(tmp_path)["notification_failed",] == 1


def test_delivery_times_out_on_an_endless_response(server, tmp_path, monkeypatch):
    server.responses = ["slow"]
    monkeypatch.setattr(webhook, "_DELIVERY_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(webhook, "_RETRY_DELAYS_SECONDS", ())
    (warning,) = publish_outcomes(tmp_path, FAILED_STATION)
    assert "timeout after 0.2 s" in warning


@pytest.mark.parametrize(
    ("variable_name", "value", "expected_text"),
    [
        ("WEBHOOK_URL", "", "WEBHOOK_URL is not set"),
        ("WEBHOOK_URL", f"file:///{TOKEN}", "is not an http"),
        ("WEBHOOK_URL", f"http://127.0.0.1/ {TOKEN}", "is not an http"),
        (f"http://127.0.0.1/{TOKEN}", "", "must be the name of an environment variable"),
    ],
)
def test_an_invalid_url_is_refused_without_its_value(variable_name, value, expected_text, tmp_path, monkeypatch):
    monkeypatch.setenv("WEBHOOK_URL", value)
    monitor = monitor_run(str(tmp_path), webhook_url_env=variable_name, metrics_file=str(tmp_path / "run.prom"))
    with pytest.raises(InputError, match=expected_text) as error_info, monitor:
        pytest.fail("The run started.")
    assert TOKEN not in "".join(traceback.format_exception(error_info.value))
    assert read_metrics(tmp_path)["run_success",] == 0


def test_storage_failures_do_not_prevent_the_message(server, tmp_path):
    (tmp_path / "run.prom").mkdir()
    storage.write(f"{tmp_path}/_runs/damaged.json", b"{")
    history_warning, metrics_warning = publish_outcomes(
        tmp_path, StationOutcome("top", decisions={"reject": 1}), errors=["Two stations match an image."]
    )
    assert "not compared" in history_warning
    assert "not written" in metrics_warning
    assert "Two stations match an image." in server.payloads[0]["text"]


def test_metrics_replace_only_a_prom_file(tmp_path):
    with pytest.raises(InputError, match=r"\.prom"), monitor_run(str(tmp_path), metrics_file=f"{tmp_path}/plant.yaml"):
        pytest.fail("The run started.")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("stations: []", "stations: List should have at least 1"),
        ("stations: [{name: a, glob: *.png, model: m}]", "is not valid YAML"),
        ("stations: [{name: a, glob: ../a, model: m}]", "stations[0].glob"),
        ("stations: [{name: a, glob: a, model: m}]\nmetrics: run.txt", "metrics cannot be"),
    ],
)
def test_an_invalid_inspection_file_is_sent(server, tmp_path, text, expected_message):
    inspection = tmp_path / "inspection.yaml"
    notify = "# notify: {webhook_url_env: OLD_URL}\nnotify:\n  webhook_url_env: 'WEBHOOK_URL'"
    inspection.write_text(f"archive: archive\nresults: results\n{text}\n{notify}")

    for dry_run in (True, False):
        with pytest.raises(InputError):
            defectray.run(inspection, dry_run=dry_run)

    (payload,) = server.payloads
    assert expected_message in payload["text"]
