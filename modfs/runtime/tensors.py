"""Eager values: tensors, which never change, and variables, which do."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np

from modfs.caller import warn
from modfs.errors import InvalidArgument
from modfs.runtime.devices import capsules
from modfs.runtime.devices.base import Device, cpu
from modfs.runtime.execution.buffers import Buffer, UnplacedBuffer, given_up
from modfs.runtime.execution.context import scopes
from modfs.runtime.op import OPS
from modfs.runtime.operands import (
    DEFAULT_DTYPES,
    as_array,
    contents,
    kind_of,
    map_values,
    own_dtype,
    stacked,
    values_in,
)
from modfs.runtime.ops.state import COPY_LIKE
from modfs.runtime.specs import Array, DType, Spec, as_dtype
from modfs.runtime.values import Value


class EagerValue(Value):
    """A value whose contents can be asked for."""

    __slots__ = ()

    def numpy(self) -> Array:
        """Wait for the contents, and return them read-only. On the CPU this copies nothing.

        Raises:
            FailedPrecondition: The tensor was given up by `rt.move`, or it is on a parallel device
                whose components differ.
            Error: The failure of the asynchronous op that was to compute it.
        """
        self._warn_if_traced()
        return self._snapshot()._contents()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._warn_if_watched("NumPy")
        return np.array(self.numpy(), dtype, copy=copy)

    def _warn_if_watched(self, taker: str) -> None:
        """Say that contents leave a tape, where the caller may not have meant to ask for them."""
        if any(tape._watches([self]) for tape in scopes.tapes):
            warn(
                f"{taker} takes the contents of a {self.spec} that a tape watches, and no gradient "
                "flows through them; use the runtime's ops, or rt.stop_gradient if that is meant",
                UserWarning,
            )

    def _warn_if_traced(self) -> None:
        # Only variables, and tensors that a tape has watched, have keys.
        if self._key is not None and scopes.is_tracing():
            warn(
                f"the contents of a {type(self).__name__} of {self.spec} are read while a function "
                "is traced, so its calls get a constant, with no update or gradient; use the "
                "runtime's ops on it, or read it outside the function",
                UserWarning,
            )

    def _snapshot(self) -> Tensor:
        """Return a handle to the contents as they are now, which no tape or graph sees."""
        raise NotImplementedError

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._snapshot()._buffer.device.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the contents, to which the consumer must not write unless it asks for a copy.

        Args:
            stream: The consumer's stream, on which the memory must be safe to use.
            max_version: The newest version of DLPack that the consumer knows.
            dl_device: Where the consumer wants it: on the value's own device, or on the host.
            copy: True to copy always, False never, and None where that is needed.

        Raises:
            BufferError: It cannot reach that device or stream, or `copy` is False and a copy is
                needed.
        """
        self._warn_if_watched("DLPack")
        self._warn_if_traced()
        held = self._snapshot()
        device = held._buffer.device
        if dl_device is None or tuple(dl_device) == device.dlpack_device:
            data = held._buffer.wait() if copy else held._buffer.share()
            return device.to_dlpack(data, stream=stream, max_version=max_version, copy=copy)
        if tuple(dl_device) == capsules.HOST and copy is not False:
            return capsules.pack(held.numpy(), max_version, copy=True)
        raise BufferError(f"cannot export from {device.name} to DLPack's device {dl_device}")

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        for tape in scopes.tapes:
            tape._note_exit(self, "float() or a function of math")
        return float(self.numpy().item())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __format__(self, format_spec: str) -> str:
        if not format_spec:
            return str(self)
        if self.spec.shape:
            raise TypeError(f"only a scalar takes the format {format_spec!r}, not {self.spec}")
        return format(self.numpy().item(), format_spec)

    def __len__(self) -> int:
        if not self.spec.shape:
            raise TypeError("a scalar has no length")
        return self.spec.shape[0] or 0

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))


class Tensor(EagerValue):
    """An array on a device, which never changes.

    Make one with `rt.tensor`, `rt.from_dlpack` or `rt.wrap`, and not by calling this class.
    Python's operators run ops on it, except `==`, which is identity; see `rt.equal`.
    """

    __slots__ = ("_buffer", "_moved")

    def __init__(self, buffer: Buffer) -> None:
        buffer.holds += 1
        self._buffer = buffer
        self._moved = False
        self._key = None
        self.spec = buffer.spec

    def __del__(self) -> None:
        self._buffer.holds -= 1

    def __repr__(self) -> str:
        buffer = self._buffer
        contents = "" if buffer.data is None else f": {buffer.device.show(buffer.data)}"
        return f"<Tensor {self.spec} on {self.device}{contents}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._warn_if_watched("copying or pickling")
        return tensor, (self.numpy(),)  # A copied handle would go uncounted.

    @property
    def device(self) -> str:
        """The full name of the device that holds it."""
        return self._buffer.device.name

    def _contents(self) -> Array:
        buffer = self._buffer
        view = buffer.device.get(buffer.share()).view()
        view.flags.writeable = False
        return view

    def _snapshot(self) -> Tensor:
        return Tensor(self._buffer)

    def _alias(self) -> Self:
        alias = type(self)(self._buffer)
        alias._key = self._key
        return alias

    def _give_up(self) -> None:
        buffer, self._buffer, self._moved = self._buffer, given_up(self._buffer), False
        buffer.holds -= 1


def tensor(data: Any, dtype: Any = None) -> Tensor:
    """Return a tensor that holds a copy of `data`, on the chosen device or else on the CPU.

    Tapes and graphs follow the tensors, variables and symbols in the data, as through any op. So in
    a graph's block, the result may be a symbol.

    Args:
        data: An array, a tensor, a variable, a number, or nested lists of them.
        dtype: A name or a NumPy dtype. By default an array or a tensor keeps its own, Python's
            floats become float32, and its integers int64.

    Raises:
        InvalidArgument: The data is ragged, is not numbers or does not fit the dtype, or the
            runtime lacks the dtype.
    """
    if not _is_followed(values_in(data)):
        return tensor_on(scopes.chosen_device() or cpu(0), data, dtype)
    wanted = None if dtype is None else as_dtype(dtype)
    # These ops run on the chosen device, which a graph may not know yet, or else on the CPU.
    placed = map_values(partial(COPY_LIKE, tensor_on(cpu(0), False)), data)
    # Stacking is what gives it a buffer of its own.
    copy: Tensor = stacked([placed], wanted)[0]
    return copy


def _is_followed(values: list[Value]) -> bool:
    """Whether a tape, a graph or replicas would lose something if values' contents were copied."""
    if not values:
        return False
    if scopes.graph is not None and set(map(type, values)) != {Tensor}:
        return True
    if scopes.is_tracing():  # A tape may watch them at some call.
        return any(kind_of(value.dtype) in "fc" for value in values)
    chosen = scopes.chosen_device()
    has_replicas = chosen is not None and chosen.route_gradient is not None
    return has_replicas or any(tape._watches(values) for tape in scopes.tapes)


def tensor_on(device: Device, data: Any, dtype: Any = None) -> Tensor:
    """Return a tensor of the contents that `data` has now, which no tape or graph follows."""
    return adopt(_copied(data, None if dtype is None else as_dtype(dtype)), device)


def _copied(data: Any, dtype: DType | None) -> Array:
    if values_in(data):
        with scopes.overridden(tapes=[], graph=None):
            return contents(data, own_dtype(data) if dtype is None else dtype)
    array = as_array(data, dtype)
    if dtype is None:
        return array.astype(_natural(array.dtype, hasattr(data, "dtype")), copy=False)
    return array


def adopt(array: Array, device: Device, *, owned: bool = True) -> Tensor:
    """Return a tensor of `array` itself. If `owned`, nothing else may refer to its memory."""
    return Tensor(Buffer(device, Spec(array.dtype, array.shape), device.put(array), owned))


def as_operand(data: Any, dtype: DType | None = None, neighbours: Sequence[Any] = ()) -> Any:
    """Return a value for an array, a number or a list that was passed where a tensor could be.

    A list that holds values is stacked. Anything else is free to go wherever its ops run, and
    starts where that is likely to be: on the chosen device, or with the first of its `neighbours`.
    """
    if values_in(data):
        return stacked(data, dtype)
    device = scopes.chosen_device() or _first_device(neighbours if scopes.graph is None else ())
    array = _copied(data, dtype)
    return Tensor(UnplacedBuffer(device, Spec(array.dtype, array.shape), device.put(array), True))


def _first_device(items: Sequence[Any]) -> Device:
    for item in items:
        if isinstance(item, Tensor):
            return item._buffer.device
        if isinstance(item, Variable):
            return item._latest._buffer.device
    return cpu(0)


def _natural(dtype: DType, is_stated: bool) -> DType:
    dtype = as_dtype(dtype)
    return dtype if is_stated or kind_of(dtype) in "bi" else DEFAULT_DTYPES[kind_of(dtype)]


def move(value: Any) -> Any:
    """Give up a tensor, so that the op which gets the result may reuse its buffer.

    Args:
        value: A tensor, any later use of which raises `FailedPrecondition`. Any other value is
            returned as it is.
    """
    if type(value) is not Tensor:
        return value
    moved = value._alias()
    moved._moved = True
    value._give_up()
    return moved


def maybe_move(value: Tensor) -> Tensor | None:
    """Do as `move` does if the runtime owns the buffer and nothing else shares it.

    Otherwise return None, and leave the tensor as it is.

    Args:
        value: A tensor. This waits for it to be computed.

    Raises:
        InvalidArgument: It is not a tensor.
        FailedPrecondition: It was given up already.
        Error: The failure of the asynchronous op that was to compute it.
    """
    if type(value) is not Tensor:
        raise InvalidArgument(f"maybe_move takes a tensor, not a {type(value).__name__}")
    buffer = value._buffer
    buffer.wait()
    return move(value) if buffer.holds == 1 and buffer.owned else None


def _rebinding(operator: str, method: str, cure: str) -> Callable[[Variable, Any], Any]:
    def operate(self: Variable, other: Any) -> Any:
        warn(
            f"`w {operator}= x` leaves the variable unchanged, and makes `w` the name of a new "
            f"tensor; to change the variable, use w.{cure}, and otherwise write w = w {operator} x",
            UserWarning,
        )
        return getattr(self, method)(other)

    return operate


class Variable(EagerValue):
    """A value that can be replaced. It keeps its dtype, its shape and its device.

    It lives on the chosen device, or else where `initial` is. Every tape watches a floating one.

    Args:
        initial: Its first value: anything that `rt.tensor` takes. No gradient flows back to it.
        dtype: As for `rt.tensor`.
        name: A label for its `repr` and its node in a graph. It need not be unique.

    Raises:
        InvalidArgument: `rt.tensor` would refuse the value or the dtype.
    """

    __slots__ = ("_latest", "_lock", "_new_lock", "name")

    def __init__(self, initial: Any, dtype: Any = None, *, name: str | None = None) -> None:
        self._new_lock: Callable[[], AbstractContextManager[object]] = threading.RLock
        self._lock: AbstractContextManager[object] = self._new_lock()
        chosen = scopes.chosen_device()
        if type(initial) is Tensor and dtype is None and chosen in (None, initial._buffer.device):
            if initial._buffer.failure:
                initial._buffer.wait()
            self._latest = Tensor(initial._buffer)
        elif isinstance(initial, Tensor | Variable) and chosen is None:
            self._latest = tensor_on(scopes.context._find(initial.device), initial, dtype)
        else:
            self._latest = tensor_on(chosen or cpu(0), initial, dtype)
        for tape in scopes.tapes:
            for value in values_in(initial):
                tape._note_exit(value, "rt.Variable")
        self._key = object()
        self.spec = self._tensor.spec
        self.name = name
        scopes.variables_made += 1
        _VARIABLES.add(self)

    @property
    def _tensor(self) -> Tensor:
        """Its value. A failed update stands in for that until its error has been raised."""
        if self._latest._buffer.failure:
            with self._lock:
                buffer = self._latest._buffer
                if buffer.failure and buffer.failure.reported and buffer.last_good:
                    self._latest = Tensor(buffer.last_good)
        return self._latest

    @property
    def _is_kept_elsewhere(self) -> bool:
        return self._new_lock is not threading.RLock

    def _snapshot(self) -> Tensor:
        with self._lock:
            return Tensor(self._tensor._buffer)

    def __repr__(self) -> str:
        return f"<Variable {f'{self.name!r} ' if self.name else ''}{self.spec} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.numpy(),), (None, {"name": self.name})

    @property
    def device(self) -> str:
        """The full name of the device that holds it."""
        return self._tensor.device

    def read(self) -> Any:
        """Return the value as it is now. Passing a variable to an op does this."""
        return OPS["ReadVariable"](self)

    def assign(self, value: Any) -> Any:
        """Replace the value, and return the new one.

        Args:
            value: The new value. It is copied to the variable's device if it is elsewhere.

        Raises:
            InvalidArgument: Its dtype or shape is not the variable's.
        """
        return OPS["AssignVariable"](self, value)

    def assign_add(self, value: Any) -> Any:
        """Add to the value, atomically, and return the new one.

        Args:
            value: What to add: a scalar, or a value of the variable's shape.

        Raises:
            InvalidArgument: Its dtype or shape is another, or the variable holds booleans.
        """
        return OPS["AssignAddVariable"](self, value)

    def assign_sub(self, value: Any) -> Any:
        """Subtract from the value, atomically, and return the new one.

        Args:
            value: What to subtract: a scalar, or a value of the variable's shape.

        Raises:
            InvalidArgument: Its dtype or shape is another, or the variable holds booleans.
        """
        return OPS["AssignSubVariable"](self, value)

    __iadd__ = _rebinding("+", "__add__", "assign_add(x)")
    __isub__ = _rebinding("-", "__sub__", "assign_sub(x)")
    __imul__ = _rebinding("*", "__mul__", "assign(w * x)")
    __itruediv__ = _rebinding("/", "__truediv__", "assign(w / x)")
    __ipow__ = _rebinding("**", "__pow__", "assign(w ** x)")
    __imatmul__ = _rebinding("@", "__matmul__", "assign(w @ x)")
    __iand__ = _rebinding("&", "__and__", "assign(w & x)")
    __ior__ = _rebinding("|", "__or__", "assign(w | x)")


def _after_fork() -> None:
    for variable in _VARIABLES:
        variable._lock = variable._new_lock()  # The thread that held it is not in this process.


_VARIABLES: weakref.WeakSet[Variable] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
