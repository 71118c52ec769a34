"""Batch requests: up to a hundred calls, as the parts of one."""

import email
from dataclasses import replace
from email.message import Message
from http import HTTPStatus
from urllib.parse import urlsplit

from ..errors import ApiError
from ..messages import Application, Request, Response

_PATH = "/batch/storage/v1"
_MOST_CALLS = 100
_BOUNDARY = "batch_pK7JBAk73-E=_AA5eFwv4m2Q="


class Batches:
    """Hands each call of a batch to `application`, and any other request as it is."""

    def __init__(self, application: Application) -> None:
        self._application = application

    def __call__(self, request: Request) -> Response:
        if (request.method, request.path) != ("POST", _PATH):
            return self._application(request)
        try:
            calls = [(part["Content-ID"], _parse(request, part)) for part in _parts(request)]
        except ApiError as error:
            return Response.of_error(error)
        body = [_format(label, self._application(call)) for label, call in calls]
        headers = {"Content-Type": f'multipart/mixed; boundary="{_BOUNDARY}"'}
        return Response(200, headers, [b"".join([*body, f"--{_BOUNDARY}--\r\n".encode()])])


def _parts(request: Request) -> list[Message]:
    opening = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    message = email.message_from_bytes(opening + request.body)
    parts = [part for part in message.walk() if part.get_content_type() == "application/http"]
    if not 1 <= len(parts) <= _MOST_CALLS:
        raise ApiError(400, f"A batch has from 1 to {_MOST_CALLS} parts of type application/http.")
    return parts


def _parse(batch: Request, part: Message) -> Request:
    line, _, rest = str(part.get_payload()).partition("\n")
    if len(words := line.split()) < 2:
        raise ApiError(400, "A part of a batch must start with a request line.")
    url, headers = urlsplit(words[1]), email.message_from_string(rest)
    if not url.path.startswith("/storage/"):
        raise ApiError(400, "A batch cannot hold uploads, downloads or batches.")
    body = memoryview(str(headers.get_payload()).encode(errors="surrogateescape"))
    for name, value in batch.headers.items():
        if name not in headers and not name.lower().startswith("content-"):
            headers[name] = value
    return replace(
        batch, method=words[0], path=url.path, query_string=url.query, headers=headers, body=body
    )


def _format(label: str | None, response: Response) -> bytes:
    lines = [
        f"--{_BOUNDARY}",
        "Content-Type: application/http",
        *([f"Content-ID: <response-{label.strip('<>')}>"] if label else []),
        "",
        f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}",
        *(f"{name}: {value}" for name, value in response.headers.items()),
        f"Content-Length: {response.size}",
        "\r\n",
    ]
    return b"".join(["\r\n".join(lines).encode(), *response.body, b"\r\n"])
