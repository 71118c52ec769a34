"""What each of botocore's exceptions, and each of the service's refusals, means in modfs."""

from __future__ import annotations

import functools
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import urllib3
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from modfs import errors
from modfs.object_store import Transient

EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
NOT_S3 = "check that the endpoint is an S3 service"
_RAISED = boto.BotoCoreError, boto.ClientError, ResponseParserError, urllib3.exceptions.HTTPError
_SHORTEST_SECRET = 8  # A test server's "test" or "minio" is also an ordinary word.

_BAD_SETUPS = "WRONG_VERSION_NUMBER", "NO_CERTIFICATE_OR_CRL_FOUND"

_damaged = functools.partial(Transient, damaged=True)
_undelivered = functools.partial(Transient, delivered=False)
_Make = Callable[[str], errors.Error]
_CODES: dict[_Make, tuple[str, ...]] = {
    Transient: (
        *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody"),
        *("Throttling", "ThrottlingException", "KMS.ThrottlingException", "IDPCommunicationError"),
    ),
    _damaged: ("BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"),
    errors.NotFound: ("NoSuchKey", "NoSuchBucket", "NoSuchUpload", "InvalidPart"),
    errors.Changed: ("PreconditionFailed",),
    errors.FailedPrecondition: ("InvalidObjectState",),
    errors.PermissionDenied: (*EXPIRED, "AccessDenied", "InvalidToken", "InvalidTokenId"),
    errors.ResourceExhausted: ("EntityTooLarge", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"),
}
_BY_CODE = {code: make for make, codes in _CODES.items() for code in codes}
_BY_STATUS: dict[int, _Make] = {
    401: errors.PermissionDenied,
    403: errors.PermissionDenied,
    404: errors.Unavailable,  # Without S3's code, it is a gateway's, and says nothing of the key.
    405: errors.Unimplemented,
    407: errors.PermissionDenied,
    408: Transient,
    409: errors.FailedPrecondition,
    412: errors.Changed,
    416: errors.OutOfRange,
    429: functools.partial(Transient, throttled=True),
    501: errors.Unimplemented,
    507: errors.ResourceExhausted,
}
_ADVICE = {
    "NoSuchBucket": "create the bucket, or check the endpoint",
    "PermanentRedirect": "set the option region",
    "AuthorizationHeaderMalformed": "check the option region and the key's id",
    "InvalidObjectState": "restore the object from its archive first",
    "407": "check the proxy's user and password",
    "404": NOT_S3,
}
# The first that fits counts.
_BY_CLASS: list[tuple[_Make, tuple[type[Exception], ...]]] = [
    (_undelivered, (boto.EndpointConnectionError, boto.ConnectTimeoutError)),
    (_undelivered, (boto.ProxyConnectionError, boto.CredentialRetrievalError)),
    (_damaged, (boto.FlexibleChecksumError,)),
    (Transient, (boto.SSLError, boto.ConnectionClosedError, boto.ReadTimeoutError)),
    (Transient, (boto.ResponseStreamingError, boto.IncompleteReadError)),
    (Transient, (ResponseParserError, urllib3.exceptions.HTTPError)),
    (errors.PermissionDenied, (boto.NoCredentialsError, boto.PartialCredentialsError)),
    (errors.PermissionDenied, (boto.SSOError, boto.TokenRetrievalError)),
    (errors.InvalidArgument, (boto.BotoCoreError,)),
]


def code_of(error: errors.Error) -> str:
    """Return the service's name for a refusal. A reply without a body has only its status."""
    cause = error.__cause__
    return _code(cause) if isinstance(cause, boto.ClientError) else ""


@contextmanager
def translating(*secrets: str) -> Iterator[None]:
    """Run botocore's code, and raise modfs's errors. Not even their causes show `secrets`."""
    try:
        yield
    except _RAISED as error:
        text = errors.Error(str(error).replace(" (reached max retries: 0)", "")).message
        for secret in secrets:
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        error.args = (text,)
        raise _translate(error, text) from error


def _translate(error: Any, text: str) -> errors.Error:
    if isinstance(error, boto.ClientError):
        code, status = _code(error), error.response["ResponseMetadata"]["HTTPStatusCode"]
        if (status, error.operation_name) == (404, "HeadObject"):
            return errors.NotFound("no such file")
        if (code, error.operation_name) == ("NoSuchKey", "ListObjectsV2"):
            return errors.InvalidArgument(
                "the server took a listing for a read; leave the bucket's name out of the endpoint"
            )
        otherwise: _Make = Transient if status >= 500 else errors.InvalidArgument
        make = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
        kind = error.response["ResponseMetadata"].get("HTTPHeaders", {}).get("content-type", "")
        is_page = code in ("", str(status)) and status < 500 and "text/html" in kind
        advice = _ADVICE.get(code, f"that came as a web page, so {NOT_S3}" if is_page else None)
        return make(f"{text.rstrip('.')}; {advice}" if advice else text)
    if isinstance(error, boto.SSLError) and _is_lasting(error.kwargs["error"].args[0]):
        return errors.Unavailable(f"{text}; check the endpoint, and the file in AWS_CA_BUNDLE")
    return next(make for make, kinds in _BY_CLASS if isinstance(error, kinds))(text)


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def _is_lasting(cause: object) -> bool:
    """Whether TLS failed for how it is set up, and not because a connection broke."""
    is_broken = isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.CertificateError)
    return not is_broken or getattr(cause, "reason", None) in _BAD_SETUPS
