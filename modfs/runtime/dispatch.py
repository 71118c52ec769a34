"""The one path that every op takes: onto the tapes, and into a graph or onto a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import CPU, Device, cpu
from modfs.runtime.execution import policy
from modfs.runtime.execution.buffers import Buffer, UnplacedBuffer, compute
from modfs.runtime.execution.context import scopes
from modfs.runtime.execution.pending import PendingOp
from modfs.runtime.op import OPS, Op
from modfs.runtime.specs import DType, Spec, is_floating
from modfs.runtime.tensors import Tensor, Variable, tensor_on, unplaced
from modfs.runtime.values import Value


def apply(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Run an op, or add it to the graph that is being built."""
    buffers, specs = [], []
    for value in inputs:
        if type(value) is not Tensor or value._moved:
            return _apply_in_full(op, as_values(op, inputs), attrs)
        buffers.append(value._buffer)
        specs.append(value.spec)
    now = scopes.__dict__  # Each look at a thread-local has to find the thread.
    is_scoped = now["graph"] is not None or now["tapes"] or now["device"] or now["partitioner"]
    if is_scoped or op.expand or op.variable or op.constants or not buffers:
        return _apply_in_full(op, inputs, attrs)
    first = buffers[0]
    if (
        type(first.device) is not CPU
        or type(first) is UnplacedBuffer
        or not now["context"]._is_plain
    ):
        return _execute(op, inputs, attrs, None)
    # The commonest case, in which a small op's cost is that of these lines.
    spec = op.infer(tuple(specs), attrs)
    result = Buffer(first.device, spec if spec.value is None else Spec(*spec[:2]))
    compute(op, buffers, attrs, result, False)
    return Tensor(result)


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
        device = policy.default_device(buffers)
    policy.check_inputs(op, buffers, attrs, device)
    if not device.supports(op):
        device = policy.fallback(op, buffers, attrs, device)
        if replaces:  # A variable keeps its device, so the result goes back there.
            on_host = _start(op, inputs, attrs, Buffer(device, Spec(*spec[:2])), None)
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
    pending = PendingOp(op, buffers, attrs, result, replaces)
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
            is_pending = given.data is None or (scopes.partitioner and scopes.partitioner.has_begun)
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


def as_values(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Read variables, and make tensors of arrays and of Python's numbers and lists."""
    known = [value for value in inputs if isinstance(value, Value)]
    dtypes = [value.dtype for value in known] or [v.dtype for v in inputs if hasattr(v, "dtype")]
    like = next((dtype for dtype in dtypes if dtype.kind != "b"), None)
    operands = len(inputs) - len(op.constants)
    values = []
    for position, value in enumerate(inputs):
        if type(value) is Variable:
            is_unread = op.expand or (op.variable and position == 0)
            values.append(value if is_unread else value.read())
        elif type(value) is Tensor or (isinstance(value, Value) and scopes.graph is not None):
            values.append(value)
        elif isinstance(value, Value):
            raise InvalidArgument(f"{op.name}: {value!r} is used outside its graph's with block")
        elif position >= operands:
            is_empty = isinstance(value, list | tuple) and not value
            values.append(tensor_on(cpu(0), value, np.int64 if is_empty else None))
        else:
            values.append(
                unplaced(tensor_on(_device_for_unplaced(known), value, weak_dtype(value, like)))
            )
    return values


def _device_for_unplaced(neighbours: Sequence[Value]) -> Device:
    """Return the device for an operand that has none: where the op is going to run."""
    if scopes.graph is not None:
        return cpu(0)
    first = neighbours[0] if neighbours else None
    first = first._tensor if isinstance(first, Variable) else first
    return scopes.chosen_device() or (first._buffer.device if isinstance(first, Tensor) else cpu(0))


def weak_dtype(value: Any, like: DType | None) -> DType | None:
    """Python's numbers take the other operands' dtype, unless that would change their kind."""
    if like is None or hasattr(value, "dtype"):
        return None
    try:
        kind = np.asarray(value).dtype.kind
    except ValueError:
        return None
    fits = "iufc" if like.kind == "c" else "iuf" if is_floating(like) else "iu"
    return like if kind in fits else None


Op._apply = apply
