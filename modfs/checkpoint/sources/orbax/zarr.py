"""The Zarr arrays, of version 2 or 3, in which Orbax keeps its tensors."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import google_crc32c
import numpy as np

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE
from modfs.checkpoint.format.tensors import Box, Shape, make_shape, make_spec
from modfs.checkpoint.sources.decoded.compression import CODECS, MAX_RATIO
from modfs.checkpoint.sources.decoded.extents import RUN_SIZE
from modfs.checkpoint.sources.decoded.runs import Part, Run, plain, runs_of
from modfs.checkpoint.sources.orbax.store import Store, Value, cut, size_of
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss

MAX_CHUNKS = 1_000_000
"""In one array."""
MAX_UNSTORED_SIZE = 1 << 36
"""The bytes of one array that may be left out for being zeros."""
_ABSENT = (1 << 64) - 1
_CODES = {dtype.str[1:]: name for name, dtype in DTYPES.items() if dtype.isbuiltin == 1}
_CHECKED_INDEX = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


class Unsupported(Exception):
    """A healthy array that cannot be read. The message says what it is."""


class ZarrArray:
    """One array of a store. `is_dense` says that no chunk was left out for being all zeros."""

    def __init__(self, store: Store, name: str, kind: str, is_dense: bool, verify: bool) -> None:
        self._store, self._name, self._verify = store, name, verify
        self._inner: Shape | None = None
        self._is_column_major = False
        self._lead: list[str] = []
        for file, parse in ((".zarray", self._parse_2), ("zarr.json", self._parse_3)):
            if (value := store.get(f"{name}/{file}")) is not None:
                blamed = store.file_of(f"{name}/{file}")
                store.files.check_limit(blamed, size_of(value), MAX_HEADER_SIZE, "bytes")
                with store.files.parsing(blamed, "the description of a Zarr array"):
                    document = json.loads(b"".join(store.blocks(value)))
                    dtype = parse(document)
                    if dtype not in DTYPES:
                        raise Unsupported(f"an array of {dtype}")
                    if self._codec not in CODECS:
                        raise Unsupported(f"an array that is compressed with {self._codec}")
                    self.spec = make_spec(kind, dtype, document["shape"])
                    self._dtype = DTYPES[dtype]
                    # With no fill value, every chunk is written.
                    self.may_lack_chunks = not is_dense and document["fill_value"] in (0, [0, 0])
                    count = math.prod(_grid(self.spec.shape, self._outer))
                    if self._inner is not None:
                        count *= math.prod(_grid(self._outer, self._inner))
                store.files.check_limit(blamed, count, MAX_CHUNKS, f"chunks in {name!r}")
                return
        raise self._damage(f"{name}/.zarray", "is missing")

    def _parse_2(self, document: Any) -> str:
        self._outer = make_shape(document["chunks"])
        self._codec = (document["compressor"] or {"id": None})["id"]
        self._is_column_major = {"C": False, "F": True}[document["order"]]
        self._separator = document.get("dimension_separator", ".")
        if document.get("filters"):
            raise Unsupported("an array with Zarr filters")
        code = str(document["dtype"])
        self._swaps = code.startswith(">")
        return _CODES.get(code[1:], code) if code.startswith(("<", ">", "|")) else code

    def _parse_3(self, document: Any) -> str:
        self._outer = make_shape(document["chunk_grid"]["configuration"]["chunk_shape"])
        keys = document["chunk_key_encoding"]
        separator, self._lead = {"default": ("/", ["c"]), "v2": (".", [])}[keys["name"]]
        self._separator = keys.get("configuration", {}).get("separator", separator)
        codecs = document["codecs"]
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            sharding = codecs[0]["configuration"]
            self._inner, codecs = make_shape(sharding["chunk_shape"]), sharding["codecs"]
            place = sharding.get("index_location", "end")
            if sharding["index_codecs"] != _CHECKED_INDEX or place != "end":
                raise Unsupported("an array whose shards have an unusual index")
            if any(
                size % step for size, step in zip(self._outer, self._inner, strict=True) if step
            ):
                raise ValueError("its chunks do not divide its shards")
        names = [codec["name"] for codec in codecs]
        if names[0] != "bytes" or len(names) > 2:
            raise Unsupported(f"an array with the Zarr codecs {', '.join(names)}")
        self._codec = names[1] if names[1:] else None
        self._swaps = codecs[0].get("configuration", {}).get("endian") == "big"
        return str(document["data_type"])

    def _damage(self, key: str, what: str) -> DataLoss:
        message = f"the array {self._name!r} is damaged: {key} {what}"
        return self._store.files.damage(self._store.file_of(key), message)

    def parts(self) -> list[Part]:
        """Find each chunk, and check that it is there."""
        parts = []
        self._unstored = 0
        for place, box in _tiles(self.spec.shape, self._outer):
            key = f"{self._name}/{str(self._separator).join([*self._lead, *map(str, place)]) or 0}"
            value = self._store.get(key)
            if self._inner is None or value is None:
                parts.append(self._part(key, box, value))
                continue
            tiles = [boxes.shift(tile, box.offsets) for _, tile in _tiles(self._outer, self._inner)]
            for tile, chunk in zip(tiles, self._unshard(key, value, len(tiles)), strict=True):
                if all(at < size for at, size in zip(tile.offsets, self.spec.shape, strict=True)):
                    parts.append(self._part(key, tile, chunk))
        return parts

    def _unshard(self, key: str, shard: Value, count: int) -> Iterator[Value | None]:
        """Yield the chunks of a shard, which ends in their offsets and sizes and a checksum."""
        end = size_of(shard) - 16 * count - 4
        if end < 0:
            raise self._damage(key, "is cut short")
        index = b"".join(self._store.blocks(cut(shard, end, size_of(shard))))
        if self._verify and google_crc32c.value(index[:-4]) != int.from_bytes(index[-4:], "little"):
            raise self._damage(key, "is cut short, or its index fails its checksum")
        for start, size in np.frombuffer(index[:-4], "<u8").reshape(count, 2).tolist():
            if start != _ABSENT and start + size > end:
                raise self._damage(key, "has a chunk that lies outside it")
            yield None if start == _ABSENT else cut(shard, start, start + size)

    def _part(self, key: str, box: Box, value: Value | None) -> Part:
        nbytes = math.prod(box.shape) * self._dtype.itemsize
        if value is None:
            if not self.may_lack_chunks:
                raise self._damage(key, "is missing, or a part of it is")
            self._unstored += nbytes
            what = f"bytes or more of {self._name!r} in chunks that are not stored"
            blamed = self._store.file_of(key)
            self._store.files.check_limit(blamed, self._unstored, MAX_UNSTORED_SIZE, what)
            return Part(box, self._zeros)
        stored = size_of(value)
        if nbytes > stored * MAX_RATIO or (self._codec is None and nbytes != stored):
            raise self._damage(key, f"has {stored} bytes, which cannot hold {nbytes}")
        if self._codec is None and not isinstance(value, bytes):
            decode = plain(self._store.files, [value], self._dtype, self._swaps)
            return Part(box, decode, self._is_column_major)
        return Part(box, partial(self._decode, key, value, nbytes), self._is_column_major)

    def _zeros(self, start: int, stop: int) -> Iterator[Run]:
        zeros = np.zeros(min(stop - start, RUN_SIZE // self._dtype.itemsize), self._dtype)
        return ((at, zeros[: stop - at]) for at in range(start, stop, len(zeros)))

    def _decode(self, key: str, value: Value, nbytes: int, start: int, stop: int) -> Iterator[Run]:
        def blocks() -> Iterator[bytes]:
            left = nbytes
            try:
                for block in CODECS[self._codec](self._store.blocks(value)):
                    if (left := left - len(block)) < 0:
                        break
                    yield block
            except ValueError as error:
                raise self._damage(key, f"cannot be decompressed: {error}") from None
            if left:
                raise self._damage(key, f"is cut short, or holds other than {nbytes} bytes")

        return runs_of(blocks(), self._dtype, 0, self._swaps)


def _grid(shape: Shape, chunk: Shape) -> Shape:
    if len(shape) != len(chunk) or 0 in chunk:
        raise ValueError(f"chunks of {list(chunk)} do not suit the shape {list(shape)}")
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def _tiles(shape: Shape, chunk: Shape) -> Iterator[tuple[Shape, Box]]:
    """Yield the place in the grid, and the box, of each chunk in row-major order."""
    for place in itertools.product(*map(range, _grid(shape, chunk))):
        yield place, Box(tuple(at * step for at, step in zip(place, chunk, strict=True)), chunk)
