"""The device calls of a parallel device, whose data is a tuple of its components' data."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import xxhash

from modfs.checkpoint import Host
from modfs.errors import Error, FailedPrecondition, Internal
from modfs.runtime.devices.base import Device
from modfs.runtime.devices.subgraphs import Subgraph
from modfs.runtime.execution.buffers import Buffer, compute
from modfs.runtime.op import Op, error_class
from modfs.runtime.ops.state import IDENTITY
from modfs.runtime.specs import Array, Spec
from modfs.runtime.tensors import Tensor

_T = TypeVar("_T")
_Parts = tuple[Any, ...]
_FEWEST_ELEMENTS_FOR_THREADS = 1 << 19  # With fewer, starting a thread costs more than it saves.


class Mirror(Device):
    """Does on each of several devices whatever it is asked to do."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = tuple(devices)
        depths, counts = zip(*(device._replication for device in devices), strict=True)
        self._replication = 1 + max(depths), sum(counts)
        self._is_local: bool = all(
            device._is_local if isinstance(device, Mirror) else device.holds_arrays
            for device in devices
        )

    def put(self, array: Array) -> _Parts:
        return self.each(lambda index: self.devices[index].put(array))

    def get(self, data: _Parts) -> Array:
        first, *others = self.each(lambda index: self.devices[index].get(data[index]))
        for device, other in zip(self.devices[1:], others, strict=True):
            if other is not first and other.tobytes() != first.tobytes():
                raise self._disagreement(device)
        return first

    def execute(self, op: Op, inputs: Sequence[_Parts], attrs: Mapping[str, Any]) -> _Parts:
        def run(index: int) -> Any:
            try:
                return self.devices[index].execute(op, [data[index] for data in inputs], attrs)
            except Error:
                raise
            except Exception as error:
                raise error_class(error)(f"{op.name}: {error}") from error

        return self.each(run, sum(map(self._elements, inputs)) if self._is_local else 0)

    def execute_piece(self, piece: Subgraph, inputs: Sequence[tuple[Device, Any]]) -> list[_Parts]:
        here = [data if source is self else self.receive(source, data) for source, data in inputs]

        def run(index: int) -> Sequence[Any]:
            device = self.devices[index]
            return device.execute_piece(piece, [(device, data[index]) for data in here])

        elements = max(math.prod(size or 0 for size in spec.shape or ()) for spec in piece.specs)
        return list(zip(*self.each(run, elements), strict=True))

    def synchronize(self) -> None:
        self.each(lambda index: self.devices[index].synchronize())

    def supports(self, op: Op) -> bool:
        return all(device.supports(op) for device in self.devices)

    def receive(self, source: Device, data: Any) -> _Parts:
        if isinstance(source, Mirror) and layout(source) == layout(self):
            sources = source.devices
            return self.each(lambda i: _received(self.devices[i], sources[i], data[i]))
        if depth(source) >= depth(self):
            return self.put(source.get(data).copy())
        return self.each(lambda index: _received(self.devices[index], source, data))

    def host(self) -> Replicas | None:
        hosts = tuple(host for device in self.devices if (host := device.host()) is not None)
        return Replicas(self, hosts) if len(hosts) == len(self.devices) else None

    def show(self, data: _Parts) -> str:
        return " | ".join(
            device.show(part) for device, part in zip(self.devices, data, strict=True)
        )

    def each(self, work: Callable[[int], _T], elements: int = 0) -> tuple[_T, ...]:
        """Do some work for every component, and return the results in order.

        Args:
            work: It takes the index of a component.
            elements: The size of the work. Little work on local devices is done without threads.

        Raises:
            Error: Once all have finished, the error of the first component that failed.
        """
        results: dict[int, _T] = {}
        errors: dict[int, Exception] = {}

        def attempt(index: int) -> None:
            try:
                results[index] = work(index)
            except Exception as error:
                errors[index] = error

        indices = range(len(self.devices))
        is_quick = self._is_local and elements < _FEWEST_ELEMENTS_FOR_THREADS
        here = indices if is_quick else indices[:1]
        threads = [threading.Thread(target=attempt, args=[i]) for i in indices[len(here) :]]
        for thread in threads:
            thread.start()
        for index in here:
            attempt(index)
        for thread in threads:
            thread.join()
        if errors:
            index = min(errors)
            raise self._blame(index, errors[index]) from errors[index]
        return tuple(results[index] for index in indices)

    def _disagreement(self, other: Device) -> Error:
        """Return the error for a tensor whose value on `other` is not the first component's."""
        return FailedPrecondition(
            f"a tensor on {self.name} has no single value, since "
            f"{self.devices[0].name} and {other.name} differ; unpack or all-reduce it"
        )

    def _elements(self, data: _Parts) -> int:
        first = self.devices[0]
        return first._elements(data[0]) if isinstance(first, Mirror) else math.prod(data[0].shape)

    def _blame(self, index: int, error: Exception) -> Error:
        where = f"on {self.devices[index].name}, component {index} of {self.name}"
        if isinstance(error, Error):
            return type(error)(f"{error.message} ({where})", error.uri)
        return Internal(f"{error!r} ({where})")


@dataclass(frozen=True)
class Replicas:
    """The components' hosts as one. The first does the work, and the others copy from it."""

    mirror: Mirror
    hosts: tuple[Host, ...]

    def run(
        self, function: Callable[[list[Array]], tuple[_T, list[Array]]], handles: Sequence[Any]
    ) -> tuple[_T, list[Any]]:
        if handles:
            self._require_equal(handles)
        result, made = self.hosts[0].run(function, [parts[0] for parts in handles])
        devices = self.mirror.devices
        copies = self.mirror.each(
            lambda i: [devices[i].receive(devices[0], data) for data in made] if i else made
        )
        return result, list(zip(*copies, strict=True))

    def _require_equal(self, handles: Sequence[Any]) -> None:
        first, *others = self.mirror.each(
            lambda i: self.hosts[i].run(_digest, [parts[i] for parts in handles])[0]
        )
        for device, other in zip(self.mirror.devices[1:], others, strict=True):
            if other != first:
                raise self.mirror._disagreement(device)


def _digest(arrays: list[Array]) -> tuple[bytes, list[Array]]:
    hasher = xxhash.xxh3_128()
    for array in arrays:
        hasher.update(array.ravel().view("uint8").data)
    return hasher.digest(), []


def _received(device: Device, source: Device, data: Any) -> Any:
    if device is not source:
        return device.receive(source, data)
    # The source's buffer may be reused, and this cannot tell it not to be.
    return data.copy() if device.holds_arrays else data


def layout(device: Device) -> tuple[Any, ...]:
    """Return how a device's components nest. A plain device has none."""
    return tuple(map(layout, device.devices)) if isinstance(device, Mirror) else ()


def depth(device: Device) -> int:
    return device._replication[0]


def run_on(device: Device, op: Op, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """Run a kernel at once, unseen by tapes and whatever the placement policy."""
    spec = op.infer(tuple(value.spec for value in inputs), attrs)
    result = Buffer(device, Spec(spec.dtype, spec.shape))
    compute(op, [value._buffer for value in inputs], attrs, result, False)
    return Tensor(result)


def copy_to(device: Device, value: Tensor) -> Tensor:
    """Return a new handle to a value, computed and on a device."""
    if value._buffer.device is not device:
        return run_on(device, IDENTITY, [value])
    value._buffer.wait()
    return Tensor(value._buffer)
