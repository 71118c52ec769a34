"""What a GGUF file says before its tensors. If it is malformed, this raises `ValueError`.

The gguf library's reader maps a local file, so it cannot take its bytes from a store.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH, check_tensor_count
from modfs.checkpoint.format.tensors import MAX_DIMENSIONS, Shape
from modfs.checkpoint.sources.decoded.extents import Scanner
from modfs.errors import DataLoss, Unimplemented

MAGIC = b"GGUF"
MAX_VALUES = 5_000_000
_VERSIONS = (2, 3)
_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_SMALLEST_FIELD, _SMALLEST_TENSOR = 13, 24


class TensorEntry(NamedTuple):
    name: str
    shape: Shape
    """In NumPy's order, which is the reverse of the file's."""
    code: int
    """Of its type."""
    offset: int


class Header:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._values = 0
        if scanner.take(4) != MAGIC:
            raise ValueError("it does not begin with GGUF")
        stamp = scanner.take(4)
        self.is_big_endian = stamp.startswith(b"\0\0")
        self._order = ">" if self.is_big_endian else "<"
        version = int.from_bytes(stamp, "big" if self.is_big_endian else "little")
        if not 0 < version < 256:
            raise ValueError(f"its version is {version}")
        if version not in _VERSIONS:
            raise Unimplemented(f"this is version {version} of GGUF, and modfs reads 2 and 3")
        tensors, fields = self._number("Q"), self._number("Q")
        scanner.expect(tensors * _SMALLEST_TENSOR + fields * _SMALLEST_FIELD)
        check_tensor_count(tensors)
        self._count(fields)
        self.fields = {self._name(): self._value(self._number("I"), 0) for _ in range(fields)}
        if len(self.fields) < fields:
            raise ValueError("a key is there twice")
        self.tensors = [self._tensor() for _ in range(tensors)]
        self.alignment = self.fields.get("general.alignment", _ALIGNMENT)
        if type(self.alignment) is not int or self.alignment <= 0:
            raise ValueError(f"its alignment is {self.alignment!r}")
        self.size = self.aligned(scanner.position)

    def aligned(self, offset: int) -> int:
        padding: int = -offset % self.alignment
        return offset + padding

    def _number(self, code: str) -> Any:
        return self._scanner.number(self._order + code)

    def _name(self) -> str:
        return self._scanner.take(self._number("Q")).decode()

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise DataLoss(f"its metadata has more values than the limit of {MAX_VALUES}")

    def _value(self, code: int, depth: int) -> Any:
        if code in _NUMBERS:
            return self._number(_NUMBERS[code])
        if code == _STRING:  # A vocabulary may hold a part of a character.
            return self._scanner.take(self._number("Q")).decode(errors="backslashreplace")
        if code != _ARRAY:
            raise ValueError(f"a value has the unknown type {code}")
        if depth > MAX_DEPTH:
            raise DataLoss(f"its metadata is nested more than {MAX_DEPTH} deep")
        code, count = self._number("I"), self._number("Q")
        self._scanner.expect(count)
        self._count(count)
        if code in _NUMBERS:
            dtype = np.dtype(self._order + _NUMBERS[code])
            return np.frombuffer(self._scanner.take(count * dtype.itemsize), dtype).tolist()
        return [self._value(code, depth + 1) for _ in range(count)]

    def _tensor(self) -> TensorEntry:
        name, rank = self._name(), self._number("I")
        if rank > MAX_DIMENSIONS:
            raise ValueError(f"{name!r} has {rank} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        return TensorEntry(name, shape, self._number("I"), self._number("Q"))
