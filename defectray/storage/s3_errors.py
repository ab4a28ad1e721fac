"""Classify boto3's exceptions as outages or as errors that the user can fix, and keep their messages."""

from typing import TYPE_CHECKING
from xml.etree import ElementTree

from defectray.core.errors import StorageError, StorageOutageError
from defectray.storage.backend import build_missing_file_error
from defectray.storage.s3_client import get_client

if TYPE_CHECKING:
    from botocore.exceptions import BotoCoreError, ClientError

_CREDENTIAL_ERROR_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"}
_CREDENTIAL_SOURCES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the AWS profile"
# Transient failures that have a 4xx status: timeouts, throttling, and an upload that was corrupted in transit.
_TRANSIENT_HTTP_STATUSES = {408, 409, 429}
_TRANSIENT_ERROR_CODES = {
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "KMS.ThrottlingException",
    "BadDigest",
    "IncompleteBody",
    "XAmzContentSHA256Mismatch",
}


def translate_error(error: Exception, location: str) -> StorageError | None:
    from botocore import exceptions
    from botocore.parsers import ResponseParserError
    from urllib3.exceptions import HTTPError

    if isinstance(error, exceptions.ClientError):
        return _translate_error_response(error, location)
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return StorageError("denied", f"No credentials were found for {location}. Set {_CREDENTIAL_SOURCES}.")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return _translate_connection_error(error, location)
    transfer_errors = (
        exceptions.FlexibleChecksumError,
        exceptions.IncompleteReadError,
        exceptions.CredentialRetrievalError,
        ResponseParserError,
        ElementTree.ParseError,
        HTTPError,
    )
    if isinstance(error, transfer_errors):
        return StorageOutageError("unavailable", f"A request for {location} failed: {_format_message(error)}.")
    if isinstance(error, exceptions.BotoCoreError):
        return StorageError("unavailable", f"Cannot use {location}: {_format_message(error)}.")
    return None


def is_certificate_error(error: Exception) -> bool:
    """botocore wraps the `ssl` module's exception twice, and keeps only its message accessible."""
    return "CERTIFICATE_VERIFY_FAILED" in str(error)


def get_error_code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def get_http_status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _translate_connection_error(error: BotoCoreError, location: str) -> StorageError:
    # Some of botocore's messages omit the cause, such as "Connection refused".
    cause = _format_message(error.kwargs.get("error") or error)
    if is_certificate_error(error):
        fix = "If the server has a private CA, set AWS_CA_BUNDLE."
    else:
        fix = "Check AWS_ENDPOINT_URL, the proxy settings and the network."
    endpoint = get_client().meta.endpoint_url
    return StorageOutageError("unavailable", f"Cannot reach the S3 endpoint {endpoint} for {location}: {cause}. {fix}")


def _translate_error_response(error: ClientError, location: str) -> StorageError:
    code = get_error_code(error)
    http_status = get_http_status(error)
    server_message = _format_message(error.response.get("Error", {}).get("Message") or "")
    cause = f"{code}: {server_message}" if server_message else code
    if code == "InvalidObjectState":
        return StorageError("archived", f"{location} is in cold storage. Restore it first.")
    if code == "NoSuchBucket":
        message = f"The bucket of {location} does not exist. Check its name and AWS_ENDPOINT_URL."
        return StorageError("vanished", message)
    if code == "NoSuchKey":
        return build_missing_file_error(location)
    if code in _CREDENTIAL_ERROR_CODES:
        message = f"The S3 server rejected the credentials for {location} ({cause}). Check {_CREDENTIAL_SOURCES}."
        return StorageError("denied", message)
    if http_status in (401, 403):
        message = f"Access to {location} was denied ({cause}). Check the credentials and their permissions."
        return StorageError("denied", message)
    message = f"The S3 server returned an error for {location} ({cause})."
    if http_status >= 500 or http_status in _TRANSIENT_HTTP_STATUSES or code in _TRANSIENT_ERROR_CODES:
        return StorageOutageError("unavailable", f"{message} Retry later.")
    return StorageError("unavailable", f"{message} Check the location, the region and AWS_ENDPOINT_URL.")


def _format_message(message: object) -> str:
    return " ".join(str(message).split()).removesuffix(".")
