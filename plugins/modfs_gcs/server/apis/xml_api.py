"""The part of the XML API that S3-style clients, such as obstore, use for objects."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from ..errors import ApiError
from ..messages import Request, Response, parse_integer
from ..storage.content import Content
from ..storage.listing import MAX_PAGE_SIZE, ListingQuery
from ..storage.store import Attributes, Draft, Object, ObjectRef, Store, check_hash
from .downloads import download
from .resources import ATTRIBUTE_HEADERS, etag, page_token, parse_page_token, timestamp
from .uploads import header_hashes


@dataclass
class _Multipart:
    target: ObjectRef
    attributes: Attributes
    parts: dict[int | None, Content] = field(default_factory=dict)


class XmlApi:
    """Answers requests for `/bucket` and `/bucket/name`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads: dict[str, _Multipart] = {}

    def __call__(self, request: Request) -> Response:
        try:
            return self._answer(request)
        except ApiError as error:
            reply = _document("Error", {"Code": error.reason, "Message": str(error)})
            return replace(reply, status=error.status, headers={**reply.headers, **error.headers})

    def _answer(self, request: Request) -> Response:
        bucket, name = _split(request.path)
        generation = request.headers["x-goog-if-generation-match"]
        target = ObjectRef(
            bucket, name, request.integer("generation"), parse_integer("A generation", generation)
        )
        if "uploadId" in request.query:
            return self._continue_upload(request, target)
        match request.method:
            case "GET" if not name and request.query.get("list-type") == "2":
                return self._list(request, bucket)
            case "GET" | "HEAD" if name:
                return download(request, self._store.get(target))
            case "PUT" if source := request.headers["x-goog-copy-source"]:
                copy = self._store.copy(ObjectRef(*_split(source)), target, {})
                return _stored(copy, _document("CopyObjectResult", {"ETag": etag(copy)}))
            case "PUT" if name:
                draft = Draft(_content(request), _attributes(request))
                return _stored(self._store.put(target, draft), Response())
            case "POST" if name and "uploads" in request.query_string.replace("=", "&").split("&"):
                return self._start_upload(request, target)
            case "DELETE" if name:
                self._store.delete(target)
                return Response(204)
        raise ApiError(404, f"The local server has no API at {request.method} {request.path}.")

    def _list(self, request: Request, bucket: str) -> Response:
        query, after = request.query, request.query.get("start-after")
        resume = parse_page_token(query.get("continuation-token", ""))
        page = self._store.list_objects(
            bucket,
            ListingQuery(
                prefix=query.get("prefix", ""),
                delimiter=query.get("delimiter", ""),
                start=max(f"{after}\0" if after else "", resume),
                page_size=min(request.integer("max-keys") or MAX_PAGE_SIZE, MAX_PAGE_SIZE),
            ),
        )
        listing = {
            "Name": bucket,
            "KeyCount": len(page.items) + len(page.prefixes),
            "IsTruncated": "true" if page.next_start else "false",
            "NextContinuationToken": page_token(page) or [],
            "Contents": [
                {
                    "Key": item.name,
                    "LastModified": timestamp(item.updated),
                    "ETag": etag(item),
                    "Size": item.draft.content.size,
                }
                for item in page.items
            ],
            "CommonPrefixes": [{"Prefix": prefix} for prefix in page.prefixes],
        }
        return _document("ListBucketResult", listing)

    def _start_upload(self, request: Request, target: ObjectRef) -> Response:
        self._store.check_writable(target)
        upload_id = secrets.token_hex()
        self._uploads[upload_id] = _Multipart(target, _attributes(request))
        fields = {"Bucket": target.bucket, "Key": target.name, "UploadId": upload_id}
        return _document("InitiateMultipartUploadResult", fields)

    def _continue_upload(self, request: Request, target: ObjectRef) -> Response:
        upload_id = request.query["uploadId"]
        upload = self._uploads.get(upload_id)
        if upload is None or str(upload.target) != str(target):
            raise ApiError(404, "No such upload.")
        match request.method:
            case "PUT" if number := request.integer("partNumber"):
                part = upload.parts[number] = _content(request)
                return Response(200, {"ETag": _part_etag(part)})
            case "POST":
                item = self._store.put(target, Draft(_join(request, upload), upload.attributes))
                fields = {"Bucket": item.bucket, "Key": item.name, "ETag": etag(item)}
                reply = _stored(item, _document("CompleteMultipartUploadResult", fields))
            case "DELETE":
                reply = Response(204)
            case _:
                raise ApiError(400, "An upload takes PUT with a partNumber, POST or DELETE.")
        self._uploads.pop(upload_id, None)
        return reply


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix("/").partition("/")
    try:
        return unquote(bucket), unquote(name, errors="strict")
    except UnicodeDecodeError:
        raise ApiError(400, "The URL does not decode as UTF-8.") from None


def _content(request: Request) -> Content:
    content = Content().extended(request.body)
    for kind, provided in header_hashes(request):
        check_hash(kind.upper(), provided, content.md5 if kind == "md5" else content.crc32c)
    return content


def _attributes(request: Request) -> Attributes:
    headers = request.headers
    return {key: headers[name] for key, name in ATTRIBUTE_HEADERS.items() if name in headers}


def _part_etag(part: Content) -> str:
    return f"{part.crc:08x}"


def _join(request: Request, upload: _Multipart) -> Content:
    try:
        listed = ElementTree.fromstring(bytes(request.body)).findall("{*}Part")
    except ElementTree.ParseError as error:
        raise ApiError(400, f"The request's XML does not parse: {error}") from None
    parts = []
    for element in listed:
        number = parse_integer("PartNumber", element.findtext("{*}PartNumber"))
        part = upload.parts.get(number)
        if part is None or element.findtext("{*}ETag", "").strip('"') != _part_etag(part):
            raise ApiError(400, f"No part {number} with that ETag was uploaded.")
        parts.append(part)
    if not parts:
        raise ApiError(400, "An upload needs at least one part.")
    return Content.join(parts)


def _stored(item: Object, reply: Response) -> Response:
    headers = {
        "ETag": etag(item),
        "x-goog-generation": str(item.generation),
        "x-goog-hash": f"crc32c={item.draft.content.crc32c}",
    }
    return replace(reply, headers={**reply.headers, **headers})


def _document(tag: str, fields: Mapping[str, Any]) -> Response:
    body = ElementTree.tostring(_element(tag, fields), "utf-8", xml_declaration=True)
    return Response(200, {"Content-Type": "application/xml; charset=UTF-8"}, [body])


def _element(tag: str, value: object) -> ElementTree.Element:
    """A mapping becomes child elements, and a list in it repeats its tag."""
    element = ElementTree.Element(tag)
    if isinstance(value, Mapping):
        for key, inner in value.items():
            repeats = inner if isinstance(inner, list) else [inner]
            element.extend([_element(key, each) for each in repeats])
    else:
        element.text = str(value)
    return element
