"""Walking a state in msgpack, as Flax and Orbax write it, without reading its arrays.

The msgpack library can pass over a value only by reading it, which would fetch the whole file.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.names import join
from modfs.checkpoint.format.tensors import StoredSpec, make_spec
from modfs.checkpoint.sources.decoded.extents import Extent, ExtentFiles, Scanner
from modfs.checkpoint.sources.decoded.runs import plain
from modfs.checkpoint.sources.decoded.source import SKIPPED, DecodedSource
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss, Unimplemented

MAX_VALUES = 5_000_000
SIGN = re.compile(rb"(?s)(?:[\x81-\x8f]|\xde..)(?:[\xa1-\xbf]|\xd9.)[ -~]")
"""How a dict begins whose first key is a name."""

_CHUNKED = "__msgpack_chunked_array__"
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: f">{code}" for at, code in enumerate("fdBHIQbhiq")}
# By its first byte, the type of a value that has a length: with that length, or with its layout.
_SIZED: dict[int, tuple[str, int | str]] = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("str", size) for size in range(32)},
    **{0xD4 + power: ("ext", 1 << power) for power in range(5)},
    **{
        first + at: (kind, f">{code}")
        for kind, first, codes in [
            ("bytes", 0xC4, "BHI"),
            ("ext", 0xC7, "BHI"),
            ("str", 0xD9, "BHI"),
            ("list", 0xDC, "HI"),
            ("map", 0xDE, "HI"),
        ]
        for at, code in enumerate(codes)
    },
}


class _Array(NamedTuple):
    spec: StoredSpec
    extents: list[Extent]


class _Foreign(NamedTuple):
    what: str


def read_state(source: DecodedSource, files: ExtentFiles, name: str, place: str | None) -> Any:
    """Return a file's skeleton, whose tensors are added to `source`, as if it lay at `place`."""

    def outline(node: Any, place: str | None) -> Any:
        if type(node) is dict and _CHUNKED in node:
            node = _unchunk(node)
        if type(node) is _Foreign:
            return source.skip(place, node.what)
        if type(node) is _Array:
            return source.add_whole(node.spec, plain(files, node.extents, DTYPES[node.spec.dtype]))
        if type(node) is dict:
            items = {}
            for key, child in node.items():
                if type(key) not in (str, int):
                    source.skip(join(place, repr(key)), f"under a key of type {type(key).__name__}")
                elif (found := outline(child, join(place, key))) is not SKIPPED:
                    items[key] = found
            return items
        if type(node) in (list, tuple):  # Positions stay true.
            children = (outline(child, join(place, at)) for at, child in enumerate(node))
            return type(node)(None if child is SKIPPED else child for child in children)
        return node

    with files.parsing(name, "Flax's msgpack"):
        scanner = Scanner(files, name)
        tree = _Parser(scanner).value(0)
        if scanner.left:
            raise ValueError(f"{scanner.left} bytes follow the state")
        if type(tree) is _Foreign:
            raise Unimplemented(f"the msgpack file holds only {tree.what}")
        return outline(tree, place)


def _unchunk(node: dict[str, Any]) -> _Array | _Foreign:
    """Join an array that was cut up, since msgpack holds no value of 2 GiB."""
    shape, chunks = (
        [node[key][str(at)] for at in range(len(node[key]))] for key in ("shape", "chunks")
    )
    if type(chunks[0]) is _Foreign:
        return chunks[0]
    (dtype,) = {chunk.spec.dtype for chunk in chunks}
    spec = make_spec("numpy", dtype, shape)
    if sum(chunk.spec.nbytes for chunk in chunks) != spec.nbytes:
        raise ValueError("an array's chunks do not add up to its shape")
    return _Array(spec, [extent for chunk in chunks for extent in chunk.extents])


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._values = 0

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise DataLoss(f"the state is nested more than {MAX_DEPTH} deep")
        (tag,) = self._scanner.take(1)
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _NUMBERS:
            return self._scanner.number(_NUMBERS[tag])
        kind, size = self._sized(tag)
        if kind == "ext":
            return self._extension(size, depth + 1)
        if kind in ("str", "bytes"):
            data = self._scanner.take(size)
            return data.decode() if kind == "str" else data
        self._values += size
        if self._values > MAX_VALUES:
            raise DataLoss(f"the state has more values than the limit of {MAX_VALUES}")
        if kind == "list":
            return [self.value(depth + 1) for _ in range(size)]
        items = {self.value(depth + 1): self.value(depth + 1) for _ in range(size)}
        if len(items) < size:
            raise ValueError("a key is there twice")
        return items

    def _sized(self, tag: int) -> tuple[str, int]:
        if tag not in _SIZED:
            raise ValueError(f"the byte {tag:#x} is out of place")
        kind, length = _SIZED[tag]
        size = length if isinstance(length, int) else self._scanner.number(length)
        self._scanner.expect(size)
        return kind, size

    def _extension(self, size: int, depth: int) -> Any:
        code = self._scanner.number("b")
        end = self._scanner.position + size
        found: Any
        if code in (_ARRAY, _SCALAR):
            found = self._array(depth, is_scalar=code == _SCALAR)
        elif code == _COMPLEX:
            real, imaginary = self.value(depth)
            found = complex(real, imaginary)
        elif code == _TUPLE:
            found = tuple(self.value(depth))
        else:
            self._scanner.skip(size)
            found = _Foreign(f"a value of msgpack's extension type {code}")
        if self._scanner.position != end:
            raise ValueError("an array or a number does not fill the room that it claims")
        return found

    def _array(self, depth: int, is_scalar: bool) -> Any:
        if self._scanner.take(1) != b"\x93":
            raise ValueError("an array is not a shape, a dtype and bytes")
        shape, dtype = self.value(depth), self.value(depth)
        kind, size = self._sized(self._scanner.take(1)[0])
        if kind != "bytes" or not re.fullmatch(r"[\w\[\]]+", dtype):
            raise ValueError("an array is not a shape, a dtype and bytes")
        if dtype not in DTYPES:
            self._scanner.skip(size)
            return _Foreign(f"an array of {dtype}")
        spec = make_spec("numpy", dtype, shape)
        if spec.nbytes != size:
            raise ValueError(f"{size} bytes do not make {dtype}{shape}")
        if is_scalar:
            (scalar,) = np.frombuffer(self._scanner.take(size), DTYPES[dtype])
            return scalar
        return _Array(spec, [self._scanner.skip(size)])
