"""A resumable upload: one connection's worth of speed, and nothing to see until it is finished."""

from __future__ import annotations

import json
from typing import Any

from modfs.errors import Changed, DataLoss, Internal, NotFound
from modfs.object_store import Transient, Upload, crc32c
from modfs_gcs.client.api import JSON_HEADERS, Bucket
from modfs_gcs.client.network import Reply
from modfs_gcs.client.objects import Draft, Object
from modfs_gcs.client.transport import parse_json

QUANTUM = 256 * 1024
"""Every chunk but the last is a multiple of this."""
_INCOMPLETE, _CANCELLED = 308, 499


class ResumableUpload(Upload):
    """Each attempt goes on from what the service says that it has kept."""

    in_order = True

    def __init__(self, bucket: Bucket, draft: Draft) -> None:
        self._bucket = bucket
        self._draft = draft
        self._uri = bucket.uri(draft.key)
        self._parts = self._size = self._crc = 0
        self._tail = b""
        """The end of the last part, which was too little for a chunk."""
        self._open()

    def put_part(self, number: int, data: memoryview) -> None:
        if number == self._parts:  # Otherwise it is here again.
            self._parts, self._size = number + 1, self._size + len(data)
            self._crc = crc32c.extend(self._crc, data)
        whole = len(data) - len(data) % QUANTUM
        self._tail = bytes(data[whole:])
        try:
            created = self._send(data[:whole], self._size - len(data), total=None)
        except NotFound as error:
            if number:
                raise
            self._open()
            raise Transient("the upload expired before it had any bytes") from error
        if created:
            raise Internal("the service ended the upload early", self._uri)

    def finish(self, parts: list[Any]) -> None:
        created = self._send(memoryview(self._tail), self._size - len(self._tail), self._size)
        assert created is not None
        self._draft.made = self._bucket.checked(created, self._crc)

    def abort(self) -> None:
        send = self._bucket.transport.send
        send("DELETE", self._session, self._uri, accept=(_CANCELLED,), signed=False)

    def _open(self) -> None:
        url = self._bucket.upload_url("resumable", self._draft)
        body = (json.dumps(self._draft.describe()).encode(),)
        with self._bucket.making(self._draft):
            reply = self._bucket.transport.send(
                "POST", url, self._uri, headers=JSON_HEADERS, body=body
            )
        if "Location" not in reply.headers:
            raise Transient("the reply does not say where to send the upload")
        self._session = reply.headers["Location"]  # This URL is a credential.
        self._kept: int | None = 0
        """How many bytes the service has. It is unknown after a request that failed."""

    def _send(self, data: memoryview, start: int, total: int | None) -> Object | None:
        """Send what the service lacks of the bytes from `start`. With a total, that publishes."""
        end = start + len(data)
        while total is not None or self._kept != end:
            before, self._kept = self._kept, None
            if before is None:
                reply = self._put(data[:0], start, total=None)
            else:
                reply = self._put(data[before - start :], before, total)
            if reply.status != _INCOMPLETE:
                return Object.parse(parse_json(reply))
            confirmed = reply.headers.get("Range")
            kept = int(confirmed.rpartition("-")[2]) + 1 if confirmed else 0
            if not start <= kept <= end:
                raise NotFound("the service has lost track of the upload", self._uri)
            self._kept = kept
            if before is not None and kept <= before:
                raise Transient("the service kept none of a chunk")
        return None

    def _put(self, chunk: memoryview, offset: int, total: int | None) -> Reply:
        """Send a chunk. A total makes it the last; with neither, this asks what was kept."""
        span = f"{offset}-{offset + len(chunk) - 1}" if chunk else "*"
        headers = {"Content-Range": f"bytes {span}/{'*' if total is None else total}"}
        if total is not None:
            headers["X-Goog-Hash"] = f"crc32c={crc32c.encode(self._crc)}"
        try:
            return self._bucket.transport.send(
                "PUT",
                self._session,
                self._uri,
                headers=headers,
                body=(chunk,),
                accept=(_INCOMPLETE,),
                signed=False,
            )
        except Changed as error:
            raise self._bucket.missed(self._draft.key, self._draft.condition) from error
        except DataLoss as error:
            raise NotFound("the service has discarded the upload", self._uri) from error
