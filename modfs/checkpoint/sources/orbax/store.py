"""The keys and values below an Orbax item: plain files, or the entries of an OCDBT database."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

import google_crc32c

from modfs import uri as uris
from modfs.checkpoint.format.limits import MAX_INDEX_SIZE
from modfs.checkpoint.sources.decoded.compression import unzstd
from modfs.checkpoint.sources.decoded.extents import Extent, ExtentFiles
from modfs.checkpoint.sources.decoded.extras import library
from modfs.errors import DataLoss, Unimplemented

MANIFEST = "manifest.ocdbt"
MAX_NODE_SIZE = 1 << 27
_NODE_HEADER = 14
"""A magic number, the length, the version and whether the body is compressed."""

Value: TypeAlias = Extent | bytes
"""Where a value lies, or the value itself if the database keeps it beside its key."""


class Store:
    """A directory's files, by their paths."""

    def __init__(self, files: ExtentFiles, prefix: str) -> None:
        self.files = files
        self._prefix = prefix
        self._values: dict[str, Value | None] = {}
        self._list()

    def _list(self) -> None:
        directory = self.files.directory
        for entry in (
            directory.child(self._prefix[:-1]) if self._prefix else directory
        ).list_tree():
            if not entry.is_dir and all(map(uris.is_name, entry.name.split("/"))):
                self._values[entry.name] = None
                if entry.stat and not entry.is_link:
                    self.files.sizes[self._prefix + entry.name] = entry.stat.size

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: str) -> Value | None:
        if key not in self._values:
            return None
        value = self._values[key]
        if isinstance(value, Extent):
            self.files.require(value)
        return self.files.whole(self._prefix + key) if value is None else value

    def file_of(self, key: str) -> str:
        """Name the file to blame for what a key holds or lacks."""
        return self._prefix + key

    def blocks(self, value: Value) -> Iterator[bytes]:
        return iter([value]) if isinstance(value, bytes) else self.files.blocks(value)


def size_of(value: Value) -> int:
    return len(value) if isinstance(value, bytes) else value.size


def cut(value: Value, start: int, stop: int) -> Value:
    return value[start:stop] if isinstance(value, bytes) else value.within(start, stop)


class Database(Store):
    """The newest version of an OCDBT database.

    TensorStore has no way to read through another library. So each node of the tree is fetched
    here, and handed to it in memory to be decoded.
    """

    def file_of(self, key: str) -> str:
        value = self._values.get(key)
        return value.name if isinstance(value, Extent) else self._prefix + MANIFEST

    def _list(self) -> None:
        self._decoded = 0
        manifest = self.files.whole(self._prefix + MANIFEST)
        with self.files.parsing(manifest.name, "an OCDBT manifest"):
            root = self._decode(manifest, is_manifest=True)["versions"][-1]["root"]
            pending = [(*self._locate(root["location"], ""), b"")] if "location" in root else []
        seen = set()
        while pending:
            node, base, prefix = pending.pop()
            with self.files.parsing(node.name, "a part of an OCDBT database"):
                if node in seen:
                    raise ValueError("the tree reaches a node twice")
                seen.add(node)
                for entry in self._decode(node, is_manifest=False)["entries"]:
                    if "location" in entry:
                        common = prefix + entry["subtree_common_prefix"]
                        pending.append((*self._locate(entry["location"], base), common))
                        continue
                    key = (prefix + entry["key"]).decode()
                    self._spend(len(key))
                    if "inline_value" in entry:
                        self._values[key] = entry["inline_value"]
                    else:
                        self._values[key], _ = self._locate(entry["indirect_value"], base)

    def _locate(self, reference: str, base: str) -> tuple[Extent, str]:
        """Return the range that a node refers to, and the path that references there start from."""
        _, step, path, start, size = map(unquote, reference.split(":"))
        name = self._prefix + base + step + path
        if not all(map(uris.is_name, name.split("/"))):
            raise ValueError(f"it names {name!r}, not a file inside its directory")
        return Extent(name, int(start), int(size)), base + step

    def _spend(self, size: int) -> None:
        self._decoded += size
        if self._decoded > MAX_INDEX_SIZE:
            raise DataLoss(f"the database's tree is over the limit of {MAX_INDEX_SIZE} bytes")

    def _decode(self, node: Extent, is_manifest: bool) -> Any:
        tensorstore = library("tensorstore", "Orbax checkpoints", "orbax")
        self.files.require(node)
        self.files.check_limit(node.name, node.size, MAX_NODE_SIZE, "bytes in one node")
        data = self.files.read(node)
        if len(data) < _NODE_HEADER + 4:
            raise ValueError("a node is cut short")
        if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("a node fails its checksum")
        if data[_NODE_HEADER - 2]:
            raise Unimplemented("this is a newer kind of OCDBT database than modfs reads")
        body, size = iter([data[_NODE_HEADER:-4]]), 0
        for block in unzstd(body) if data[_NODE_HEADER - 1] else body:
            size += len(block)
            self.files.check_limit(node.name, size, MAX_NODE_SIZE, "bytes or more in one node")
        self._spend(size)
        memory = tensorstore.KvStore.open({"driver": "memory"}).result()
        memory[MANIFEST if is_manifest else "node"] = data
        reference = None if is_manifest else f"btreenode::node:0:{len(data)}"
        return tensorstore.ocdbt.dump(memory, reference).result()
