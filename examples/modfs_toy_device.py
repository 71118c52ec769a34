"""A whole device plugin. Its memory is bytes objects, and its kernels are NumPy's.

Test it with `modfs conformance --plugin examples/modfs_toy_device.py --device /toy:0`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import modfs
import modfs.runtime as rt


class Block(NamedTuple):
    """A tensor's data. The runtime passes it around, and never looks inside."""

    memory: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ToyDevice(rt.Device):
    abi_version = 1

    def __init__(self, index: int) -> None:
        self.name = f"/toy:{index}"

    @classmethod
    def discover(cls) -> list[ToyDevice]:
        return [cls(0), cls(1)]

    def put(self, array: NDArray[Any]) -> Block:
        return Block(array.tobytes(), array.dtype, array.shape)

    def get(self, data: Block) -> NDArray[Any]:
        return np.frombuffer(data.memory, data.dtype).reshape(data.shape)

    def execute(self, op: rt.Op, inputs: Sequence[Block], attrs: Mapping[str, Any]) -> Block:
        assert op.kernel is not None
        with np.errstate(all="ignore"):  # An overflow gives an infinity, and no warning.
            return self.put(np.asarray(op.kernel(np, *map(self.get, inputs), **attrs)))

    def synchronize(self) -> None:
        """Nothing is pending, since `execute` finishes before it returns."""


@modfs.hookimpl
def modfs_devices() -> dict[str, type[rt.Device]]:
    return {"TOY": ToyDevice}
