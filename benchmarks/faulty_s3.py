"""A loopback proxy for the S3 server at AWS_ENDPOINT_URL that injects throttling, errors and broken connections."""

import http.client
import os
import random
import threading
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

type ErrorResponse = tuple[int, str]  # HTTP status and S3 error code

_FAULTS = ("throttle", "error", "drop", "truncate")
_ERROR_RESPONSES = {"throttle": (503, "SlowDown"), "error": (500, "InternalError")}


class FaultyS3(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, fault_rate: float) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.fault_rate = fault_rate
        self.error_responses: dict[str, ErrorResponse] = {}  # by substring of a GET request's path
        self.fault_counts: Counter[str] = Counter()  # by fault name
        self.fetched_paths: list[str] = []  # paths of the forwarded GET requests
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.upstream_address = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
        self._rng = random.Random(0)

    def sample_fault(self) -> str | None:
        if self._rng.random() >= self.fault_rate:
            return None
        fault = self._rng.choice(_FAULTS)
        self.fault_counts[fault] += 1
        return fault

    def handle_error(self, request: object, client_address: object) -> None:
        """Suppress tracebacks, because clients are deliberately killed during requests."""


@contextmanager
def run_faulty_s3_proxy(fault_rate: float = 0.0) -> Generator[FaultyS3]:
    """Run a proxy that injects a random fault into the fraction `fault_rate` of the requests."""
    with FaultyS3(fault_rate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FaultyS3

    def setup(self) -> None:
        super().setup()
        self._upstream = http.client.HTTPConnection(self.server.upstream_address)

    def _handle_request(self) -> None:
        content_length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(content_length)
        if len(body) < content_length:
            self.close_connection = True
            return
        if self.command == "GET":
            for substring, error_response in self.server.error_responses.items():
                if substring in unquote(self.path):
                    self._send_s3_error(*error_response)
                    return
        fault = self.server.sample_fault()
        if fault in _ERROR_RESPONSES:
            self._send_s3_error(*_ERROR_RESPONSES[fault])
        else:
            self._forward_request(body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle_request

    def _forward_request(self, request_body: bytes, fault: str | None) -> None:
        # The Host header is forwarded unchanged, because the signature covers it.
        self._upstream.request(self.command, self.path, request_body, dict(self.headers))
        response = self._upstream.getresponse()
        body = response.read()
        if self.command == "GET":
            self.server.fetched_paths.append(unquote(self.path))
        self.close_connection = fault is not None
        if fault == "drop":  # the server has applied the request, but the client gets no response
            return
        headers = {"Content-Length": str(len(body))}
        headers |= {name.title(): value for name, value in response.getheaders() if name.lower() != "transfer-encoding"}
        if fault == "truncate":
            body = body[: len(body) // 2]
        self._write_response(response.status, headers, body)

    def _send_s3_error(self, status: int, code: str) -> None:
        body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
        self._write_response(status, {"Content-Length": str(len(body))}, b"" if self.command == "HEAD" else body)

    def _write_response(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Disable the access log."""
