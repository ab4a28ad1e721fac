import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from defectray import InputError
from defectray.core.errors import StorageOutageError
from defectray.models.pretrained import DEFAULT_BACKBONE, MEMORY_BACKBONE, download_weights, read_pretrained_weights


def test_weights_are_read_from_a_named_directory(tmp_path):
    with pytest.raises(InputError, match="defectray weights"):
        read_pretrained_weights(DEFAULT_BACKBONE, tmp_path)
    download_weights(tmp_path)
    assert read_pretrained_weights(DEFAULT_BACKBONE, tmp_path) == read_pretrained_weights(DEFAULT_BACKBONE, None)


def test_download_timeout_is_bounded_whatever_the_environment_sets(tmp_path, monkeypatch):
    def download(*args, **kwargs):
        (tmp_path / "weights").write_text(str(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT))
        return str(tmp_path / "weights")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert read_pretrained_weights("not-cached", None) == b"300"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local hub with an empty cache. It records each request, and answers with `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append((self.path, self.headers["User-Agent"]))
            self.send_error(server.status)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.status = 404
        download = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)  # as after `import timm`
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("backbone", [DEFAULT_BACKBONE, MEMORY_BACKBONE])
def test_default_weights_are_requested_by_commit_and_without_telemetry(backbone, hub):
    with pytest.raises(InputError, match=r"404.*Check the name") as error_info:
        read_pretrained_weights(backbone, None)
    assert not isinstance(error_info.value, StorageOutageError)
    path, user_agent = hub.requests[-1]
    assert re.fullmatch(rf"/timm/{backbone}/resolve/[0-9a-f]{{40}}/model.safetensors", path)
    assert "torch/" not in user_agent


def test_an_unreachable_hub_is_an_outage_that_names_its_cause(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry delays
    hub.shutdown()
    hub.server_close()
    with pytest.raises(StorageOutageError, match="Connection refused"):
        read_pretrained_weights(DEFAULT_BACKBONE, None)
