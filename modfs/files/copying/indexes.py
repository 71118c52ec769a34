"""What copying needs to know of a checkpoint: which files an index commits."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping

from modfs import uri as uris
from modfs.files.location import Location


class HeldIndex:
    """One version of a `*.index.json`, held so that what is published is what was acted on."""

    def __init__(self, root: Location, name: str) -> None:
        self.name = name
        self._location = root.child(name)
        self.data = self._location.read_bytes()
        try:
            document = json.loads(self.data)
            values = {value for value in document["weight_map"].values() if isinstance(value, str)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            document, values = {}, set()
        self._document = document
        self.reuses_names = "modfs" not in document
        """Whether a later save may give other content the same shard names, as modfs never does."""
        values = {value for value in values if uris.are_names(value.split("/"))}
        self._values = {posixpath.join(posixpath.dirname(name), value): value for value in values}
        self.shards = frozenset(self._values)
        """Their names below `root`."""

    def is_replaced(self) -> bool:
        return self._location.read_bytes() != self.data

    def with_suffixes(self, suffixes: Mapping[str, str]) -> bytes:
        """Return an index like this one, in which the names of some shards have grown."""
        names = {self._values[shard]: self._values[shard] + end for shard, end in suffixes.items()}
        weights = {key: names.get(old, old) for key, old in self._document["weight_map"].items()}
        return json.dumps(self._document | {"weight_map": weights}).encode()
