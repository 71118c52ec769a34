"""The parallel device, and the ops that cross between it and its components."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import Device, full_name
from modfs.runtime.dispatch import as_values
from modfs.runtime.execution.buffers import Buffer
from modfs.runtime.execution.context import Context, device, scopes
from modfs.runtime.op import OPS, Op, definer
from modfs.runtime.operands import shared_dtype
from modfs.runtime.ops.elementwise import CAST, cast_like, equal, wide
from modfs.runtime.ops.numerics import accumulator, is_narrow
from modfs.runtime.ops.shapes import zeros_like
from modfs.runtime.parallel.mirrors import Mirror, copy_to, depth, layout, run_on
from modfs.runtime.specs import DType, Spec, is_floating
from modfs.runtime.tensors import Tensor, Variable, tensor_on

_COMBINERS = {"sum": "Add", "mean": "Add", "max": "Maximum"}


class ParallelDevice(Mirror):
    """A device that runs each op on all of its components.

    A tensor on it has one value for each component. A plain tensor copied to it is replicated. An
    error says which component it came from.

    Args:
        context: The context that it adds itself to, under the next free name from `/parallel:0` up.
        components: The names of devices of that context.

    Raises:
        InvalidArgument: `components` is not a list of names, is empty, or names a device twice.
        NotFound: The context has no such device.
    """

    def __init__(self, context: Context, components: Iterable[str]) -> None:
        names = [] if isinstance(components, str) else list(components)
        if not names or not all(isinstance(name, str) for name in names):
            raise InvalidArgument(f"components must be a list of devices' names: {components!r}")
        super().__init__([context._find(name) for name in names])
        if len(set(self.components)) < len(names):
            raise InvalidArgument(f"a component is named twice in {', '.join(names)}")
        candidates = (full_name(f"/parallel:{index}") for index in itertools.count())
        self.name = next(name for name in candidates if name not in context._devices)
        self.route_gradient = route_gradient
        context.add_device(self)

    def __repr__(self) -> str:
        return f"<ParallelDevice {self.name} of {', '.join(self.components)}>"

    @property
    def components(self) -> tuple[str, ...]:
        """The full names of the component devices, in order."""
        return tuple(component.name for component in self.devices)

    def pack(self, tensors: Iterable[Any]) -> Any:
        """Make one tensor of one for each component, copying any that is not there yet.

        Args:
            tensors: The components' values, in order.

        Raises:
            InvalidArgument: Their number is not that of the components, or their dtypes or shapes
                differ.
        """
        values = list(tensors)
        if len(values) != len(self.devices):
            count = len(self.devices)
            raise InvalidArgument(f"{self.name} packs {count} tensors, not {len(values)}")
        return _PACK(*values, parallel=self.name)[0]

    def unpack(self, tensor: Any) -> tuple[Any, ...]:
        """Return a tensor's value on each component, in order.

        Args:
            tensor: A tensor on this device. Any other is replicated first.

        Raises:
            FailedPrecondition: It is on a parallel device of another layout, and has no single
                value.
        """
        return tuple(_UNPACK(tensor, parallel=self.name, count=len(self.devices)))

    def all_reduce(self, tensor: Any, reduction: Literal["sum", "mean", "max"] = "sum") -> Any:
        """Combine the components' values, first to last, and give each the same result.

        Floats are rounded to their dtype only once, at the end.

        Args:
            tensor: A tensor on this device. Any other is replicated first.
            reduction: `sum`, `mean` or `max`.

        Raises:
            InvalidArgument: The reduction is another, or does not take the dtype, as a mean takes
                only floats.
        """
        return _ALL_REDUCE(tensor, parallel=self.name, reduction=reduction)[0]


class _CrossDeviceOp(Op):
    """An op of several devices. It works on buffers, so a tape must record it as a whole."""

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        with device(None):
            read = [value.read() if isinstance(value, Variable) else value for value in inputs]
            values = as_values(self, read, shared_dtype(read))
            if scopes.graph is not None:
                return super().__call__(*values, **attrs)
            tapes = [tape for tape in scopes.tapes if tape._watches(values)]
            results = super().__call__(*values, **attrs)
            for tape in tapes:
                tape._record(self, [value._alias() for value in values], attrs, results)
            return results


def _find(name: str) -> Mirror:
    found = scopes.context._find(name)
    if not isinstance(found, Mirror):
        raise InvalidArgument(f"{name} is not a parallel device")
    return found


def _packed(mirror: Mirror, values: Sequence[Tensor]) -> Tensor:
    for value in values:
        value._buffer.wait()  # An earlier failure is not a component's.
    parts = mirror.each(lambda i: copy_to(mirror.devices[i], values[i])._buffer.share())
    return Tensor(Buffer(mirror, values[0].spec, parts))


def _unpacked(mirror: Mirror, value: Tensor) -> tuple[Tensor, ...]:
    pairs = zip(mirror.devices, copy_to(mirror, value)._buffer.wait(), strict=True)
    return tuple(Tensor(Buffer(component, value.spec, data)) for component, data in pairs)


def _reduced(home: Device, parts: Sequence[Tensor], combiner: str, divisor: int = 1) -> Tensor:
    """Combine values from first to last and divide, and only then round to their dtype."""

    def converted(value: Tensor, dtype: DType) -> Tensor:
        return value if value.dtype == dtype else run_on(home, CAST, [value], dtype=dtype)

    dtype = parts[0].dtype
    rounds_twice = combiner == "Add" and len(parts) + (divisor != 1) > 2
    wider = accumulator(dtype) if rounds_twice or is_narrow(dtype) else dtype
    terms = (converted(part, wider) for part in parts)
    total = functools.reduce(lambda a, b: run_on(home, OPS[combiner], [a, b]), terms)
    if divisor != 1:
        total = run_on(home, OPS["Divide"], [total, tensor_on(home, divisor, wider)])
    return converted(total, dtype)


def _pack_spec(first: Spec, *others: Spec, parallel: str) -> tuple[Spec]:
    spec = Spec(first.dtype, first.shape)
    if not all(spec.admits(other) for other in others):
        raise ValueError("the components must have one dtype and one shape")
    return (spec,)


def _pack(*values: Tensor, parallel: str) -> tuple[Tensor]:
    return (_packed(_find_with_count(parallel, len(values)), values),)


def _pack_gradient(grads: Any, results: Any, *values: Any, parallel: str) -> Any:
    return _UNPACK(grads[0], parallel=parallel, count=len(values))


def _unpack_specs(x: Spec, *, parallel: str, count: int) -> tuple[Spec, ...]:
    return (Spec(x.dtype, x.shape),) * count


def _unpack(x: Tensor, *, parallel: str, count: int) -> tuple[Tensor, ...]:
    return _unpacked(_find_with_count(parallel, count), x)


def _unpack_gradient(grads: Any, results: Any, x: Any, *, parallel: str, count: int) -> Any:
    pairs = zip(grads, results, strict=True)
    filled = [zeros_like(result) if grad is None else grad for grad, result in pairs]
    return _PACK(*filled, parallel=parallel)


def _find_with_count(parallel: str, count: int) -> Mirror:
    """Find a device, which may be of another context than the one that a graph was built in."""
    mirror = _find(parallel)
    if len(mirror.devices) != count:
        raise InvalidArgument(f"{parallel} has {len(mirror.devices)} components, not {count}")
    return mirror


def _reduced_spec(x: Spec, *, parallel: str, reduction: str) -> tuple[Spec]:
    if reduction not in _COMBINERS:
        raise ValueError(f"the reduction must be one of {', '.join(_COMBINERS)}")
    if reduction == "mean" and not is_floating(x.dtype):
        raise ValueError("a mean needs floats; cast first")
    OPS[_COMBINERS[reduction]].shape_rule(x, x)
    return (Spec(x.dtype, x.shape),)


def _all_reduce(x: Tensor, *, parallel: str, reduction: str) -> tuple[Tensor]:
    mirror = _find(parallel)
    parts = _unpacked(mirror, x)
    divisor = len(parts) if reduction == "mean" else 1
    total = _reduced(max(mirror.devices, key=depth), parts, _COMBINERS[reduction], divisor)
    return (_packed(mirror, [total] * len(parts)),)


def _all_reduce_gradient(grads: Any, results: Any, x: Any, *, parallel: str, reduction: str) -> Any:
    if reduction != "max":
        return _ALL_REDUCE(grads[0], parallel=parallel, reduction=reduction)
    grad = wide(grads[0])
    winners = cast_like(equal(results[0], x), grad)  # Components that tie share the gradient.
    total, ties = (_ALL_REDUCE(y, parallel=parallel, reduction="sum")[0] for y in (grad, winners))
    return [cast_like(total * winners / ties, x)]


def route_gradient(grad: Any, value: Any) -> Any:
    """Take a gradient to its value's device, summing it over replicas or sharing it among them."""
    return _ROUTE(grad, value, transposed=False)[0]


def place_like(x: Any, like: Any) -> Any:
    """Take a value to another's device, as one with the same contents in every replica."""
    return _ROUTE(x, like, transposed=True)[0]


def _routed(grad: Tensor, home: Device, transposed: bool) -> Tensor:
    """Go back through a copy: sum the gradients of replicas, or share one out among them.

    The transpose of that, for a gradient of the gradient, replicates or takes the mean.
    """
    source = grad._buffer.device
    if layout(source) == layout(home):
        return copy_to(home, grad)
    if isinstance(source, Mirror) and depth(source) >= depth(home):
        parts = [_routed(part, home, transposed) for part in _unpacked(source, grad)]
        return _reduced(home, parts, "Add", len(parts) if transposed else 1)
    assert isinstance(home, Mirror)
    share = grad if transposed else _reduced(source, [grad], "Add", len(home.devices))
    return _packed(home, [_routed(share, component, transposed) for component in home.devices])


def _route(grad: Any, value: Any, *, transposed: bool) -> tuple[Any]:
    if scopes.graph is not None:
        return (grad,)  # This is inlined only into a program that has one device.
    home = value._buffer.device
    if grad._buffer.device is home:
        return (Tensor(grad._buffer),)
    if layout(grad._buffer.device) == layout(home):
        with scopes.overridden(tapes=[], device=home.name):
            return (OPS["Identity"](grad),)  # Unlike `copy_to`, this need not wait.
    return (_routed(grad, home, transposed),)


def _route_spec(grad: Spec, value: Spec, *, transposed: bool) -> tuple[Spec]:
    return (Spec(grad.dtype, grad.shape),)


def _route_back(grads: Any, results: Any, grad: Any, value: Any, *, transposed: bool) -> Any:
    return [_ROUTE(grads[0], grad, transposed=not transposed)[0], None]


_define = definer(_CrossDeviceOp)
_PACK = _define("Pack", None, _pack_spec, _pack_gradient, expand=_pack)
_UNPACK = _define("Unpack", None, _unpack_specs, _unpack_gradient, expand=_unpack)
_ALL_REDUCE = _define("AllReduce", None, _reduced_spec, _all_reduce_gradient, expand=_all_reduce)
_ROUTE = _define(
    "RouteGradient", None, _route_spec, _route_back, expand=_route, composite=True, transfers=True
)
