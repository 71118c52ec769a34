"""A device is four calls: put, get, execute and synchronize."""

from __future__ import annotations

import contextvars
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from modfs.checkpoint import Host
from modfs.errors import InvalidArgument, Unimplemented
from modfs.runtime.devices import capsules
from modfs.runtime.devices.subgraphs import Subgraph
from modfs.runtime.op import Op
from modfs.runtime.specs import Array, Spec

_NAME = re.compile(
    r"(?:/job:(?P<job>\w+))?(?:/task:(?P<task>\d+))?/(?:device:)?(?P<kind>[a-z]\w*):(?P<index>\d+)",
    re.IGNORECASE | re.ASCII,
)


@functools.lru_cache(maxsize=1024)
def full_name(name: str) -> str:
    """Spell out a device's name: `/cpu:1` is `/job:localhost/task:0/device:CPU:1`."""
    match = _NAME.fullmatch(f"/{name}".replace("//", "/", 1))
    if match is None:
        raise InvalidArgument(
            f"{name!r} is not a device's name, such as /cpu:0 or /job:worker/task:1/device:CPU:0"
        )
    job, task, kind = match["job"] or "localhost", int(match["task"] or 0), match["kind"].upper()
    return f"/job:{job}/task:{task}/device:{kind}:{int(match['index'])}"


def local_kind(name: str) -> str | None:
    """Return the kind of a device of this process, such as `GPU`, and None for any other name."""
    try:
        task, _, device = full_name(name).partition("/device:")
    except InvalidArgument:
        return None
    return device.partition(":")[0] if task == "/job:localhost/task:0" else None


class Device(ABC):
    """Somewhere that data lives and ops run. What the data is, only the device knows."""

    name: str
    holds_arrays = False
    """Its data has `dtype`, `shape` and `base`, as NumPy's has, and its kernels take `out=`."""
    dlpack_device = capsules.HOST
    """DLPack's kind and index. With another, override `to_dlpack` and `from_dlpack`."""
    route_gradient: Callable[[Any, Any], Any] | None = None
    """`(grad, value)` takes a gradient to its value's device, if a plain copy would be wrong."""

    @classmethod
    def discover(cls) -> Iterable[Device]:
        """For a plugin's class: return the devices that are present, or raise why none is."""
        raise Unimplemented(f"{cls.__name__} does not discover devices")

    @abstractmethod
    def put(self, array: Array) -> Any:
        """Return the device's form of an array, which it may keep: nobody else will write to it."""

    @abstractmethod
    def get(self, data: Any) -> Array:
        """Return data on the host. The caller does not write to it."""

    @abstractmethod
    def execute(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Run an op whose inputs have been checked, and return its result."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all that `execute` has started."""

    def supports(self, op: Op) -> bool:
        """Whether `execute` has a kernel for the op."""
        return True

    def receive(self, source: Device, data: Any) -> Any:
        """Copy another device's data here. Override this where it need not cross the host."""
        return self.put(np.array(source.get(data)))

    def execute_piece(self, piece: Subgraph, inputs: Sequence[tuple[Device, Any]]) -> Sequence[Any]:
        """Run a subgraph of a function, and return the outputs. Override this if calls are dear.

        Each input comes with the device that has it, which may be another: see `receive`.
        """
        here = [data if source is self else self.receive(source, data) for source, data in inputs]
        return piece.run(here, self.put, self.execute)

    def host(self) -> Host | None:
        """Return the other process that holds the data, if any, to write and read checkpoints.

        Its handles are this device's data.
        """
        return None

    def show(self, data: Any) -> str:
        """Return data as text, for a tensor's `repr`."""
        return str(self.get(data))

    def to_dlpack(
        self, data: Any, *, stream: Any, max_version: tuple[int, int] | None, copy: bool | None
    ) -> Any:
        """Return a capsule of data, on `dlpack_device`, that is safe to use on `stream`."""
        if stream not in (None, -1):
            raise BufferError(f"host memory has no stream {stream!r}")
        if copy is False and not isinstance(self, CPU):
            raise BufferError(f"data on {self.name} reaches the host only by a copy")
        return capsules.pack(self.get(data), max_version, copy)

    def from_dlpack(self, source: Any, *, copy: bool | None) -> tuple[Any, Spec]:
        """Import an object or a capsule that is on `dlpack_device`."""
        raise Unimplemented(f"{self.name} does not import DLPack")


# An overflow or a division by zero gives an infinity, as on any other device, and no warning.
# Entering a prepared context costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class CPU(Device):
    """NumPy, in this process."""

    holds_arrays = True

    def __init__(self, index: int) -> None:
        self.name = full_name(f"/cpu:{index}")

    def put(self, array: Array) -> Array:
        return array

    def get(self, data: Array) -> Array:
        return data

    def execute(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Array:
        assert op.kernel is not None
        if attrs or len(inputs) != 2:
            return np.asarray(_QUIET.copy().run(op.kernel, np, *inputs, **attrs))
        # Unpacking arguments costs half as much as a small kernel does.
        return np.asarray(_QUIET.copy().run(op.kernel, np, inputs[0], inputs[1]))


cpu = functools.cache(CPU)
"""The CPU device of an index. Every context shares it, so tensors outlive their contexts."""
