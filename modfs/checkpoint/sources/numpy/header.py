"""What a `.npy` file says before its values. If it is malformed, this raises `ValueError`."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

from numpy.lib import format as npy

from modfs.checkpoint.format.tensors import StoredSpec, make_spec
from modfs.dtypes import DTYPES, dtype_name
from modfs.errors import Unimplemented

MAGIC = b"\x93NUMPY"
MAX_TEXT_SIZE = 10_000
"""NumPy's own limit, since the header is parsed as a Python literal."""
# NumPy writes the types of ml_dtypes as raw bytes, but with a byte order, which raw bytes lack.
_UNNAMED = re.compile(rb"'descr': *'<(V2|V1|f1)'")
_VERSIONS = {
    (1, 0): (2, npy.read_array_header_1_0),
    (2, 0): (4, npy.read_array_header_2_0),
    (3, 0): (4, npy.read_array_header_2_0),  # It differs only in how fields' names are encoded.
}


class Header(NamedTuple):
    size: int
    spec: StoredSpec
    is_column_major: bool
    swaps: bool
    """Whether the values are of the other byte order."""


def read_header(blocks: Iterator[bytes]) -> Header | str:
    """Return the header that the blocks begin with, or what the array is if it is no tensor."""
    data = b""

    def first(size: int) -> bytes:
        nonlocal data
        while len(data) < size:
            if not (block := next(blocks, b"")):
                raise ValueError("it is cut short inside a header")
            data += block
        return data[:size]

    version = npy.read_magic(io.BytesIO(first(npy.MAGIC_LEN)))
    if version not in _VERSIONS:
        raise Unimplemented(f"this is version {version[0]}.{version[1]} of NumPy's .npy format")
    width, parse = _VERSIONS[version]
    length = int.from_bytes(first(npy.MAGIC_LEN + width)[-width:], "little")
    if length > MAX_TEXT_SIZE:
        if b"'descr': [" in first(64):
            return "a structured array"
        raise ValueError(f"a header claims {length} bytes, over the limit of {MAX_TEXT_SIZE}")
    size = npy.MAGIC_LEN + width + length
    unnamed = _UNNAMED.search(text := first(size)[npy.MAGIC_LEN :])
    if unnamed and unnamed[1] != b"V2":
        return "an array of a one-byte type, such as float8, that the file does not name"
    try:
        shape, is_column_major, dtype = parse(io.BytesIO(text))
    except (SyntaxError, tokenize.TokenError, MemoryError, OverflowError) as error:
        raise ValueError(f"a header cannot be parsed: {error}") from None
    if dtype.hasobject:
        return "an array of Python objects, which only a pickle could rebuild"
    name = "bfloat16" if unnamed else dtype_name(dtype)
    if name not in DTYPES:
        return "a structured array" if dtype.names else f"an array of {name}"
    spec = make_spec("numpy", name, shape)
    return Header(size, spec, is_column_major and len(shape) > 1, not dtype.isnative)
