"""The boto3 client behind every S3 request, so that one configuration applies to all of them."""

import os
import threading
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from defectray.core.errors import InputError
from defectray.storage.direct_reader import DirectReader

if TYPE_CHECKING:
    from botocore.awsrequest import AWSResponse
    from botocore.client import BaseClient

MAX_CONNECTIONS = 16
# Workers take these from the driver where they are unset. Never credentials, or paths on the driver's disk.
FORWARDED_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_DEFAULT_REGION")
_CLIENT_VARIABLES = (
    *FORWARDED_VARIABLES,
    "AWS_PROFILE",
    "AWS_CONFIG_FILE",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_CA_BUNDLE",
)
_CLIENT_LOCK = threading.Lock()  # without it, concurrent threads each create a client on a cache miss


def get_client(fail_fast: bool = False) -> BaseClient:
    environment = tuple(os.environ.get(name) for name in _CLIENT_VARIABLES)
    with _CLIENT_LOCK:
        return _create_client(fail_fast, environment, os.getpid())


@cache
def _create_client(fail_fast: bool, environment: tuple[str | None, ...], process_id: int) -> BaseClient:
    """Create a boto3 client. `environment` and `process_id` are only cache keys.

    They give a new client after a change of endpoint or credentials, and after a fork, so that a child process
    shares no connection with its parent.
    """
    import boto3
    from botocore.config import Config

    config = Config(
        max_pool_connections=MAX_CONNECTIONS,
        connect_timeout=2 if fail_fast else 10,
        read_timeout=5 if fail_fast else 60,
        retries={"mode": "standard", "total_max_attempts": 3},
    )
    try:
        session = boto3.session.Session()
        client = session.client("s3", config=config)
    except ValueError as error:
        raise InputError(f"{error}. Set AWS_ENDPOINT_URL to a URL such as http://host:9000.") from None
    client.meta.events.register("before-parse.s3.ListObjectsV2", _parse_contents)
    client.meta.events.register("after-call.s3.ListObjectsV2", _add_route)
    client.direct_reader = DirectReader(client, session.get_credentials())
    return client


def _add_route(http_response: AWSResponse, parsed: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    parsed["RequestUrl"] = http_response.url
    parsed["SigningRegion"] = context.get("signing", {}).get("region", context["client_region"])


def _parse_contents(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object) -> None:
    """Parse and remove a listing's `Contents`, because botocore's generic parser would dominate an incremental run."""
    if response_dict["status_code"] != 200:
        return
    listing = ElementTree.fromstring(response_dict["body"])
    namespace = listing.tag[: listing.tag.find("}") + 1]
    contents_tag = namespace + "Contents"
    key_tag = namespace + "Key"
    size_tag = namespace + "Size"
    modified_tag = namespace + "LastModified"
    etag_tag = namespace + "ETag"
    customized_response_dict["Contents"] = [
        {
            "Key": element.findtext(key_tag),
            "Size": int(element.findtext(size_tag, "0")),
            "LastModified": _parse_timestamp(element.findtext(modified_tag, "")),
            "ETag": element.findtext(etag_tag, ""),
        }
        for element in listing.findall(contents_tag)
    ]
    listing[:] = [element for element in listing if element.tag != contents_tag]
    response_dict["body"] = ElementTree.tostring(listing)


def _parse_timestamp(text: str) -> float:
    """Return seconds since the epoch, or 0 for a year that `datetime` cannot hold."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return 0.0
