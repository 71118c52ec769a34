"""One request for a range of an object's stored bytes."""

from __future__ import annotations

import re

from modfs.errors import Changed
from modfs.object_store import Transient, crc32c
from modfs_gcs.client.api import Bucket, object_path
from modfs_gcs.client.network import PIECE_SIZE
from modfs_gcs.client.objects import Object

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_CRC = re.compile(r"crc32c=([\w+/=]+)")
_PAST_THE_END = 416


class Download:
    """A reply that is open, from one generation or, with None, from the latest."""

    def __init__(
        self, bucket: Bucket, key: str, generation: int | None, offset: int, length: int
    ) -> None:
        self._transport = bucket.transport
        self._key = key
        self._uri = bucket.uri(key)
        self._generation = generation
        self._offset = offset
        self._length = length
        # Without gzip here, the service inflates a gzip object and ignores the range.
        headers = {"Accept-Encoding": "gzip", "Range": f"bytes={offset}-{offset + length - 1}"}
        if generation is None:
            headers["Cache-Control"] = "no-cache"  # A public object may be served stale otherwise.
        url = bucket.url(object_path(key), "/download", alt="media", generation=generation)
        self._reply = self._transport.send(
            "GET", url, self._uri, headers=headers, accept=(_PAST_THE_END,), stream=True
        )
        self._range = _CONTENT_RANGE.match(self._reply.headers.get("Content-Range", ""))

    def close(self) -> None:
        with self._transport.receiving(self._reply):
            pass

    def describe(self) -> Object | None:
        """Return the object that the headers describe, if they say enough to pin and check it."""
        if self._reply.status == _PAST_THE_END:
            return Object(self._key, 0, 0, None, {})  # As much of it as lies past the offset.
        headers = self._reply.headers
        stored = headers.get("X-Goog-Stored-Content-Length", headers.get("Content-Length"))
        size = self._range[2] if self._range else stored
        generation = headers.get("X-Goog-Generation")
        if not size or not generation:
            return None
        crc = _CRC.search(headers.get("X-Goog-Hash", ""))
        # A long range from the start is most likely the first of several.
        may_become_whole = not self._offset and self._length >= min(int(size), PIECE_SIZE)
        if may_become_whole and not crc:
            return None
        return Object(self._key, int(size), int(generation), crc and crc32c.decode(crc[1]), {})

    def receive(self, buffer: memoryview) -> int:
        """Fill `buffer` as far as the reply goes, return the count, and close."""
        done = 0
        try:
            with self._transport.receiving(self._reply):
                self._seek()
                while done < len(buffer) and (count := self._read(buffer[done:])):
                    done += count
        except Transient:
            if not done:
                raise
        return done

    def _seek(self) -> None:
        """Make sure that the reply's next byte is the one that was asked for."""
        generation = self._reply.headers.get("X-Goog-Generation")
        is_another = generation and self._generation not in (None, int(generation))
        if is_another or self._reply.status == _PAST_THE_END:
            raise replaced(self._uri)
        position = int(self._range[1]) if self._range else 0  # A server may ignore the range.
        while position < self._offset:
            count = self._read(memoryview(bytearray(min(self._offset - position, PIECE_SIZE))))
            if not count:
                break
            position += count
        if position != self._offset:
            raise Transient(f"the reply does not hold byte {self._offset}")

    def _read(self, buffer: memoryview) -> int:
        return self._transport.read_into(self._reply, buffer[:PIECE_SIZE])


def replaced(uri: str) -> Changed:
    return Changed("the file was replaced or deleted while it was read", uri)
