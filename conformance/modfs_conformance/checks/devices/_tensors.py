"""What the checks of a device share."""

from __future__ import annotations

from typing import Any

import numpy as np

import modfs.runtime as rt
from modfs.runtime.specs import Array, DType


def on(device: rt.Device, values: Any, dtype: Any = None) -> rt.Tensor:
    with rt.device(device.name):
        return rt.tensor(values, dtype)


def noise(dtype: DType, shape: tuple[int, ...]) -> Array:
    """Return arbitrary bits, so that floats include NaNs and subnormal numbers."""
    limit = 2 if dtype.kind == "b" else 256
    count = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(0).integers(limit, size=count, dtype="u1").view(dtype).reshape(shape)
    )


def assert_identical(seen: Array, expected: Array) -> None:
    assert (seen.dtype, seen.shape) == (expected.dtype, expected.shape)
    assert seen.tobytes() == expected.tobytes()
