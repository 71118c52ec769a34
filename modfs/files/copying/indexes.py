"""What copying needs to know of an index: whether it is sound, and which files it commits."""

from __future__ import annotations

import json
import operator
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from modfs import uri as uris
from modfs.errors import Error, Unimplemented
from modfs.files.copying.integrity import INDEX_FORMAT, INDEX_OPENING, is_our_index, is_sealed
from modfs.files.copying.order import INDEX_NAME, SHARD_NAME
from modfs.files.copying.shards import MALFORMED, Expected, damaged
from modfs.files.location import Location
from modfs.files.rereading import read_settled


class HeldStamp(NamedTuple):
    epoch: int
    token: str
    step: int


def read_surely(location: Location, opening: bytes) -> bytes:
    return read_settled(location.read_bytes, partial(is_sealed, opening), location.uri)


class HeldIndex:
    """One version of a `*.index.json`, held so that what is published is what was acted on.

    `among_ours` says that a save or a manager wrote its neighbours, so it cannot be just any file.
    """

    def __init__(self, root: Location, name: str, *, among_ours: bool = False) -> None:
        self.name = name
        self.location = root.child(name)
        self.data = read_surely(self.location, INDEX_OPENING)
        self.fault: Error | None = None
        """Why it must not be copied."""
        self.save_id: str | None = None
        """Only a sound one of ours has one. Other tools give new content the same shard names."""
        self.stamp: HeldStamp | None = None
        self.expected: dict[str, Expected] = {}

        document: dict[str, Any] = {}
        values: set[str] = set()
        with suppress(*MALFORMED):
            document = {**json.loads(self.data)}
            values = {value for value in document["weight_map"].values() if isinstance(value, str)}
        is_ours = self.data.startswith(INDEX_OPENING) or is_our_index(document)
        if posixpath.basename(name) == INDEX_NAME and (is_ours or (among_ours and not values)):
            self._read_ours(document)
        names = (self._beside(value) for value in values if uris.are_names(value.split("/")))
        self.shards = frozenset(self.expected or (() if self.fault else names))
        """Their names below `root`."""

    def _beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.name), name)

    def _read_ours(self, document: dict[str, Any]) -> None:
        if not is_sealed(INDEX_OPENING, self.data):
            self.fault = damaged("the index does not match its checksum", self.location)
            return
        try:
            section = document["modfs"]
            if section["format"] > INDEX_FORMAT:
                self.fault = Unimplemented(
                    f"the checkpoint has format {section['format']}, which this modfs cannot "
                    "verify; upgrade modfs, or copy its files one by one",
                    self.location.uri,
                )
                return
            expected = {self._beside(row["name"]): _expected(row) for row in section["shards"]}
            self.save_id, self.expected = str(section["save_id"]), expected
        except MALFORMED:
            self.fault = damaged("the index is malformed", self.location)
        with suppress(*MALFORMED):  # Only a manager's saves have a stamp.
            stamp = document["modfs"]["stamp"]
            self.stamp = HeldStamp(int(stamp["epoch"]), stamp["token"], stamp["step"])

    def is_replaced(self) -> bool:
        return (
            read_settled(self.location.read_bytes, self.data.__eq__, self.location.uri) != self.data
        )

    def with_suffixes(self, suffixes: Mapping[str, str]) -> bytes:
        """Return an index like this one, in which the names of some shards have grown."""
        document = json.loads(self.data)
        weights = {
            key: old + suffixes.get(self._beside(old), "") if isinstance(old, str) else old
            for key, old in document["weight_map"].items()
        }
        return json.dumps(document | {"weight_map": weights}).encode()


def _expected(row: dict[str, Any]) -> Expected:
    size, header_size = operator.index(row["size"]), operator.index(row["header_size"])
    if not (SHARD_NAME.fullmatch(row["name"]) and 0 <= header_size <= size):
        raise ValueError("not a shard")
    checksums = str(row["header_checksum"]), str(row["checksums"])
    return Expected(size, header_size, *checksums, str(row.get("origin", "")))
