"""An in-memory S3 server on loopback, with the behavior that moto and SeaweedFS lack: policies, TLS and corruption.

It also serves STS's AssumeRole, and accepts the absolute URLs that a client sends to a proxy.
"""

import base64
import datetime
import ipaddress
import re
import ssl
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from awscrt import checksums
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

ERROR_MESSAGE = "the server's explanation"
TEMPORARY_KEY_ID = "TEMPORARYKEYID00"
_CHECKSUM_FUNCTIONS = {
    "crc32": lambda data: zlib.crc32(data).to_bytes(4),
    "crc32c": lambda data: checksums.crc32c(data).to_bytes(4),
    "crc64nvme": lambda data: checksums.crc64nvme(data).to_bytes(8),
}
_CREDENTIALS_XML = (
    f"<Credentials><AccessKeyId>{TEMPORARY_KEY_ID}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>"
    "<SessionToken>token</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
)


class FakeS3(ThreadingHTTPServer):
    def __init__(self, certificate_path):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoint = f"{'https' if certificate_path else 'http'}://127.0.0.1:{self.server_port}"
        if certificate_path:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate_path)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.reset()

    def reset(self):
        self.objects = {}  # by key; all buckets share them
        self.allowed_prefix = ""  # like an IAM policy for `PREFIX*`
        self.errors_by_key = {}  # the HTTP status and the S3 error code
        self.body_filter = None  # alters a body after its headers are computed
        self.checksum_algorithm = "crc32"
        self.last_modified = "2027-01-01T00:00:00.000Z"
        self.listed_prefixes = []
        self.request_headers = []

    def handle_error(self, request, client_address):
        """Suppress tracebacks, because clients close connections during responses."""


@contextmanager
def run_fake_s3(certificate_path=None):
    with FakeS3(certificate_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def write_certificate(path):
    """Write a self-signed certificate for 127.0.0.1 and its key. The file is also the client's CA bundle."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Private CA")])
    now = datetime.datetime.now(datetime.UTC)
    one_day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - one_day, now + one_day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    key_text = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(encoding) + key_text)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _handle_request(self):
        body = self._read_body()
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        host = self.headers["Host"]
        bucket_and_key = f"/{host.partition('.')[0]}{url.path}" if ".localhost" in host else url.path
        bucket, _, key = unquote(bucket_and_key)[1:].partition("/")
        if self.command == "POST":
            result = f"<AssumeRoleResult>{_CREDENTIALS_XML}</AssumeRoleResult>"
            return self._send(200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode())
        if "session" in query:
            return self._send(200, f"<CreateSessionResult>{_CREDENTIALS_XML}</CreateSessionResult>".encode())
        self.server.request_headers.append(self.headers)
        if not (key or query.get("prefix", "")).startswith(self.server.allowed_prefix):
            return self._send_error(403, "AccessDenied")
        if key in self.server.errors_by_key:
            return self._send_error(*self.server.errors_by_key[key])
        if not key:
            return self._send_listing(bucket, query)
        if self.command == "GET":
            return self._send_object(key)
        if self.command == "PUT":
            self.server.objects[key] = body
        else:
            self.server.objects.pop(key, None)
        return self._send(200, b"")

    do_GET = do_PUT = do_POST = do_DELETE = _handle_request

    def _read_body(self):
        if "x-amz-decoded-content-length" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # Over TLS, boto3 sends one aws-chunked chunk and a checksum trailer, inside HTTP's chunked encoding.
        encoded = b""
        while chunk_size := int(self.rfile.readline(), 16):
            encoded += self.rfile.read(chunk_size + 2)[:-2]
        self.rfile.readline()
        return encoded.partition(b"\r\n")[2][: int(self.headers["x-amz-decoded-content-length"])]

    def _send_object(self, key):
        data = self.server.objects.get(key)
        if data is None:  # only a caller who may list the whole bucket learns that a key is missing
            error = (403, "AccessDenied") if self.server.allowed_prefix else (404, "NoSuchKey")
            return self._send_error(*error)
        headers = {}
        algorithm = self.server.checksum_algorithm
        if algorithm and self.headers["x-amz-checksum-mode"] == "ENABLED":
            headers[f"x-amz-checksum-{algorithm}"] = base64.b64encode(_CHECKSUM_FUNCTIONS[algorithm](data)).decode()
        if "Range" not in self.headers:
            return self._send(200, data, headers, self.server.body_filter)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= len(data):
            return self._send_error(416, "InvalidRange")
        return self._send(206, data[first : last + 1], headers, self.server.body_filter)

    def _send_listing(self, bucket, query):
        prefix = query.get("prefix", "")
        self.server.listed_prefixes.append(prefix)
        if bucket.endswith("--x-s3") and (prefix.rpartition("/")[2] or "start-after" in query):
            return self._send_error(400, "InvalidRequest")
        elements = {}
        for key, data in sorted(self.server.objects.items()):
            if not key.startswith(prefix) or key <= query.get("start-after", ""):
                continue
            if "delimiter" in query and "/" in key[len(prefix) :]:
                directory = key[: key.index("/", len(prefix)) + 1]
                elements[directory] = f"<CommonPrefixes><Prefix>{escape(directory)}</Prefix></CommonPrefixes>"
            else:
                elements[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size><ETag>{zlib.crc32(data)}</ETag>"
                    f"<LastModified>{self.server.last_modified}</LastModified></Contents>"
                )
        listing = f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(elements.values())}</ListBucketResult>"
        return self._send(200, listing.encode())

    def _send_error(self, status, code):
        self._send(status, f"<Error><Code>{code}</Code><Message>{ERROR_MESSAGE}</Message></Error>".encode())

    def _send(self, status, body, headers=None, body_filter=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        sent_body = body_filter(body) if body_filter else body
        self.close_connection = len(sent_body) < len(body)
        self.wfile.write(sent_body)
