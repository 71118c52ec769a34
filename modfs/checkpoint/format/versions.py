"""Which format a checkpoint needs. It is written in the oldest, so that most releases read it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_FORMAT_1_DTYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    | {f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
)
_FORMAT_1_TEXTS = frozenset({"int", "float", "str", "bytes"})


def format_needed(tree: Any, dtypes: Iterable[str]) -> int:
    """Return the oldest format that has every node of a well-formed tree, and these dtypes."""
    if not _FORMAT_1_DTYPES.issuperset(dtypes):
        return 2
    level = [tree]
    while nodes := [node for node in level if type(node) is dict]:
        level = []
        for node in nodes:
            if "dict" in node:
                if dict in map(type, node["keys"]) and any(map(_is_tuple, node["keys"])):
                    return 2
                level += node["dict"]
                level.append(node.get("metadata"))
            elif (children := node.get("list", node.get("tuple", node.get("ranks")))) is not None:
                level += children
            elif _FORMAT_1_TEXTS.isdisjoint(node) and node.get("dtype") not in _FORMAT_1_DTYPES:
                return 2
    return 1


def _is_tuple(node: Any) -> bool:
    return type(node) is dict and "tuple" in node
