"""Variables that several contexts, in any processes, find on a worker by name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Lock

from modfs import runtime as rt
from modfs.errors import InvalidArgument, Unavailable
from modfs.runtime import extend
from modfs_dask.device import RemoteData, RemoteDevice
from modfs_dask.tasks import Array

_values: dict[str, Array] = {}
"""On a worker, its shared variables. An array is replaced, and never written to."""


def shared_variable(name: str, initial: Any, dtype: Any = None) -> rt.Variable:
    """Return a variable that lives on the chosen task, where other contexts find it by name.

    Each read sees the latest update, and each update is atomic. It lives as long as the worker
    does. Using it raises `Unavailable` if the worker is lost, if another context holds it for
    longer than the connection's timeout, or in a forked child.

    Args:
        name: Every context that asks that worker for this name has the same variable.
        initial: Its value if it is new. Otherwise only its dtype and shape count.
        dtype: As for `rt.tensor`.

    Raises:
        InvalidArgument: The name is empty, the device is not a remote task, or the variable exists
            with another dtype or shape.
        Unavailable: The worker is lost.
    """
    if not (isinstance(name, str) and name):
        raise InvalidArgument(f"a shared variable needs a name, not {name!r}")
    variable = rt.Variable(initial, dtype, name=name)
    device, data = extend.data_of(variable)
    if not isinstance(device, RemoteDevice):
        raise InvalidArgument(
            f"{name!r} can be shared only on a remote task, not on {device.name}; use rt.device"
        )
    device.submit(_declare, name, data).wait()
    extend.keep_elsewhere(variable, _WorkerKeeper(name, device))
    return variable


class _WorkerKeeper:
    """Keeps a variable's value on a worker, under a lock of the scheduler's."""

    def __init__(self, name: str, device: RemoteDevice) -> None:
        self._name = name
        self._device = device
        self._lock: Any = Lock(  # type: ignore[no-untyped-call]
            f"modfs-{device.worker_id}-{name}",
            scheduler_rpc=device.client.scheduler,
            loop=device.client.loop,
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        self._device.check()
        if not self._lock.acquire(timeout=self._device.timeout):
            raise Unavailable(f"another context is holding the variable {self._name!r}")
        try:
            yield
        finally:
            self._lock.release()

    def load(self) -> RemoteData:
        return self._device.submit(_load, self._name).wait()

    def store(self, data: RemoteData) -> None:
        self._device.submit(_store, self._name, data).wait()


def _declare(name: str, initial: Array) -> None:
    value = _values.setdefault(name, initial)
    present, wanted = (rt.Spec(array.dtype, array.shape) for array in (value, initial))
    if present != wanted:
        raise InvalidArgument(f"the shared variable {name!r} is {present}, not {wanted}")


def _load(name: str) -> Array:
    return _values[name]


def _store(name: str, value: Array) -> None:
    _values[name] = value
