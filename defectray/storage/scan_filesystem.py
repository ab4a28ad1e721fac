"""pyarrow's native S3 filesystem, configured from boto3, for dataset scans.

A scan reads on Arrow's own threads. If those call into Python, a failed or abandoned scan can deadlock on the GIL.
"""

from urllib.parse import unquote, urlsplit

from botocore.httpsession import get_cert_path
from pyarrow import fs

from defectray.core.errors import InputError
from defectray.storage import s3
from defectray.storage.s3_client import get_client

_MAX_ATTEMPTS = 7
_DEFAULT_PORTS = {"http": 80, "https": 443}


def create_scan_filesystem(directory: str) -> fs.S3FileSystem:
    """Copy the settings of an actual boto3 request, which reflects redirects, FIPS and the addressing style.

    The credentials are not refreshed, so create a filesystem for each scan.
    """
    bucket, *segments = directory.removeprefix(s3.SCHEME).split("/")
    if {"", ".", ".."}.intersection(segments):
        raise InputError(f"Cannot query {directory}. Pass a location without `//`, `.` or `..` segments.")
    request_url, region = s3.get_route(directory)
    url = urlsplit(request_url)
    endpoint_path = url.path.removesuffix("/")
    is_path_style = endpoint_path.endswith(f"/{bucket}")
    if is_path_style:
        endpoint = url.netloc + endpoint_path.removesuffix(f"/{bucket}")
    else:
        endpoint = url.netloc.removeprefix(f"{bucket}.") + endpoint_path
    client = get_client()
    credentials = client._get_credentials().get_frozen_credentials()
    http_session = client._endpoint.http_session
    proxy_url = http_session._proxy_config.proxy_url_for(request_url)
    return fs.S3FileSystem(
        access_key=credentials.access_key,
        secret_key=credentials.secret_key,
        session_token=credentials.token,
        region=region,
        scheme=url.scheme,
        endpoint_override=endpoint,
        force_virtual_addressing=not is_path_style,
        tls_ca_file_path=get_cert_path(http_session._verify),
        proxy_options=_build_proxy_options(proxy_url) if proxy_url else None,
        connect_timeout=client.meta.config.connect_timeout,
        request_timeout=client.meta.config.read_timeout,
        retry_strategy=fs.AwsStandardS3RetryStrategy(_MAX_ATTEMPTS),
    )


def _build_proxy_options(proxy_url: str) -> dict[str, str | int | None]:
    url = urlsplit(proxy_url)
    return {
        "scheme": url.scheme,
        "host": url.hostname,
        "port": url.port or _DEFAULT_PORTS[url.scheme],
        "username": unquote(url.username or ""),
        "password": unquote(url.password or ""),
    }
