"""The one path that every op takes: onto the tapes, and into a graph or onto a device."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import CPU, cpu, quietly
from modfs.runtime.execution import policy
from modfs.runtime.execution.buffers import Buffer, UnplacedBuffer, compute, fill, raise_for_kernel
from modfs.runtime.execution.context import scopes
from modfs.runtime.execution.pending import PendingOp
from modfs.runtime.op import OPS, Op
from modfs.runtime.operands import (
    DEFAULT_DTYPES,
    is_lost,
    is_out_of_range,
    kind_in,
    shared_dtype,
    stacked,
    values_in,
    weak_dtype,
    wider_dtype,
)
from modfs.runtime.ops.elementwise import cast
from modfs.runtime.specs import DType, Spec
from modfs.runtime.tensors import Tensor, Variable, as_operand, tensor_on
from modfs.runtime.values import Value

_HOST = cpu(0)
_MOST_CACHED_SCALARS = 256
_ndarray, _new = np.ndarray, object.__new__


def apply(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Run an op, or add it to the graph that is being built.

    It hands on all but the commonest case: one or two computed tensors, variables or numbers on one
    CPU, outside every scope. There a small op costs what these lines do, so they make few calls.
    """
    count = len(inputs)
    if count == 2:
        x, y = inputs
    elif count == 1:
        x = y = inputs[0]
    else:
        return _apply_to_operands(op, inputs, attrs)
    now = scopes.__dict__  # Each look at a thread-local has to find the thread.
    is_scoped = now["graph"] is not None or now["tapes"] or now["device"] or now["partitioner"]
    is_special = is_scoped or op.expand or op.variable or op.constants
    if type(x) is not Tensor or type(y) is not Tensor:
        if is_special or count == 1:
            return _apply_to_operands(op, inputs, attrs)
        x = x if type(x) is Tensor else _at_hand(x, y)
        y = y if type(y) is Tensor else _at_hand(y, x)
        if x is None or y is None:
            return _apply_to_operands(op, inputs, attrs)
        inputs = x, y
    first, second = x._buffer, y._buffer
    a, b, device = first.data, second.data, first.device
    if (
        (is_special or not now["context"]._is_plain)
        or (type(device) is not CPU or second.device is not device)
        or (a is None or b is None or x._moved or y._moved)
    ):
        return _apply_in_full(op, inputs, attrs)

    specs = (x.spec, y.spec) if count == 2 else (x.spec,)
    spec = (not attrs and op._specs.get(specs)) or op.infer(specs, attrs)
    dtype, shape, known = spec
    kernel: Any = op.kernel
    try:
        if attrs:
            data = quietly().run(kernel, np, *(a, b)[:count], **attrs)
        elif count == 2:  # Unpacking arguments costs half as much as a small kernel does.
            data = quietly().run(kernel, np, a, b)
        else:
            data = quietly().run(kernel, np, a)
    except Exception as error:
        raise_for_kernel(op, specs, attrs, error)
    is_new = type(data) is _ndarray and data.base is None and data is not a and data is not b
    if not (is_new and data.dtype is dtype and data.shape == shape and known is None):
        result = Buffer(device, Spec(dtype, shape))
        fill(op, (first, second)[:count], (a, b), attrs, result, np.asarray(data))
        return Tensor(result)

    # `Tensor(Buffer(device, spec, data, True))`, whose two calls would add a tenth to the cost.
    result, handle = _new(Buffer), _new(Tensor)
    result.device, result.data, result.owned = device, data, True
    result.ready = result.failure = result.last_good = handle._key = None
    result.spec = handle.spec = spec
    handle._buffer, result.holds, handle._moved = result, 1, False
    return handle


def _at_hand(item: Any, other: Any) -> Tensor | None:
    """Return a tensor for a variable, or for a Python number beside one or beside a tensor."""
    if type(item) is Variable:
        return item._snapshot()
    other = other._latest if type(other) is Variable else other
    # A cache would take -0.0 for 0.0.
    is_number = type(item) is int or (type(item) is float and item)
    if is_number and type(other) is Tensor and other._buffer.device is _HOST:
        return _scalar(item, other.spec.dtype)
    return None


@functools.lru_cache(_MOST_CACHED_SCALARS, typed=True)
def _scalar(number: float, dtype: DType) -> Tensor | None:
    is_usual = dtype.kind != "b" and weak_dtype(number, dtype) is not None
    return as_operand(number, dtype) if is_usual and not is_out_of_range(number, dtype) else None


def _apply_to_operands(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Make values of an op's inputs, and apply it to those."""
    like = shared_dtype(inputs)
    narrow = DEFAULT_DTYPES["f"] if like is None else like
    if op.kernel and not op.constants and op.variable != "assign":
        for item in inputs:
            is_wide = not isinstance(item, Value) and is_out_of_range(item, narrow)
            if is_wide and (like is not None or kind_in(item) == "f"):
                return _apply_widened(op, inputs, attrs, narrow)
    values = as_values(op, inputs, like)
    if 0 < len(values) <= 2 and type(values[0]) is type(values[-1]) is Tensor:
        return apply(op, values, attrs)
    return _apply_in_full(op, values, attrs)


def _apply_widened(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any], narrow: DType) -> Any:
    """Compute in a dtype that holds the numbers and lists of the inputs, and round the result."""
    wide = wider_dtype(inputs, narrow)
    values = as_values(op, inputs, wide)
    specs = [
        value.spec if weak_dtype(item, narrow) is None else Spec(narrow, value.shape)
        for item, value in zip(inputs, values, strict=True)
    ]
    dtype = op.infer(tuple(specs), attrs).dtype
    if op.variable:  # An update is atomic, so its kernel has to do the widening.
        return _apply_in_full(op, values, {**attrs, "is_wider": True})
    # A comparison rounds a number if it can, so that it equals a tensor that was made of it.
    is_rounded = dtype.kind == "b" and not any(is_lost(item, narrow) for item in inputs)
    old, new = (wide, narrow) if is_rounded else (narrow, wide)
    result = _apply_in_full(op, [cast(v, new) if v.dtype == old else v for v in values], attrs)
    return result if result.dtype == dtype else cast(result, dtype)


def _apply_in_full(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    graph = scopes.graph
    if graph is None and op.expand:
        op.infer(tuple([value.spec for value in inputs]), attrs)
        return op.expand(*inputs, **attrs)

    tapes = scopes.tapes and [tape for tape in scopes.tapes if tape._watches(inputs)]
    # The tape's own handles keep these buffers from being reused.
    recorded = [value._alias() for value in inputs] if tapes else ()
    if graph is not None:
        result = graph._add(op, inputs, attrs)
    elif op.variable:
        result = _access(op, inputs, attrs)
    else:
        result = _execute(op, inputs, attrs, None)
    for tape in tapes:
        tape._record(op, recorded, attrs, result)
    return result


def _execute(
    op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any], replaces: Buffer | None
) -> Tensor:
    """Run a kernel, now or later. `replaces` is the value of a variable that gets the result."""
    if op.constants:
        inputs, attrs = _with_constants(op, inputs, attrs)
    buffers, specs, has_moved = [], [], False
    for value in inputs:
        buffers.append(value._buffer)
        specs.append(value.spec)
        has_moved = has_moved or value._moved
    spec = op.infer(tuple(specs), attrs)
    if replaces:
        device = replaces.device
    elif scopes.device:
        device = scopes.context._find(scopes.device)
    else:
        device = policy.default_device(op, buffers)
    policy.check_inputs(op, buffers, attrs, device)
    if not device.supports(op):
        home, device = device, policy.fallback(op, buffers, attrs, device)
        # A variable keeps its device, and replicas their number, so such a result goes back.
        if replaces or home._replication > device._replication:
            on_host = _start(op, inputs, attrs, Buffer(device, Spec(*spec[:2])), None)
            with scopes.overridden(device=home.name):
                return _execute(OPS["Identity"], [on_host], {}, replaces)
    result = Buffer(device, spec if spec.value is None else Spec(spec.dtype, spec.shape))
    if has_moved or scopes.context._queue or scopes.partitioner:
        return _start(op, inputs, attrs, result, replaces)
    compute(op, buffers, attrs, result, False)
    return Tensor(result)


def _start(
    op: Op,
    inputs: Sequence[Tensor],
    attrs: Mapping[str, Any],
    result: Buffer,
    replaces: Buffer | None,
) -> Tensor:
    """Run a kernel as a pending op, which holds its inputs and so may reuse one."""
    buffers = [value._buffer for value in inputs]
    handle = Tensor(result)  # Before the op can run, or it would take the result for unwanted.
    partitioner = scopes.partitioner
    later = (
        partitioner
        if partitioner and partitioner.takes(op, result.device)
        else scopes.context._queue
    )
    for buffer in buffers:
        if buffer.ready is None and buffer.failure:
            buffer.wait()  # It was given up, which is the caller's mistake, so say so now.
    pending = PendingOp(op, buffers, attrs, result, replaces, scopes.queued_run)
    pending.hold(1)
    for value in inputs:
        if value._moved:
            value._give_up()
    if later is not None:
        later.submit(pending)
        return handle
    try:
        pending.run()
    except BaseException:
        if replaces:
            replaces.owned = False  # For a moment, the variable that returns to it has no hold.
        raise
    finally:
        pending.hold(-1)
    return handle


def _with_constants(
    op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any]
) -> tuple[Sequence[Tensor], Mapping[str, Any]]:
    operands, constants = split_constants(op, inputs)
    values = {}
    for name, value in constants.items():
        buffer = value._buffer
        values[name] = tuple(buffer.device.get(buffer.wait()).tolist())
    return operands, {**attrs, **values}


def split_constants(op: Op, inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Part an op's operands from its constant inputs, which are checked and named."""
    count = len(inputs) - len(op.constants)
    specs = [value.spec for value in inputs]
    if count < 0:
        raise op.refusal(specs, {}, f"its last inputs are {', '.join(op.constants)}")
    for name, (dtype, shape, _) in zip(op.constants, specs[count:], strict=True):
        if dtype.kind not in "iu" or (shape is not None and len(shape) != 1):
            raise op.refusal(specs, {}, f"{name} must be a vector of integers")
    return inputs[:count], dict(zip(op.constants, inputs[count:], strict=True))


def _access(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Tensor:
    """Read or change a variable. Only an update has to run a kernel."""
    variable, *operands = inputs
    op.infer(tuple([value.spec for value in inputs]), attrs)
    if not isinstance(variable, Variable):
        raise op.refusal([variable.spec], attrs, "its first input must be a variable")
    with variable._lock:
        current = variable._tensor
        old = current._buffer
        if op.variable == "assign":
            (new,) = operands
            given = new._buffer
            policy.check_inputs(op, [old, given], attrs, old.device)
            may_fail = scopes.queued_run or (scopes.partitioner and scopes.partitioner.has_begun)
            is_pending = given.data is None or may_fail
            if is_pending or given.device is not old.device or type(given) is UnplacedBuffer:
                new = _execute(OPS["Identity"], operands, {}, old)
            variable._latest = Tensor(new._buffer)
            if new._moved:
                new._give_up()
        elif op.variable == "update":
            current._moved = True
            try:
                variable._latest = _execute(op, [current, *operands], attrs, old)
            except BaseException:
                variable._latest = Tensor(old)
                raise
        return Tensor(variable._latest._buffer)


def as_values(op: Op, inputs: Sequence[Any], like: DType | None) -> list[Any]:
    """Read variables, and make tensors of the rest. Numbers and lists take the dtype `like`."""
    values: list[Any] = []
    for position, item in enumerate(inputs):
        if type(item) is Tensor:
            values.append(item)
        elif type(item) is Variable:
            if op.expand or (op.variable and position == 0):
                values.append(item)
            else:
                is_followed = scopes.tapes or scopes.graph is not None
                values.append(item.read() if is_followed else item._snapshot())
        elif isinstance(item, Value):
            if scopes.graph is None:
                raise InvalidArgument(f"{op.name}: {item!r} is used outside its graph's with block")
            values.append(item)
        elif position < len(inputs) - len(op.constants):
            values.append(as_operand(item, weak_dtype(item, like), inputs))
        elif values_in(item):
            values.append(stacked(item))
        else:
            is_empty = isinstance(item, list | tuple) and not item
            values.append(tensor_on(cpu(0), item, np.int64 if is_empty else None))
    return values


Op._apply = apply
