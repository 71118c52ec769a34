"""What is known of a value before it is computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from modfs.dtypes import RUNTIME_DTYPES
from modfs.dtypes import Array as Array
from modfs.errors import InvalidArgument

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int | None, ...] | None
"""None stands for an unknown dimension, or for an unknown rank."""

_SUPPORTED = {dtype: dtype for dtype in RUNTIME_DTYPES.values()}
_FLOATING = frozenset(dtype for name, dtype in RUNTIME_DTYPES.items() if "float" in name)


class Spec(NamedTuple):
    """What is known of a value before it is computed.

    Args:
        dtype: A NumPy dtype.
        shape: The sizes, with None for one that is unknown, or None if the rank is unknown. An
            eager tensor's shape is always fully known.
        value: In a graph, the elements of a short integer vector, as far as they are known.
    """

    dtype: DType
    shape: Shape
    value: tuple[int | None, ...] | None = None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}[{','.join('?' if n is None else str(n) for n in self.shape)}]"

    def admits(self, other: Spec) -> bool:
        """Whether one value could have both specs.

        Args:
            other: It must have the same dtype, and the same sizes wherever both know them.
        """
        if self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        pairs = zip(self.shape, other.shape, strict=False)
        return len(self.shape) == len(other.shape) and all(None in p or p[0] == p[1] for p in pairs)


def as_dtype(dtype: Any) -> DType:
    """Return the runtime's dtype for a name, a NumPy dtype or a scalar type."""
    try:
        found = np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
        return _SUPPORTED[found if found.isnative else found.newbyteorder("=")]
    except (KeyError, TypeError):
        raise InvalidArgument(
            f"the dtype {dtype} is not one of {', '.join(RUNTIME_DTYPES)}"
        ) from None


def is_floating(dtype: DType) -> bool:
    """Whether `dtype` is a real floating-point type. NumPy's `kind` does not say so of bfloat16."""
    return dtype in _FLOATING


limits: Callable[[DType], Any] = ml_dtypes.finfo
"""NumPy's `finfo`, for bfloat16 and float8 too."""
