"""An object's bytes as a response: ranges, checksum headers and gzip transcoding."""

import gzip
import re
import zlib
from email.utils import formatdate

from ..errors import ApiError
from ..messages import Request, Response
from ..storage.store import Object
from .resources import ATTRIBUTE_HEADERS, etag

_RANGE = re.compile(r"bytes=(?:(\d{1,19})-(\d{0,19})|-(\d{1,19}))", re.ASCII)


def download(request: Request, item: Object) -> Response:
    content = item.draft.content
    headers = _headers(item)
    if _must_inflate(request, item):
        del headers["Content-Encoding"]
        headers["X-GUploader-Response-Body-Transformations"] = "gunzipped"
        return Response(200, headers, [_inflate(item)], item)
    span = _parse_range(request.headers.get("Range", ""), content.size)
    if span is None:
        return Response(200, headers, content.chunks, item)
    start, stop = span
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{content.size}"
    return Response(206, headers, list(content.between(start, stop)), item)


def _headers(item: Object) -> dict[str, str]:
    content, attributes, md5 = item.draft.content, item.draft.attributes, item.draft.md5
    return {
        "Content-Type": "application/octet-stream",
        **{name: attributes[key] for key, name in ATTRIBUTE_HEADERS.items() if key in attributes},
        "Accept-Ranges": "bytes",
        "ETag": etag(item),
        "Last-Modified": formatdate(item.generation // 1_000_000, usegmt=True),
        "x-goog-generation": str(item.generation),
        "x-goog-metageneration": str(item.metageneration),
        "x-goog-hash": f"crc32c={content.crc32c}" + (f",md5={md5}" if md5 else ""),
        "x-goog-storage-class": attributes.get("storageClass", "STANDARD"),
        "x-goog-stored-content-encoding": attributes.get("contentEncoding", "identity"),
        "x-goog-stored-content-length": str(content.size),
    }


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """The span to send, or None for everything: HTTP has a server ignore a malformed range."""
    match = _RANGE.fullmatch(header)
    if not match:
        return None
    first, last, suffix = match.groups()
    if last and int(last) < int(first):
        return None
    start = max(size - int(suffix), 0) if suffix else int(first)
    if start >= size:
        message = f"The range {header} is outside an object of {size} bytes."
        raise ApiError(416, message, {"Content-Range": f"bytes */{size}"})
    return start, min(int(last) + 1, size) if last else size


def _must_inflate(request: Request, item: Object) -> bool:
    attributes = item.draft.attributes
    return (
        attributes.get("contentEncoding") == "gzip"
        and "no-transform" not in attributes.get("cacheControl", "")
        and "gzip" not in request.headers.get("Accept-Encoding", "")
    )


def _inflate(item: Object) -> bytes:
    try:
        return gzip.decompress(b"".join(item.draft.content.chunks))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ApiError(400, f"{item.name} is marked gzip but does not inflate: {error}") from None
