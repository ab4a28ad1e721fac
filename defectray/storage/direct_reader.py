"""Repeat a boto3 GET for other keys, without the per-request overhead that takes half of its CPU time."""

from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

if TYPE_CHECKING:
    from botocore.awsrequest import AWSResponse
    from botocore.client import BaseClient
    from botocore.credentials import Credentials
    from botocore.model import OperationModel


class _Route(NamedTuple):
    base_url: str  # the URL without the key
    region: str
    checksum_algorithms: list[str]  # those that boto3 verifies; empty if the user has disabled verification
    operation: OperationModel


class DirectReader:
    """Reuses the endpoint, region and credentials of a successful boto3 GET for other keys of the same bucket.

    The signer, the connection pool (so the CA bundle and proxies) and the verification of the body are botocore's.
    """

    def __init__(self, client: BaseClient, credentials: Credentials) -> None:
        self._http_session = client._endpoint.http_session
        self._credentials = credentials
        self._default_region = client.meta.region_name
        self._routes: dict[str, _Route] = {}
        client.meta.events.register("after-call.s3.GetObject", self._record_route)

    def read(self, bucket: str, key: str) -> bytes | None:
        """Return None if the bucket has no route yet or the request fails. The caller then retries with boto3."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.endpoint import convert_to_response_dict
        from botocore.exceptions import BotoCoreError
        from botocore.httpchecksum import handle_checksum_body
        from urllib3.exceptions import HTTPError

        route = self._routes.get(bucket)
        if route is None:
            return None
        headers = {"x-amz-checksum-mode": "ENABLED"} if route.checksum_algorithms else {}
        request = AWSRequest("GET", route.base_url + _quote_key(key), headers, stream_output=True)
        context = {"checksum": {"response_algorithms": route.checksum_algorithms}}
        try:
            S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", route.region).add_auth(request)
            http_response = self._http_session.send(request.prepare())
            response = convert_to_response_dict(http_response, route.operation)
            if http_response.status_code != 200:
                return None
            handle_checksum_body(http_response, response, context, route.operation)
            return response["body"].read()  # verifies the length and the checksum
        except BotoCoreError, HTTPError:
            return None

    def _record_route(
        self, http_response: AWSResponse, model: OperationModel, context: dict[str, Any], **_: object
    ) -> None:
        bucket = context["input_params"]["Bucket"]
        quoted_key = _quote_key(context["input_params"]["Key"])
        signing = context.get("signing", {})
        uses_sigv4 = context.get("auth_type") in ("v4", "s3v4") and signing.get("signing_name", "s3") == "s3"
        if http_response.status_code == 200 and uses_sigv4 and http_response.url.endswith(quoted_key):
            self._routes[bucket] = _Route(
                base_url=http_response.url.removesuffix(quoted_key),
                region=signing.get("region", self._default_region),
                checksum_algorithms=context.get("checksum", {}).get("response_algorithms", []),
                operation=model,
            )


def _quote_key(key: str) -> str:
    return quote(key, safe="/~")
