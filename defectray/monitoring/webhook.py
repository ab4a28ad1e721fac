"""Post a message to a Slack-compatible incoming webhook.

The URL is a credential. This module uses `urllib`, because `urllib3` and `httpx` log request URLs, and it reports
only status codes and exception types, because exception messages and response bodies can contain the URL.
"""

import html
import json
import os
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from http import HTTPStatus
from queue import Empty, SimpleQueue

from defectray.core.errors import InputError

_DELIVERY_TIMEOUT_SECONDS = 20.0  # for all attempts together
_SOCKET_TIMEOUT_SECONDS = 5.0
_RETRY_DELAYS_SECONDS = (1.0, 3.0)
# Even if every character is escaped, a message stays below Slack's limit of 40,000 characters.
_MAX_LINE_COUNT = 15
_MAX_LINE_LENGTH = 400
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HTTP_URL = re.compile(r"https?://(?!/)[!-~]+")
_BROADCAST_MENTION = re.compile(r"@(?=(?:all|channel|everyone|here)\b)", re.IGNORECASE)


class Webhook:
    def __init__(self, variable_name: str) -> None:
        """Read the URL from the environment variable `variable_name`."""
        if not _VARIABLE_NAME.fullmatch(variable_name):
            raise InputError(
                "notify.webhook_url_env must be the name of an environment variable, such as SLACK_URL. "
                "Set that variable to the URL."
            )
        self._url = os.environ.get(variable_name, "").strip()
        if not _HTTP_URL.fullmatch(self._url):
            fault = "is not an http:// or https:// URL" if self._url else "is not set"
            raise InputError(
                f"The environment variable {variable_name} {fault}. Set it to the webhook's URL, or remove `notify`."
            )

    def send_message(self, lines: Sequence[str]) -> str | None:
        """Return None on success, or the cause of the failure."""
        body = json.dumps(build_payload(lines)).encode()
        results: SimpleQueue[str | None] = SimpleQueue()
        # A socket timeout bounds neither name resolution nor a response that arrives byte by byte.
        threading.Thread(target=lambda: results.put(self._post_with_retries(body)), daemon=True).start()
        try:
            return results.get(timeout=_DELIVERY_TIMEOUT_SECONDS)
        except Empty:
            return f"timeout after {_DELIVERY_TIMEOUT_SECONDS:g} s"

    def _post_with_retries(self, body: bytes) -> str | None:
        failure = None
        for delay in (0, *_RETRY_DELAYS_SECONDS):
            time.sleep(delay)
            try:
                request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
                urllib.request.build_opener(_NoRedirectHandler).open(request, timeout=_SOCKET_TIMEOUT_SECONDS).close()
                return None
            except urllib.error.HTTPError as error:
                error.close()
                failure = f"HTTP status {error.code}"
                if error.code != HTTPStatus.TOO_MANY_REQUESTS and error.code < HTTPStatus.INTERNAL_SERVER_ERROR:
                    break
            except Exception as error:
                failure = type(error.__context__ or error).__name__  # `URLError` wraps the socket's exception
        return failure


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """The default handler repeats a POST as a GET without the message, and reports success."""

    def redirect_request(self, *arguments: object, **keywords: object) -> None:
        return None


def build_payload(lines: Sequence[str]) -> dict[str, str | bool]:
    """Build a plain-text message: no line can add formatting, a link, a mention or another line."""
    if len(lines) > _MAX_LINE_COUNT:
        lines = [*lines[: _MAX_LINE_COUNT - 1], f"{len(lines) - _MAX_LINE_COUNT + 1:,} more lines are in the log."]
    return {
        "text": "\n".join(map(_escape_line, lines)),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _escape_line(line: str) -> str:
    line = " ".join(line.splitlines()).encode(errors="backslashreplace").decode()
    if len(line) > _MAX_LINE_LENGTH:
        line = line[: _MAX_LINE_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"
    # Slack's control characters are &, < and >. Compatible servers also expand a bare @channel.
    return _BROADCAST_MENTION.sub("@\N{ZERO WIDTH SPACE}", html.escape(line, quote=False))
