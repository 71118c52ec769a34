"""Blobs that are written in blocks, which the service stages under the blob's own name."""

from __future__ import annotations

import base64
import re
import secrets
import time
from collections.abc import Callable
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from xml.etree import ElementTree

from azure.storage.blob import BlobClient

from modfs.abi import WriteOptions
from modfs.errors import FailedPrecondition
from modfs.object_store import Upload, crc32c
from modfs_azure import records
from modfs_azure.failures import translated

# An id is random, so that no write commits a rival's block, and then says when it was staged.
_OUR_ID = re.compile(rb"[\w-]{20}modfs(\d{11})")
_ID_LENGTH, _SHORTEST_ID = 36, 10


def is_ours(block_id: bytes) -> bool:
    return _OUR_ID.match(block_id) is not None


class Part(NamedTuple):
    id: str
    size: int
    crc: int


class BlockUpload(Upload):
    """One blob on its way in blocks. `discard` is given the ids of an aborted upload."""

    def __init__(
        self,
        blob: BlobClient,
        uri: str,
        options: WriteOptions,
        discard: Callable[[set[bytes]], None],
    ) -> None:
        self._blob = blob
        self._uri = uri
        self._options = options
        self._discard = discard
        self._id_length = _ID_LENGTH
        self._ids: set[bytes] = set()

    def put_part(self, number: int, data: memoryview) -> Part:
        _, headers = records.md5_of(data)
        body: Any = data  # The SDK sends it as it is, without a copy.
        name = self.stage(lambda name: self._blob.stage_block(name, body, headers=dict(headers)))
        return Part(name, len(data), crc32c.extend(0, data))

    def finish(self, parts: list[Part]) -> None:
        crc = 0
        for part in parts:
            crc = crc32c.combine(crc, part.crc, part.size)
        described = records.description(self._blob.blob_name, sum(p.size for p in parts), crc)
        self.commit([part.id for part in parts], described, self._options)

    def abort(self) -> None:
        self._discard(self._ids)

    def stage(self, send: Callable[[str], object]) -> str:
        """Have `send` stage one block under a new id, and return that."""
        length = self._id_length
        name = f"{secrets.token_urlsafe(15)}modfs{int(time.time()):011}".ljust(length)[:length]
        self._ids.add(name.encode())
        try:
            with translated(self._uri):
                send(name)
        except FailedPrecondition as error:
            # A blob's staged blocks must have ids of one length, also those that others left.
            lengths = {len(other) for other in Staging.of(self._blob, self._uri).sizes}
            if length in lengths or not lengths:
                raise
            if min(lengths) < _SHORTEST_ID:
                raise FailedPrecondition(
                    "another program left blocks under this name, with ids too short to tell ours "
                    "from: write a small file there to discard them",
                    self._uri,
                ) from error
            self._id_length = min(lengths)
            return self.stage(send)
        return name

    def commit(self, ids: list[Any], described: dict[str, Any], options: WriteOptions) -> None:
        with translated(self._uri, **records.refusals(options)):
            self._blob.commit_block_list(ids, **records.terms(options, described))


class Staging(NamedTuple):
    """The blocks that wait under one name, or else those of which its blob was made."""

    sizes: dict[bytes, int]
    """By id."""
    seen: datetime
    """When that was so, by the server's clock."""

    @classmethod
    def of(cls, blob: BlobClient, uri: str, kind: str = "uncommitted") -> Staging:
        replies: list[Any] = []
        with translated(uri):
            blob.get_block_list(kind, raw_response_hook=replies.append)
        # From the reply itself, since the SDK decodes only those ids that happen to be text.
        reply = replies[-1].http_response
        sizes = {
            base64.b64decode(block.findtext("Name", "")): int(block.findtext("Size", "0"))
            for block in ElementTree.fromstring(reply.body()).iter("Block")
        }
        return cls(sizes, parsedate_to_datetime(reply.headers["Date"]))

    @property
    def last_touched(self) -> int | None:
        """When the latest block was staged, if modfs staged them all."""
        stamps = [_OUR_ID.match(name) for name in self.sizes]
        return max(int(s[1]) for s in stamps if s) if stamps and all(stamps) else None
