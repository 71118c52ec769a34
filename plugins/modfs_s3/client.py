"""botocore's client for one bucket, set up so that a request is one attempt and shows no secret."""

from __future__ import annotations

import base64
import functools
import hashlib
import logging
import os
import re
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import botocore.loaders
import botocore.session
from botocore import exceptions as boto
from botocore.config import Config

from modfs.errors import InvalidArgument, PermissionDenied, Unavailable
from modfs.object_store import FileRange, Transient
from modfs_s3 import failures
from modfs_s3.options import Options
from modfs_s3.routes import Routes

_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_AMAZON = re.compile(r"https?://s3(-fips)?(\.dualstack)?([.-][a-z-]+-\d)?\.amazonaws\.com(\.cn)?")
_TOLD_IN_THE_BODY = re.compile("List|Copy|(Create|Complete)Multipart")
_WEB_PAGE = re.compile(rb"(?i)\W*<(!doctype html|html|head|body)\b")
_LARGE_BODY = 256 * 1024

_is_ours = ContextVar("is_ours", default=False)
# At DEBUG these show tokens, signatures and keys. The rest of the program's records still pass.
for _name in "auth", "crt.auth", "endpoint", "httpsession", "parsers", "regions", "utils":
    logging.getLogger(f"botocore.{_name}").addFilter(
        lambda record: record.levelno > logging.DEBUG or not _is_ours.get()
    )

# Parsing the service's description is most of the cost of a client.
_loader = functools.cache(botocore.loaders.create_loader)


class Client:
    """Safe to share between threads."""

    def __init__(self, bucket: str, options: Options) -> None:
        if not _BUCKET.fullmatch(bucket):
            raise InvalidArgument("write s3://bucket/name, with a bucket's name and nothing else")
        self.bucket = bucket
        self.options = options
        self.server: str | None = None
        """What the server calls itself, once it has answered."""
        self.extra_args = dict(options.extra_args)
        if options.requester_pays:
            self.extra_args["RequestPayer"] = "requester"
        self._renewal = threading.Lock()
        self._boto, self._credentials, self._routes = self._connect()
        self.endpoint = re.sub("//[^/]*@", "//", self._boto.meta.endpoint_url).rstrip("/")
        if urlsplit(self.endpoint).path == f"/{bucket}":  # Each key would gain that as a prefix.
            raise InvalidArgument(f"the endpoint ends in the bucket's name: leave out /{bucket}")
        self.is_amazon = _AMAZON.fullmatch(self.endpoint) is not None
        self.service = "amazon" if self.is_amazon else self.endpoint
        self.checks_crc32c = True if self.is_amazon else None
        """Whether the server checks a request's CRC32C. None until a reply has shown that."""
        self.joins_crc32c = True
        """Whether it keeps one for a whole upload. True until a reply has shown otherwise."""

    def close(self) -> None:
        self._boto.close()
        self._routes.close()

    def identity(self, key: str) -> Hashable:
        return "s3", self.service, self.bucket, key

    def request(self, operation: str, **arguments: Any) -> Any:
        """Make one attempt at an operation on the bucket, and return botocore's reply."""
        client, meta = self._boto, self._boto.meta
        model = meta.service_model.operation_model(meta.method_to_api_mapping[operation])
        extra = {k: v for k, v in self.extra_args.items() if k in model.input_shape.members}
        try:
            with _privately(*_current(self._credentials)):
                return getattr(client, operation)(Bucket=self.bucket, **arguments | extra)
        except PermissionDenied as error:
            if failures.code_of(error) in failures.EXPIRED and self._renew(client):
                raise Transient("the credentials expired, and there are new ones") from error
            raise

    def _connect(self) -> tuple[Any, Any, Routes]:
        options = self.options
        with _privately():
            session = botocore.session.Session(profile=options.profile)
            session.register_component("data_loader", _loader())
            routes = Routes(session, options)
            if options.access_key_id:
                keys = options.access_key_id, options.secret_access_key, options.session_token
                session.set_credentials(*keys)
            credentials = None if options.anonymous else _find_credentials(session)
            # A body's checksum is signed, and is far cheaper than a SHA-256 of it.
            s3 = {"payload_signing_enabled": False} | (session.get_config_variable("s3") or {})
            if options.addressing_style:
                s3["addressing_style"] = options.addressing_style
            config = Config(
                region_name=options.region or os.environ.get("AWS_REGION") or None,
                signature_version=botocore.UNSIGNED if options.anonymous else None,
                retries={"mode": "standard", "total_max_attempts": 1},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                s3=s3,
                user_agent_extra="modfs",
            )
            try:
                client = session.create_client("s3", endpoint_url=options.endpoint, config=config)
            except ValueError as error:
                raise InvalidArgument(str(error)) from None
        client.meta.events.register("before-sign.s3", self._amend_request)
        client.meta.events.register_first("needs-retry.s3", _refuse_redirect)
        client.meta.events.register_first("needs-retry.s3", _refuse_web_page)
        client.meta.events.register("after-call.s3", self._note_reply)
        return client, credentials, routes

    def _renew(self, failed: Any) -> bool:
        """Look for credentials again, as another program may keep a file of them fresh."""
        with self._renewal:
            if self._boto is failed and self._credentials is not None:
                client, found, routes = self._connect()
                if _current(found) != _current(self._credentials):
                    self._boto, self._credentials, self._routes = client, found, routes
            return self._boto is not failed

    def _amend_request(self, request: Any, operation_name: str, **_: Any) -> None:
        # Waiting for leave to send costs a round trip, and pays only if much may be refused.
        if operation_name != "PutObject" or len(request.data) < _LARGE_BODY:
            del request.headers["Expect"]
        if "Copy" in operation_name:  # MinIO says nothing until it has copied every byte.
            request.context["read_timeout"] = 10 * self.options.timeout
        # Older servers demand this in place of botocore's CRC32.
        if operation_name == "DeleteObjects" and not self.is_amazon:
            request.headers["Content-MD5"] = md5_of(request.body)

    def _note_reply(self, http_response: Any, model: Any, **_: Any) -> None:
        # A slow request gets its 200 at once. If no body follows, botocore sees a success.
        status = http_response.status_code
        if status == 200 and _TOLD_IN_THE_BODY.search(model.name) and not http_response.content:
            raise Transient("the reply ended before it gave the outcome")
        # Nor does it notice that a body was cut, and half a refusal has no code.
        promised = http_response.headers.get("Content-Length", "")
        has_body = status >= 300 and model.http["method"] != "HEAD" and promised.isdecimal()
        if has_body and len(http_response.content) < int(promised):
            raise Transient(f"a reply with the status {status} broke off")
        if status < 429:  # Any other may be a gateway's.
            self.server = http_response.headers.get("Server", "")


def _refuse_redirect(response: Any, **_: Any) -> None:
    """botocore takes any redirect for one to another region, and would ask for that without end."""
    reply = response and response[0]
    if reply and reply.status_code in (301, 302, 303, 307, 308):
        told = response[1].get("Error", {})
        if "x-amz-bucket-region" not in reply.headers and not told.keys() & {"Region", "Endpoint"}:
            place = urlsplit(reply.headers.get("Location", ""))
            raise Unavailable(
                f"the endpoint redirects to {place.scheme}://{place.hostname}; name that"
            )


def _refuse_web_page(response: Any, operation: Any, **_: Any) -> None:
    """A console or a login portal says 200 to anything, and a write could pass for done."""
    reply = response and response[0]
    if not reply or reply.raw.status >= 300:
        return
    if operation.name in ("GetObject", "HeadObject"):  # The object itself may be a page.
        is_page = "text/html" in reply.headers.get("Content-Type", "")
        is_page &= "ETag" not in reply.headers
    else:
        is_page = _WEB_PAGE.match(reply.content) is not None
    if is_page:
        raise Unavailable(f"the server answers with a web page; {failures.NOT_S3}")


def md5_of(data: bytes | memoryview | FileRange) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    for piece in data if isinstance(data, FileRange) else [data]:
        md5.update(piece)
    return base64.b64encode(md5.digest()).decode()


@contextmanager
def _privately(*secrets: str) -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        with failures.translating(*secrets):
            yield
    finally:
        _is_ours.reset(token)


def _find_credentials(session: Any) -> Any:
    try:
        credentials = session.get_credentials()
    except boto.CredentialRetrievalError as error:  # Only a source that has worked is retried.
        raise PermissionDenied(str(error)) from error
    if credentials is None:
        raise PermissionDenied(
            "no AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or the option anonymous for a public bucket"
        )
    return credentials


def _current(credentials: Any) -> tuple[str, ...]:
    """Refresh credentials if that is due, and return the key's id, its secret and the token."""
    if credentials is None:
        return ()
    try:
        with _privately():
            keys = credentials.get_frozen_credentials()
    except (InvalidArgument, RuntimeError) as error:
        raise PermissionDenied(f"the credentials could not be refreshed: {error}") from error
    values = keys.access_key, keys.secret_key, keys.token or ""
    if not all(map(str.isprintable, values)):  # The error for a bad header would quote it.
        raise InvalidArgument("the credentials hold a line break or another control character")
    return values
