"""Variables that several contexts, in any processes, find on a worker by name."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

from distributed import Lock

from modfs import runtime as rt
from modfs.errors import InvalidArgument, Unavailable
from modfs.runtime.execution.buffers import Buffer
from modfs.runtime.specs import Array
from modfs_dask.device import RemoteData, RemoteDevice

_values: dict[str, Array] = {}
"""On a worker, its shared variables. An array is replaced, and never written to."""


def shared_variable(name: str, initial: Any, dtype: Any = None) -> rt.Variable:
    """Return the variable called `name` on the chosen task, making it from `initial` if it is new.

    Every context that asks that worker for that name has the same variable, and each update is
    atomic. It lives as long as the worker does.
    """
    if not (isinstance(name, str) and name):
        raise InvalidArgument(f"a shared variable needs a name, not {name!r}")
    variable = rt.Variable(initial, dtype, name=name)
    buffer = variable._tensor._buffer
    device = buffer.device
    if not isinstance(device, RemoteDevice):
        raise InvalidArgument(
            f"{name!r} can be shared only on a remote task, not on {device.name}; use rt.device"
        )
    device.submit(_declare, name, buffer.wait()).wait()
    variable._lock = _Turn(variable, name, device)  # type: ignore[assignment]
    return variable


class _Turn:
    """A variable's lock, across the cluster. It loads the value first, and stores a new one last.

    The runtime reads and changes a variable only under its lock, so it needs to know no more.
    """

    def __init__(self, variable: rt.Variable, name: str, device: RemoteDevice) -> None:
        self._variable = variable
        self._name = name
        self._device = device
        self._threads = threading.RLock()
        self._cluster: Any = Lock(  # type: ignore[no-untyped-call]
            f"modfs-{device.worker_id}-{name}",
            scheduler_rpc=device.client.scheduler,
            loop=device.client.loop,
        )
        self._entries: list[ExitStack] = []

    def __enter__(self) -> None:
        device = self._device
        with ExitStack() as undo:
            undo.enter_context(self._threads)
            if not self._entries:
                device.check()
                if not self._cluster.acquire(timeout=device.timeout):
                    raise Unavailable(f"another context is holding the variable {self._name!r}")
                undo.callback(self._cluster.release)
                loaded = device.submit(_load, self._name).wait()
                self._variable._tensor = rt.Tensor(Buffer(device, self._variable.spec, loaded))
                undo.callback(self._publish, loaded)
            self._entries.append(undo.pop_all())

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()

    def _publish(self, loaded: RemoteData) -> None:
        buffer = self._variable._latest._buffer
        if buffer.settle() is None and buffer.data is not loaded:
            self._device.submit(_store, self._name, buffer.data).wait()


def _declare(name: str, initial: Array) -> None:
    value = _values.setdefault(name, initial)
    present, wanted = (rt.Spec(array.dtype, array.shape) for array in (value, initial))
    if present != wanted:
        raise InvalidArgument(f"the shared variable {name!r} is {present}, not {wanted}")


def _load(name: str) -> Array:
    return _values[name]


def _store(name: str, value: Array) -> None:
    _values[name] = value
