"""A `torch.Size` is stored as a tuple, so the checkpoint's metadata says which tuples were sizes.

The target cannot, since PyTorch makes tuples of its sizes before a reader sees it. A mark is True
for a size. For a container it has the marks of its children that hold any, by their positions.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from modfs.errors import DataLoss

_KEY = "torch_sizes"


def as_metadata(values: Mapping[str, Any]) -> dict[str, str]:
    marks = {name: mark for name, value in values.items() if (mark := _mark(value))}
    return {_KEY: json.dumps(marks)} if marks else {}


def marks_in(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the marks of a checkpoint's values, by their flat names."""
    try:
        return dict(json.loads(metadata.get(_KEY, "{}")))
    except (RecursionError, TypeError, ValueError):
        raise DataLoss(f"the metadata {_KEY!r} is not a JSON object") from None


def restored(value: Any, mark: Any) -> Any:
    if mark is True and type(value) is tuple and set(map(type, value)) <= {int}:
        return torch.Size(value)
    if type(mark) is not dict or not isinstance(value, dict | list | tuple):
        return value
    children = [restored(child, mark.get(str(at))) for at, child in enumerate(_children(value))]
    if isinstance(value, dict):
        value.update(zip(list(value), children, strict=True))
        return value
    return type(value)(children)


def _mark(value: Any) -> Any:
    if type(value) is torch.Size:
        return True
    return {at: mark for at, child in enumerate(_children(value)) if (mark := _mark(child))}


def _children(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()
