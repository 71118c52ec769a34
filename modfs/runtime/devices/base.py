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
    """Somewhere that data lives and ops run. What the data is, only the device knows.

    A subclass sets `name`, such as `/toy:0`, and defines `put`, `get` and `execute`. Any thread may
    call them. It may also set these:

    `holds_arrays`: its data has `dtype`, `shape` and `base`, as NumPy's has, and its kernels take
    `out=`.

    `dlpack_device`: DLPack's kind and index, by default the host's. With another, override
    `to_dlpack` and `from_dlpack`.

    `route_gradient`: a function of `(grad, value)` that takes a gradient to its value's device, if
    a plain copy would be wrong.
    """

    name: str
    holds_arrays = False
    dlpack_device = capsules.HOST
    route_gradient: Callable[[Any, Any], Any] | None = None
    _replication = (0, 1)
    """How deep its components nest, and how many plain devices they come to."""

    @classmethod
    def discover(cls) -> Iterable[Device]:
        """Return the devices that are present. A plugin's class must define this.

        Return none, or raise why, if there are none.

        Raises:
            Unimplemented: The class does not define it.
        """
        raise Unimplemented(f"{cls.__name__} does not discover devices")

    @abstractmethod
    def put(self, array: Array) -> Any:
        """Return the device's form of an array.

        Args:
            array: A NumPy array in any layout. The device may keep it: nobody else will write to
                it.
        """

    @abstractmethod
    def get(self, data: Any) -> Array:
        """Return data as a NumPy array, once it is computed. The caller does not write to it.

        Args:
            data: What `put`, `execute` or `receive` of this device gave.
        """

    @abstractmethod
    def execute(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Run an op whose inputs have been checked, and return the data of its result.

        The runtime turns an exception from this into an error that names the op. Raise `ValueError`
        or `IndexError` for `InvalidArgument`.

        Args:
            op: An op that has a kernel, and that the device `supports`.
            inputs: The data of each input, on this device.
            attrs: The kernel's keyword arguments. With `holds_arrays`, `out` may be among them.
        """

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all that `execute` has started."""

    def supports(self, op: Op) -> bool:
        """Whether `execute` has a kernel for an op. By default it has them all.

        Args:
            op: The op that is about to run.
        """
        return True

    def receive(self, source: Device, data: Any) -> Any:
        """Return a copy here of a device's data. Override this where it need not cross the host.

        Args:
            source: The device that has the data, which may be this one.
            data: The data, in that device's form.
        """
        return self.put(np.array(source.get(data)))

    def execute_piece(self, piece: Subgraph, inputs: Sequence[tuple[Device, Any]]) -> Sequence[Any]:
        """Run many kernels of a function, and return the data of the outputs.

        Override this if each call is dear. Only a device that does is given subgraphs.

        Args:
            piece: The kernels. `piece.run` walks them.
            inputs: Each input's device and data. The device may be another: see `receive`.
        """
        here = [data if source is self else self.receive(source, data) for source, data in inputs]
        return piece.run(here, self.put, self.execute)

    def host(self) -> Host | None:
        """Return the other process that holds the data, if any, to write and read checkpoints.

        Its handles are this device's data.
        """
        return None

    def show(self, data: Any) -> str:
        """Return data as text, for a tensor's `repr`.

        Args:
            data: Data of this device.
        """
        return str(self.get(data))

    def to_dlpack(
        self, data: Any, *, stream: Any, max_version: tuple[int, int] | None, copy: bool | None
    ) -> Any:
        """Return a DLPack capsule of data, on `dlpack_device`.

        Args:
            data: Data of this device.
            stream: The consumer's stream, on which the memory must be safe to use.
            max_version: The newest version of DLPack that the consumer knows, if it says.
            copy: True to copy always, False never, and None where that is needed.

        Raises:
            BufferError: The device has no such stream, or `copy` is False and a copy is needed.
        """
        if stream not in (None, -1):
            raise BufferError(f"host memory has no stream {stream!r}")
        if copy is False and not isinstance(self, CPU):
            raise BufferError(f"data on {self.name} reaches the host only by a copy")
        return capsules.pack(self.get(data), max_version, copy)

    def from_dlpack(self, source: Any, *, copy: bool | None) -> tuple[Any, Spec]:
        """Import another library's tensor, and return its data and its spec.

        Args:
            source: An object with `__dlpack__`, or a capsule, that is on `dlpack_device`.
            copy: True to copy always, False never, and None where that is needed.

        Raises:
            Unimplemented: The device does not import DLPack, which is the default.
        """
        raise Unimplemented(f"{self.name} does not import DLPack")


# An overflow or a division by zero gives an infinity, as on any other device, and no warning.
# Entering a prepared context costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
quietly = _QUIET.copy
"""`quietly().run(kernel, ...)` runs a kernel so."""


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
        return np.asarray(quietly().run(op.kernel, np, *inputs, **attrs))


@functools.cache
def cpu(index: int) -> CPU:
    """Return a CPU device. Every context shares it, so tensors outlive their contexts.

    Its `execute` runs any kernel with NumPy, which serves a device that lacks one.

    Args:
        index: Its number, as in `/cpu:0`.

    Raises:
        InvalidArgument: That is not a number from 0 up.
    """
    return CPU(index)
