"""The `StorageBackend` for Amazon S3 and S3-compatible servers."""

import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

from defectray.core.errors import StorageOutageError
from defectray.storage.backend import build_missing_file_error
from defectray.storage.entry import FileEntry, ListingPage
from defectray.storage.s3_client import get_client
from defectray.storage.s3_errors import get_error_code, get_http_status, is_certificate_error
from defectray.storage.s3_errors import translate_error as translate_error

SCHEME = "s3://"
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")  # the bucket, and its access points
_PAGE_SIZE = 1000
_PROBE_PAGE_SIZE = 20
_MAX_SINGLE_PUT_BYTES = 64 << 20
_MAX_ATTEMPTS = 7
_MAX_READ_ATTEMPTS = 4  # fewer, because the next run retries an image that could not be read
_INITIAL_BACKOFF_SECONDS = 0.25


def read(location: str) -> bytes:
    """Verifies the length, and the checksum if the store has one."""
    data = get_client().direct_reader.read(*_parse_url(location))
    if data is not None:
        return data
    return _call_with_backoff(lambda: _get_object(location)["Body"].read(), location, _MAX_READ_ATTEMPTS)


def read_if_small(location: str, max_size: int) -> tuple[int, bytes | None]:
    """Return the object's size, and its content if that is at most `max_size` bytes."""

    def fetch_object() -> tuple[int, bytes | None]:
        response = _get_object(location)
        size = response["ContentLength"]
        with closing(response["Body"]) as body:
            return size, body.read() if size <= max_size else None

    return _call_with_backoff(fetch_object, location)


def read_range(location: str, offset: int, length: int) -> bytes:
    from botocore.exceptions import IncompleteReadError

    def fetch_range() -> bytes:
        response = _get_object(location, Range=f"bytes={offset}-{offset + length - 1}")
        with closing(response["Body"]) as body:
            # Reading by length skips the checksum, which some servers compute over the whole object.
            data: bytes = body.read(length)
        if not len(data) == response["ContentLength"] == length:
            raise IncompleteReadError(actual_bytes=len(data), expected_bytes=length)
        return data

    return _call_with_backoff(fetch_range, location)


@contextmanager
def open_atomic(location: str, durable: bool) -> Iterator[IO[bytes]]:
    """`durable` is ignored, because a completed upload is always durable."""
    from boto3.s3.transfer import TransferConfig

    bucket, key = _parse_url(location)
    with tempfile.SpooledTemporaryFile(_MAX_SINGLE_PUT_BYTES) as buffer:
        yield buffer
        size = buffer.tell()
        buffer.seek(0)
        if size <= _MAX_SINGLE_PUT_BYTES:
            _call_with_backoff(partial(get_client().put_object, Bucket=bucket, Key=key, Body=buffer.read()), location)
        else:
            # The CRT transfer client, which boto3 selects on some instance types, has a separate configuration.
            config = TransferConfig(preferred_transfer_client="classic")
            get_client().upload_fileobj(buffer, Bucket=bucket, Key=key, Config=config)


def is_file(location: str, fail_fast: bool = True) -> bool:
    from botocore.exceptions import ClientError

    _, key = _parse_url(location)
    try:
        if not key:  # a bucket is not a file, but the request reports one that is missing or unreachable
            _send_probe("list_objects_v2", location, fail_fast, MaxKeys=1)
            return False
        # HeadObject returns no error code, and a prefix-scoped policy refuses to list a prefix without its slash.
        _send_probe("get_object", location, fail_fast, Key=key, Range="bytes=0-0")["Body"].close()
    except ClientError as error:
        code = get_error_code(error)
        if code in ("InvalidRange", "InvalidObjectState"):  # an empty object, or one in cold storage
            return True
        if code == "NoSuchKey":
            return False
        is_listed = _is_listed(location) if key and code == "AccessDenied" else None
        if is_listed is None:
            raise
        return is_listed
    return True


def list_level(prefix: str) -> Iterator[ListingPage]:
    bucket, _ = _parse_url(prefix)
    if not bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES):
        yield from _list_pages(prefix, Delimiter="/")
        return
    # A directory bucket accepts only prefixes that end in a slash.
    for page in _list_pages(_get_directory_prefix(prefix), Delimiter="/"):
        files = [entry for entry in page.files if entry.path.startswith(prefix)]
        yield ListingPage(files, [directory for directory in page.directories if directory.startswith(prefix)])


def list_subtree(prefix: str) -> Iterator[ListingPage]:
    # SeaweedFS omits deeply nested keys when the prefix ends inside a path segment, so list those by level.
    return _list_pages(prefix) if prefix.endswith("/") else list_level(prefix)


def remove_files(locations: Iterable[str]) -> None:
    for location in locations:
        bucket, key = _parse_url(location)
        _call_with_backoff(partial(get_client().delete_object, Bucket=bucket, Key=key), location)


def remove_directory(location: str) -> None:
    remove_files([entry.path for page in list_subtree(f"{location}/") for entry in page.files])


def get_route(directory: str) -> tuple[str, str]:
    """Return the URL and the signing region with which boto3 lists `directory`."""
    _, key = _parse_url(f"{directory}/")
    response = _send_probe("list_objects_v2", directory, fail_fast=False, Prefix=key, MaxKeys=1)
    return response["RequestUrl"], response["SigningRegion"]


def _get_object(location: str, **parameters: str) -> dict[str, Any]:
    from botocore.exceptions import ClientError

    bucket, key = _parse_url(location)
    try:
        response: dict[str, Any] = get_client().get_object(Bucket=bucket, Key=key, **parameters)
    except ClientError as error:
        if get_error_code(error) == "AccessDenied" and _find_key(location) is False:
            raise build_missing_file_error(location) from error
        raise
    return response


def _send_probe(operation_name: str, location: str, fail_fast: bool, **parameters: str | int) -> Any:
    """With `fail_fast`, an unreachable endpoint fails within seconds. One that responds with an error is retried."""
    from botocore.exceptions import ClientError

    bucket, _ = _parse_url(location)
    if fail_fast:
        try:
            return getattr(get_client(fail_fast=True), operation_name)(Bucket=bucket, **parameters)
        except ClientError as error:
            if not _is_transient(error, location):
                raise
    return _call_with_backoff(partial(getattr(get_client(), operation_name), Bucket=bucket, **parameters), location)


def _is_listed(location: str) -> bool | None:
    """Decide from listings whether a key exists, after a 403 for it. Return None if they are denied too."""
    from botocore.exceptions import ClientError

    is_found = _find_key(location)
    if is_found is not None:
        return is_found
    try:
        # A policy for `archive/*` allows neither the key `archive` nor a listing of its parent.
        next(_list_pages(f"{location}/", MaxKeys=1))
    except ClientError as error:
        if get_http_status(error) == 403:
            return None
        raise
    return False


def _find_key(location: str) -> bool | None:
    """Return whether the listing of its directory contains `location`, or None if that listing is denied.

    S3 answers 403 instead of 404 for a missing key, unless the caller may list the whole bucket.
    """
    from botocore.exceptions import ClientError

    bucket, key = _parse_url(location)
    if bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES):  # it grants access per bucket, and does not support `StartAfter`
        return None
    pages = _list_pages(_get_directory_prefix(location), Delimiter="/", StartAfter=key[:-1], MaxKeys=_PROBE_PAGE_SIZE)
    try:
        next_path = next((entry.path for page in pages for entry in page.files if entry.path >= location), None)
    except ClientError as error:
        if get_http_status(error) == 403:
            return None
        raise
    return next_path == location


def _list_pages(prefix: str, **parameters: str | int) -> Iterator[ListingPage]:
    bucket, key_prefix = _parse_url(prefix)
    bucket_url = f"{SCHEME}{bucket}/"
    request = {"Bucket": bucket, "Prefix": key_prefix, "MaxKeys": _PAGE_SIZE, **parameters}
    cursor: dict[str, str] = {}
    while True:
        response = _call_with_backoff(partial(get_client().list_objects_v2, **(request | cursor)), prefix)
        objects = response.get("Contents", [])
        common_prefixes = [item["Prefix"] for item in response.get("CommonPrefixes", [])]
        files = [
            FileEntry(bucket_url + item["Key"], item["Size"], item["LastModified"], item["ETag"].strip('"'))
            for item in objects
            if not item["Key"].endswith("/")
        ]
        yield ListingPage(files, [bucket_url + common_prefix for common_prefix in common_prefixes])
        if not response["IsTruncated"]:
            return
        last_keys = [item["Key"] for item in objects[-1:]] + common_prefixes[-1:]
        cursor = _get_next_cursor(response["NextContinuationToken"], last_keys)


def _get_next_cursor(continuation_token: str, last_keys: list[str]) -> dict[str, str]:
    """Return the request parameters that select the next page.

    SeaweedFS derives its token from the page's last key. Version 4.09 puts the wrong directory in that token, which
    truncates the listing, so such tokens are replaced with `StartAfter`.
    """
    for key in last_keys:
        if PurePosixPath(key).name == PurePosixPath(continuation_token).name:
            return {"StartAfter": key}
    return {"ContinuationToken": continuation_token}


def _call_with_backoff[T](operation: Callable[[], T], location: str, max_attempts: int = _MAX_ATTEMPTS) -> T:
    """Retry transient errors. boto3's retries do not cover a truncated body, and stop when its retry quota is spent."""
    for attempt in range(max_attempts - 1):
        try:
            return operation()
        except Exception as error:
            if not _is_transient(error, location):
                raise
        time.sleep(_INITIAL_BACKOFF_SECONDS * 2**attempt * random.uniform(0.5, 1.5))
    return operation()


def _is_transient(error: Exception, location: str) -> bool:
    return isinstance(translate_error(error, location), StorageOutageError) and not is_certificate_error(error)


def _get_directory_prefix(location: str) -> str:
    return location[: location.rindex("/") + 1]


def _parse_url(location: str) -> tuple[str, str]:
    """Return the bucket and the key."""
    bucket, _, key = location.removeprefix(SCHEME).partition("/")
    return bucket, key
