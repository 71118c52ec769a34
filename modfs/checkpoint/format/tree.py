"""The tree of a state, as the index holds it.

A *skeleton* is a state that has a `StoredTensor` in the place of each array.
"""

from __future__ import annotations

import base64
import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.names import is_unicode
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.per_rank import PerRank
from modfs.dtypes import DTYPES, dtype_name

_EXACT_IN_JSON = 1 << 53


class RankValues(list[Any]):
    """In a skeleton, one value for each of the ranks that saved it."""


def encode_scalar(value: Any) -> Any:
    """Return the JSON for a plain value that holds no other, or raise `ValueError`."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        if is_unicode(value):
            return str.__str__(value)
        return {"str": _to_base64(value.encode(errors="surrogatepass"))}
    if isinstance(value, bytes):
        return {"bytes": _to_base64(value)}
    if isinstance(value, np.generic):  # Before float, of which NumPy's float64 is a subclass.
        dtype = dtype_name(value.dtype)
        if dtype not in DTYPES:
            raise ValueError(f"the dtype {dtype} is not supported")
        return {"scalar": np.asarray(value).tobytes().hex(), "dtype": dtype}
    if isinstance(value, int):
        return int(value) if abs(value) <= _EXACT_IN_JSON else {"int": hex(value)}
    return float(value) if math.isfinite(value) else {"float": struct.pack("<d", value).hex()}


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(node: Any, tensors: Sequence[StoredTensor], depth: int = 0) -> Any:
    """Return the skeleton that JSON stands for, or raise `ValueError`."""
    if type(node) is list:
        (number,) = node
        if type(number) is not int or not 0 <= number < len(tensors):
            raise ValueError(f"there is no tensor {number!r:.80}")
        return tensors[number]
    if type(node) is not dict:
        return node
    if depth > MAX_DEPTH:
        raise ValueError(f"the tree is nested more than {MAX_DEPTH} deep")

    def children(nodes: list[Any]) -> list[Any]:
        return [decode(child, tensors, depth + 1) for child in nodes]

    match node:
        case {"dict": list(values), "keys": list(encoded)}:
            keys = [key if type(key) is str else decode(key, (), depth + 1) for key in encoded]
            if not set(map(type, keys)) <= {str, int}:
                raise ValueError("a key is neither a str nor an int")
            items = zip(keys, children(values), strict=True)
            if "metadata" not in node:
                return dict(items)
            return with_metadata(items, decode(node["metadata"], tensors, depth + 1))
        case {"list": list(values)}:
            return children(values)
        case {"tuple": list(values)}:
            return tuple(children(values))
        case {"ranks": list(values)}:
            return RankValues(children(values))
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(digits)} if len(digits) == 16:
            return np.frombuffer(bytes.fromhex(digits), "<f8").item()
        case {"str": str(text)}:
            return base64.b64decode(text, validate=True).decode(errors="surrogatepass")
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"scalar": str(digits), "dtype": str(dtype)} if dtype in DTYPES:
            (scalar,) = np.frombuffer(bytes.fromhex(digits), DTYPES[dtype])
            return scalar
    raise ValueError(f"{node!r:.80} is not a node of a tree")


def with_metadata(items: Iterable[tuple[Any, Any]], metadata: Any) -> dict[Any, Any]:
    """Return a dict as `torch.nn.Module.state_dict` makes them."""
    result = OrderedDict(items)
    vars(result)["_metadata"] = metadata
    return result


def fill(skeleton: Any, array_for: Callable[[StoredTensor], Any]) -> Any:
    """Return the state that has an array in the place of each of a skeleton's tensors."""
    cls = type(skeleton)
    if cls is StoredTensor:
        return array_for(skeleton)
    if cls is dict:
        return {key: fill(child, array_for) for key, child in skeleton.items()}
    if cls is OrderedDict:
        items = ((key, fill(child, array_for)) for key, child in skeleton.items())
        return with_metadata(items, fill(skeleton._metadata, array_for))
    if isinstance(skeleton, list | tuple):
        children = [fill(child, array_for) for child in skeleton]
        return tuple(children) if cls is tuple else children
    return PerRank(fill(skeleton.value, array_for)) if cls is PerRank else skeleton
