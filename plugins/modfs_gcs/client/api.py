"""The JSON API's calls on one bucket. Each is retried, unless it says that it tries once.

When a reply is lost, the change may have happened or not. Every write therefore leaves an id in
the object's metadata, which is looked for before it is repeated or reported as failed.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import quote, urlencode

from modfs.errors import AlreadyExists, Changed, DataLoss, Error, NotFound, Unavailable
from modfs.object_store import Transient, content_type, crc32c
from modfs_gcs.client.network import Sliceable
from modfs_gcs.client.objects import Condition, Draft, Json, Object, new_id
from modfs_gcs.client.transport import Transport, parse_json

JSON_HEADERS = {"Content-Type": "application/json; charset=UTF-8"}
_LISTED = "nextPageToken,prefixes,items(name,size,generation,crc32c,updated)"


class Bucket:
    """Calls by key. None of them reads the bucket's own metadata, which many accounts may not."""

    def __init__(self, transport: Transport, name: str, root_uri: str) -> None:
        self.transport = transport
        self.name = name
        self._root_uri = root_uri
        self._retrier = transport.retrier

    def uri(self, key: str) -> str:
        return self._root_uri + key

    def url(self, path: str, service: str = "", /, **query: object) -> str:
        """Return the URL of `path` below the bucket, leaving out the parameters that are None."""
        query.setdefault("userProject", self.transport.billing_project)
        given = urlencode({k: v for k, v in query.items() if v is not None}, quote_via=quote)
        url = f"{self.transport.endpoint}{service}/storage/v1/b/{self.name}/{path}"
        return f"{url}?{given}" if given else url

    def missing(self, key: str) -> NotFound:
        return NotFound(
            f"the bucket {self.name!r} does not exist at {self.transport.endpoint}: "
            "check its name, or create it",
            self.uri(key),
        )

    # Looking.

    def get_json(self, url: str, key: str) -> Json:
        uri = self.uri(key)
        return self._retrier.call(lambda: parse_json(self.transport.send("GET", url, uri)), uri)

    def find(self, key: str) -> Object | None:
        try:
            return Object.parse(self.get_json(self.url(object_path(key)), key))
        except NotFound:
            return None

    def get(self, key: str) -> Object:
        found = self.find(key)
        if found is None:
            raise NotFound("no such file", self.uri(key))
        return found

    def is_gone(self, target: Object) -> bool:
        current = self.find(target.key)
        return current is None or current.generation != target.generation

    def pages(self, path: str, prefix: str, **query: object) -> Iterator[Json]:
        token = None
        while True:
            page = self.get_json(self.url(path, prefix=prefix, pageToken=token, **query), prefix)
            yield page
            token = page.get("nextPageToken")  # Even an empty page can have a successor.
            if not token:
                return

    def list(self, prefix: str, shallow: bool, limit: int | None = None) -> Iterator[Object | str]:
        """Yield objects and, if `shallow`, the prefixes below. `limit` is the size of a page."""
        query = {"delimiter": "/", "includeFoldersAsPrefixes": "true"} if shallow else {}
        try:
            for page in self.pages("o", prefix, maxResults=limit, fields=_LISTED, **query):
                yield from map(Object.parse, page.get("items", ()))
                yield from page.get("prefixes", ())
        except NotFound as error:
            raise self.missing(prefix.removesuffix("/")) from error

    # Making objects.

    def insert(self, draft: Draft, data: memoryview) -> Object:
        """Try once to store an object with one request."""
        crc = crc32c.extend(0, data)
        draft.made = self.checked(self.post(draft, data, crc), crc)
        return draft.made

    def post(self, draft: Draft, data: Sliceable, crc: int | None) -> Object:
        """Make the request of `insert`. Without `crc`, the server stores whatever arrives."""
        resource, boundary = draft.describe(), new_id()
        if crc is not None:
            resource["crc32c"] = crc32c.encode(crc)
        opening = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps(resource)}\r\n"
            f"--{boundary}\r\nContent-Type: {resource['contentType']}\r\n\r\n"
        )
        body = (opening.encode(), data, f"\r\n--{boundary}--".encode())
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        url, uri = self.upload_url("multipart", draft), self.uri(draft.key)
        try:
            with self.making(draft):
                reply = self.transport.send("POST", url, uri, headers=headers, body=body)
        except DataLoss as error:
            raise Transient(error.message, damaged=True) from error
        return Object.parse(parse_json(reply))

    def store(self, draft: Draft, data: memoryview) -> Object:
        return self.make(draft, lambda: self.insert(draft, data))

    def compose(self, draft: Draft, sources: Sequence[Object]) -> Object:
        """Try once to join objects under the checksum of the whole. `NotFound` is a source's."""
        destination = draft.describe()
        if all(source.crc is not None for source in sources):
            crc = 0
            for source in sources:
                crc = crc32c.combine(crc, source.crc or 0, source.size)
            destination["crc32c"] = crc32c.encode(crc)
        request = {
            "destination": destination,
            "sourceObjects": [{"name": s.key, "generation": str(s.generation)} for s in sources],
            # This deletes for good, past soft delete and versioning, and the service does not say
            # what it does to a source that is also the destination. So it never meets the file.
            "deleteSourceObjects": all(source.key != draft.key for source in sources),
        }
        query = {"ifGenerationMatch": draft.condition, "kmsKeyName": draft.placement.kms_key}
        url = self.url(f"{object_path(draft.key)}/compose", **query)
        try:
            return Object.parse(self._send_json("POST", url, draft.key, request))
        except Changed as error:
            raise self.missed(draft.key, draft.condition) from error

    def rewrite(
        self,
        origin: Bucket,
        source: Object,
        draft: Draft,
        progress: Callable[[int], None] = lambda count: None,
    ) -> Object:
        """Copy that generation on the server, with its metadata."""
        key, resource = draft.key, replace(draft, predecessor=source).describe()
        path = f"{object_path(source.key)}/rewriteTo/b/{self.name}/{object_path(key)}"
        token, copied = None, 0

        def attempt() -> Json:
            url = origin.url(
                path,
                sourceGeneration=source.generation,
                ifGenerationMatch=draft.condition,
                destinationKmsKeyName=draft.placement.kms_key,
                rewriteToken=token,
                userProject=self.transport.billing_project or origin.transport.billing_project,
            )
            return self._send_json("POST", url, key, resource)

        def outcome() -> Json | None:
            found = self._find_made(draft)
            return {"done": True, "resource": found.resource} if found else None

        while True:
            try:
                step = self._retrier.once(attempt, outcome, self.uri(key))
            except Changed as error:
                raise self.missed(key, draft.condition) from error
            except NotFound as error:
                if origin.is_gone(source):
                    message = "the file was replaced or deleted while it was copied"
                    raise Changed(message, origin.uri(source.key)) from error
                self._require_bucket()
                raise Unavailable("the copy expired: run it again", self.uri(key)) from error
            total = source.size if step.get("done") else int(step.get("totalBytesRewritten", 0))
            progress(total - copied)
            if step.get("done"):
                return Object.parse(step.get("resource", {}))
            token, copied = step["rewriteToken"], total

    def make(self, draft: Draft, attempt: Callable[[], Object]) -> Object:
        """Repeat a request that makes `draft`, until one has."""
        return self._retrier.once(attempt, lambda: self._find_made(draft), self.uri(draft.key))

    def upload_url(self, kind: str, draft: Draft) -> str:
        query = {"ifGenerationMatch": draft.condition, "kmsKeyName": draft.placement.kms_key}
        return self.url("o", "/upload", uploadType=kind, **query)

    @contextmanager
    def making(self, draft: Draft) -> Iterator[None]:
        """Say what the refusal of a request to `upload_url` means."""
        try:
            yield
        except Changed as error:
            raise self.missed(draft.key, draft.condition) from error
        except NotFound as error:
            raise self.missing(draft.key) from error

    def checked(self, stored: Object, crc: int) -> Object:
        """Return what an upload made, unless a server that ignores checksums took damaged bytes."""
        if stored.crc not in (crc, None):
            raise DataLoss(
                f"the bytes that were sent have CRC32C {crc:08x}, and the server stored "
                f"{stored.crc:08x} in place of refusing them: write the file again",
                self.uri(stored.key),
            )
        return stored

    def missed(self, key: str, condition: Condition) -> Error:
        """Return the error for a write whose condition did not hold."""
        if condition:
            return Changed("the file was changed after its version was read", self.uri(key))
        return AlreadyExists("a file has that name", self.uri(key))

    # Deleting and renaming.

    def try_delete(self, key: str, generation: int | None = None) -> bool:
        """Try once to delete that generation, or whatever has the name. It returns only True."""
        url = self.url(object_path(key), ifGenerationMatch=generation)
        self.transport.send("DELETE", url, self.uri(key))
        return True

    def delete(self, key: str) -> None:
        """Delete whatever has that name. After a lost reply, this may raise `NotFound`."""
        self._retrier.call(lambda: self.try_delete(key), self.uri(key))

    def delete_exactly(self, target: Object) -> None:
        """Delete that generation and no later one, or raise `Changed` or `NotFound`."""
        self._retrier.once(
            lambda: self.try_delete(target.key, target.generation),
            lambda: self.is_gone(target) or None,
            self.uri(target.key),
        )

    def delete_if(self, key: str, generation: int) -> None:
        """Delete that generation. While another is there this is `Changed`, lost reply or not."""
        try:
            self._retrier.once(
                lambda: self.try_delete(key, generation),
                lambda: self.find(key) is None or None,
                self.uri(key),
            )
        except Changed as error:
            raise self.missed(key, generation) from error

    def move(self, source: Object, key: str) -> None:
        """Rename that generation in one step, or raise `Changed` or `NotFound`."""
        path = f"{object_path(source.key)}/moveTo/{object_path(key)}"
        url = self.url(path, ifSourceGenerationMatch=source.generation)

        def outcome() -> Object | None:
            # A move cannot set metadata, so the source's own marks have to identify it.
            found = self.find(key) if self.is_gone(source) else None
            marks = (source.size, source.crc, source.write_id)
            return found if found and (found.size, found.crc, found.write_id) == marks else None

        def attempt() -> Object:
            return Object.parse(self._send_json("POST", url, source.key, None))

        self._give_type(self._retrier.once(attempt, outcome, self.uri(key)))

    def _give_type(self, moved: Object) -> None:
        """Give what was written as `page.tmp` the type of `page.html`."""
        implied = content_type(moved.key)
        if moved.content_type or implied == content_type(""):
            return
        url = self.url(object_path(moved.key), ifGenerationMatch=moved.generation)
        with suppress(Error):  # The rename has succeeded.
            self._retrier.call(
                lambda: self._send_json("PATCH", url, moved.key, {"contentType": implied}),
                self.uri(moved.key),
            )

    def _find_made(self, draft: Draft) -> Object | None:
        found = self.find(draft.key)
        return found if found and found.write_id == draft.write_id else None

    def _require_bucket(self) -> None:
        next(self.list("", shallow=False, limit=1), None)

    def _send_json(self, method: str, url: str, key: str, document: Json | None) -> Json:
        body = () if document is None else (json.dumps(document).encode(),)
        reply = self.transport.send(method, url, self.uri(key), headers=JSON_HEADERS, body=body)
        return parse_json(reply)


def object_path(key: str) -> str:
    return f"o/{quote(key, safe='')}"
