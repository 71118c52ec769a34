"""What the checks of a device share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import modfs.runtime as rt


def on(device: rt.Device, values: Any, dtype: Any = None) -> rt.Tensor:
    with rt.device(device.name):
        return rt.tensor(values, dtype)


def noise(dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return arbitrary bits, so that floats include NaNs and subnormal numbers."""
    limit = 2 if dtype.kind == "b" else 256
    count = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(0).integers(limit, size=count, dtype="u1").view(dtype).reshape(shape)
    )


def assert_identical(seen: NDArray[Any], expected: NDArray[Any]) -> None:
    assert (seen.dtype, seen.shape) == (expected.dtype, expected.shape)
    assert seen.tobytes() == expected.tobytes()
