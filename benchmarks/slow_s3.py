"""A low-overhead loopback TCP proxy that adds latency to every request to the S3 server at AWS_ENDPOINT_URL."""

import asyncio
import os
import threading
from collections.abc import Generator
from contextlib import contextmanager, suppress
from unittest.mock import patch
from urllib.parse import urlsplit

_READ_SIZE_BYTES = 1 << 20


@contextmanager
def add_s3_latency(latency_seconds: float) -> Generator[None]:
    """Point AWS_ENDPOINT_URL at the proxy for the duration of the context."""
    upstream = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    loop = asyncio.new_event_loop()

    async def handle_connection(client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        server_reader, server_writer = await asyncio.open_connection(upstream.hostname, upstream.port)
        await asyncio.gather(
            _forward_stream(client_reader, server_writer, latency_seconds),
            _forward_stream(server_reader, client_writer, 0),
        )

    server = loop.run_until_complete(asyncio.start_server(handle_connection, "127.0.0.1", 0))
    port = server.sockets[0].getsockname()[1]
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        with patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}"):
            yield
    finally:
        loop.call_soon_threadsafe(server.close)


async def _forward_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_seconds: float) -> None:
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while data := await reader.read(_READ_SIZE_BYTES):
            if delay_seconds:
                loop.call_later(delay_seconds, writer.write, data)
            else:
                writer.write(data)
    loop.call_later(delay_seconds, writer.close)
