"""Memory, who owns it, and running one kernel on it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from modfs.errors import Error, FailedPrecondition, Internal
from modfs.runtime.devices.base import Device
from modfs.runtime.op import Op, error_class
from modfs.runtime.specs import Spec


class Failure:
    """What stands in for a result that could not be computed."""

    def __init__(self, error: Error) -> None:
        self.error = error
        self.reported = False


class Buffer:
    """Data on a device. It is overwritten only if it is `owned` and nothing else `holds` it."""

    __slots__ = ("data", "device", "failure", "holds", "last_good", "owned", "ready", "spec")

    def __init__(self, device: Device, spec: Spec, data: Any = None, owned: bool = False) -> None:
        self.device = device
        self.spec = spec
        self.data = data
        """None until it is `ready`, and after a `failure`."""
        self.owned = owned
        """The runtime allocated it, and no view, export or import shares it."""
        self.holds = 0
        """The tensors that refer to it, and the ops that have yet to read it.

        It needs no lock: under the GIL, no other thread runs in the middle of `holds += 1`.
        """
        self.ready: threading.Event | None = None
        self.failure: Failure | None = None
        self.last_good: Buffer | None = None
        """If this was to be a variable's value and has failed, the value that it had before."""

    def settle(self) -> Failure | None:
        """Wait until it is computed, and return why it could not be, if so."""
        if self.ready is not None:
            self.ready.wait()
        return self.failure

    def wait(self) -> Any:
        """Return the data, or raise what kept it from being computed."""
        if failure := self.settle():
            failure.reported = True
            raise failure.error.with_traceback(None)
        return self.data

    def share(self) -> Any:
        """Return the data to somebody who may keep it, so that it can never be overwritten."""
        data = self.wait()
        self.owned = False
        return data


class UnplacedBuffer(Buffer):
    """A number, list or array that was passed to an op. Nobody chose its device."""

    __slots__ = ()


def given_up(buffer: Buffer) -> Buffer:
    """Return what a tensor refers to once it has been moved."""
    empty = Buffer(buffer.device, buffer.spec)
    empty.failure = Failure(FailedPrecondition(_reason_for_giving_up(buffer.spec)))
    return empty


@functools.lru_cache(1024)  # A function moves most of its values, and naming a dtype is slow.
def _reason_for_giving_up(spec: Spec) -> str:
    return f"this {spec} was given up by rt.move"


def compute(
    op: Op, inputs: Sequence[Buffer], attrs: Mapping[str, Any], result: Buffer, reuse: bool
) -> None:
    """Run a kernel and fill `result`. With `reuse`, the caller has one hold for each input."""
    device = result.device
    arrays = []
    for buffer in inputs:
        data = buffer.data
        arrays.append(
            _fetch(buffer, device) if data is None or buffer.device is not device else data
        )
    spare = _spare(inputs, result) if reuse and op.in_place and device.holds_arrays else None
    try:
        data = device.execute(op, arrays, {**attrs, "out": spare.data} if spare else attrs)
    except Exception as error:
        raise_for_kernel(op, [buffer.spec for buffer in inputs], attrs, error)
    if device.holds_arrays:
        fill(op, inputs, arrays, attrs, result, data, spare)
    else:
        result.data = data


def raise_for_kernel(
    op: Op, specs: Sequence[Spec], attrs: Mapping[str, Any], error: Exception
) -> NoReturn:
    """Raise what a kernel raised, as one of modfs's errors."""
    if isinstance(error, Error):
        raise error
    raise op.refusal(specs, attrs, error, error_class(error)) from error


def fill(
    op: Op,
    inputs: Sequence[Buffer],
    arrays: Sequence[Any],
    attrs: Mapping[str, Any],
    result: Buffer,
    data: Any,
    spare: Buffer | None = None,
) -> None:
    """Check the array that a kernel made of `arrays`, and find out whether it shares memory."""
    spec = result.spec
    if data.shape != spec.shape or (data.dtype is not spec.dtype and data.dtype != spec.dtype):
        reason = f"its kernel gave {Spec(data.dtype, data.shape)}, and its shape rule {spec}"
        raise op.refusal([buffer.spec for buffer in inputs], attrs, reason, Internal)
    owned = data.base is None
    for array in arrays:
        if array is data:
            owned = False
    if spare and data is spare.data:
        owned = True
    elif not owned:  # A view, so writing through either would change the other.
        for buffer in inputs:
            buffer.owned = False
    result.owned, result.data = owned, data


def _fetch(buffer: Buffer, device: Device) -> Any:
    data = buffer.wait()
    return data if buffer.device is device else device.receive(buffer.device, data)


def _spare(inputs: Sequence[Buffer], result: Buffer) -> Buffer | None:
    """Return an input that nothing will ever read again, and that the result fits."""
    for buffer in inputs:
        is_last_use = buffer.holds == inputs.count(buffer) and buffer.owned
        if is_last_use and buffer.device is result.device and buffer.spec[:2] == result.spec[:2]:
            return buffer
    return None
