"""Who may do what: accounts, their tokens, private buckets and requester pays."""

import base64
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import parse_qsl, unquote

from .errors import ApiError
from .messages import Application, Request, Response
from .storage.store import Store

_READ = {"objects.read", "folders.read"}
_ROLES = {
    "viewer": _READ,
    "objects": {"objects.read", "objects.write"},
    "user": _READ | {"objects.write", "folders.write"},
    "admin": _READ | {"objects.write", "folders.write", "buckets.read", "buckets.write"},
}
_RESOURCES = {"o": "objects", "folders": "folders", None: "buckets"}
_JSON_PATH = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(?:/(o|folders)\b)?")
_COPY_PATH = re.compile(r"/storage/v1/b/([^/]+)/o/[^/]+/(?:copy|rewrite)To/b/([^/]+)/")


class Access:
    """Wraps the API: refuses what a bucket's settings forbid, and serves `/token`."""

    def __init__(self, api: Application, store: Store) -> None:
        self._api = api
        self._store = store
        self._roles: dict[str, str] = {}
        self._accounts_by_token: dict[str, str] = {}

    def add_account(self, email: str, role: str) -> str:
        if role not in _ROLES:
            raise ValueError(f"a role is one of {list(_ROLES)}, not {role!r}")
        self._roles[email] = role
        return self._issue_token(email)

    def expire_tokens(self) -> None:
        self._accounts_by_token.clear()

    def __call__(self, request: Request) -> Response:
        if (request.method, request.path) == ("POST", "/token"):
            return self._exchange(request)
        try:
            for bucket, permission in _needs(request):
                self._check(request, bucket, permission)
        except ApiError as error:
            return Response.of_error(error)
        return self._api(request)

    def _check(self, request: Request, name: str, permission: str) -> None:
        settings = self._store.settings(name)
        if settings.private:
            email = self._caller(request)
            if permission not in _ROLES[self._roles[email]]:
                raise ApiError(403, f"{email} does not have {permission} access to {name}.")
        project = request.query.get("userProject") or request.headers["x-goog-user-project"]
        if settings.requester_pays and not project:
            raise ApiError(400, "Bucket is a requester pays bucket but no user project provided.")

    def _caller(self, request: Request) -> str:
        header = request.headers["Authorization"]
        if header is None:
            raise ApiError(401, "Anonymous caller does not have access to the bucket.")
        if email := self._accounts_by_token.get(header.removeprefix("Bearer ")):
            return email
        raise ApiError(401, "Invalid Credentials")

    def _exchange(self, request: Request) -> Response:
        """Trade a service account's JWT for a token. The signature is not verified."""
        try:
            claims = dict(parse_qsl(bytes(request.body).decode()))["assertion"].split(".")[1]
            email = str(json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"])
        except (LookupError, TypeError, ValueError):
            return _refused_grant("The assertion is not a JWT with an issuer.")
        if email not in self._roles:
            return _refused_grant("The account was not found.")
        token = self._issue_token(email)
        return Response.of_json({"access_token": token, "token_type": "Bearer", "expires_in": 3600})

    def _issue_token(self, email: str) -> str:
        token = secrets.token_urlsafe()
        self._accounts_by_token[token] = email
        return token


def _needs(request: Request) -> Iterator[tuple[str, str]]:
    """Each bucket that a request touches, with the permission that it needs there."""
    verb = "read" if request.method in ("GET", "HEAD") else "write"
    if request.path.startswith("/upload/") and "upload_id" in request.query:
        return  # An upload's URL is its own credential.
    if copy := _COPY_PATH.match(request.path):
        yield unquote(copy[1]), "objects.read"
        yield unquote(copy[2]), "objects.write"
    elif call := _JSON_PATH.match(request.path):
        yield unquote(call[1]), f"{_RESOURCES[call[2]]}.{verb}"
    elif not request.is_json_api:
        yield _first_segment(request.path), f"objects.{verb}"
        if source := request.headers["x-goog-copy-source"]:
            yield _first_segment(source), "objects.read"


def _first_segment(path: str) -> str:
    return unquote(path.removeprefix("/").partition("/")[0])


def _refused_grant(reason: str) -> Response:
    refusal = Response.of_json({"error": "invalid_grant", "error_description": reason})
    return replace(refusal, status=400)
