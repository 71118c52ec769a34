"""Reverse-mode gradients. A tape records ops, and runs their gradients, which are ops too."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from modfs.errors import Error, FailedPrecondition, Internal, InvalidArgument, Unimplemented
from modfs.runtime.execution.context import device, scopes
from modfs.runtime.graphs.graph import Symbol
from modfs.runtime.op import Op
from modfs.runtime.ops.shapes import ones_like
from modfs.runtime.ops.state import COPY_LIKE
from modfs.runtime.specs import is_floating
from modfs.runtime.tensors import Tensor, Variable, move, tensor, unplaced
from modfs.runtime.values import Value


class _TapedOp(NamedTuple):
    op: Op
    inputs: Sequence[Value]
    attrs: Mapping[str, Any]
    results: Sequence[Value]
    input_keys: Sequence[Hashable]
    """None for an input that was not watched."""
    device: str | None

    def refusal(self, reason: str, kind: type[Error]) -> Error:
        return self.op.refusal([value.spec for value in self.inputs], self.attrs, reason, kind)


class Tape:
    """Records, inside its `with` block, the ops that depend on variables or on what it watches.

    It keeps their inputs and results for as long as it lives, and gives any number of gradients.

    Raises:
        FailedPrecondition: Its block is entered while it is recording already.
    """

    def __init__(self) -> None:
        self._records: list[_TapedOp] = []
        self._watched: set[Hashable] = set()

    def __enter__(self) -> Self:
        if self in scopes.tapes:
            raise FailedPrecondition("this tape is recording already; nest a second one")
        scopes.tapes = [*scopes.tapes, self]
        return self

    def __exit__(self, *exception: object) -> None:
        scopes.tapes = [tape for tape in scopes.tapes if tape is not self]

    def watch(self, *values: Value) -> None:
        """Record what is computed from some values from now on.

        Args:
            *values: Floating tensors or symbols. Variables are watched without this.

        Raises:
            InvalidArgument: One is not a tensor, a variable or a symbol, or is not floating.
        """
        for value in _listed(values, "what a tape watches"):
            if not is_floating(value.dtype):
                raise InvalidArgument(f"cannot watch {value.spec}: only floats have gradients")
            self._follow(value)

    def gradient(self, target: Any, sources: Any, output_gradient: Any = None) -> Any:
        """Return the gradient of the sum of `target` for each source, or None if it has no effect.

        Args:
            target: A floating value, or a sequence of them.
            sources: A value, a sequence or a mapping. The result has the same form.
            output_gradient: Weights for the target's elements. Several targets take a sequence of
                them.

        Raises:
            InvalidArgument: A target or a source is not a value, a target is not floating, or the
                weights do not match the targets.
            Unimplemented: An op on the way has no gradient, or gives complex values.
            Internal: An op's gradient gave something that does not fit its inputs.
        """
        if isinstance(sources, Value):
            return self.gradient(target, [sources], output_gradient)[0]
        if isinstance(sources, Mapping):
            grads = self.gradient(target, sources.values(), output_gradient)
            return dict(zip(sources, grads, strict=True))
        if isinstance(target, Value):
            target, output_gradient = [target], [output_gradient]
        targets = _listed(target, "a target")
        weights = [None] * len(targets) if output_gradient is None else list(output_gradient)
        if len(weights) != len(targets):
            raise InvalidArgument(f"{len(weights)} output gradients for {len(targets)} targets")
        keys = [source._key for source in _listed(sources, "a source")]

        graph = next((value.node.graph for value in targets if isinstance(value, Symbol)), None)
        with (
            graph if graph is not None and scopes.graph is None else nullcontext(),
            # The caller's device could replicate a gradient, which would then count many times.
            device(None) if scopes.context._gradient_route() else nullcontext(),
        ):
            backward = _Backward(self._records, self._watched.intersection(keys))
            for value, weight in zip(targets, weights, strict=True):
                backward.seed(value, weight)
            backward.run()
        return [backward.gradient_of(key) for key in keys]

    def _follow(self, value: Value) -> None:
        if value._key is None:
            value._key = object()
        self._watched.add(value._key)

    def _watches(self, inputs: Sequence[Value]) -> bool:
        for value in inputs:
            if type(value) is Variable and is_floating(value.dtype):
                self._watched.add(value._key)
        return not self._watched.isdisjoint([value._key for value in inputs])

    def _record(
        self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], result: Any
    ) -> None:
        results = result if op.expand else (result,)
        # Complex results are followed so that a path through one is refused, not taken for none.
        inexact = [value for value in results if is_floating(value.dtype) or _is_complex(value)]
        if inexact and not op.stops_gradient:
            keys = [value._key if value._key in self._watched else None for value in inputs]
            for value in inexact:
                self._follow(value)
            kept = [value._alias() for value in results]
            self._records.append(_TapedOp(op, inputs, attrs, kept, keys, scopes.device))


class _Backward:
    """One pass from targets back to sources. It holds a gradient only until its last use."""

    def __init__(self, records: Sequence[_TapedOp], sources: set[Hashable]) -> None:
        self._sources = sources
        self._needed = set(sources)
        self._records = []
        for record in records:
            if not self._needed.isdisjoint(record.input_keys):
                self._records.append(record)
                self._needed.update(value._key for value in record.results if value._key)
        self._grads: dict[Hashable, Any] = {}

    def seed(self, target: Value, weight: Any) -> None:
        if not is_floating(target.dtype):
            raise InvalidArgument(f"the target is {target.spec}, and only floats have gradients")
        if weight is not None:
            if not isinstance(weight, Value):
                weight = unplaced(tensor(weight, target.dtype))
            if not target.spec.admits(weight.spec):
                raise InvalidArgument(f"the output gradient is {weight.spec}, not {target.spec}")
            weight = weight.read() if isinstance(weight, Variable) else weight
            if type(weight) is type(target) is Tensor and weight.device != target.device:
                weight = weight.to(target.device)
        if target._key in self._needed:
            self._add(target._key, ones_like(target) if weight is None else weight._alias())

    def run(self) -> None:
        for record in reversed(self._records):
            keys = [value._key for value in record.results]
            if self._grads.keys().isdisjoint(keys):
                continue
            with device(record.device) if record.device else nullcontext():
                grads = list(self._through(record))
            for key, grad in grads:  # Outside the scope, so that each sum stays on its device.
                self._add(key, grad)

    def gradient_of(self, key: Hashable) -> Any:
        return self._grads[key]._alias() if key in self._grads else None

    def _through(self, record: _TapedOp) -> Iterator[tuple[Hashable, Any]]:
        """Give up the gradients of a record's results for those of the inputs that need one."""
        op, inputs, attrs, results, keys, _ = record
        grads = [self._take(value._key) for value in results]
        if op.gradient is None or any(map(_is_complex, results)):
            subject = "complex values have" if op.gradient else "this op has"
            raise record.refusal(f"{subject} no gradient; see rt.stop_gradient", Unimplemented)
        if op.expand:
            partials = op.gradient(tuple(grads), tuple(results), *inputs, **attrs)
        else:
            partials = op.gradient(grads[0], results[0], *inputs, **attrs)
        counts = len(inputs), len(inputs) - len(op.constants)
        if not isinstance(partials, list | tuple) or len(partials) not in counts:
            raise record.refusal("its gradient must give a list, one item for each input", Internal)
        for key, value, partial in zip(keys, inputs, partials, strict=False):
            if key in self._needed:
                grad = partial() if callable(partial) else partial
                if grad is not None:
                    yield key, _checked(grad, value, record)

    def _take(self, key: Hashable) -> Any:
        if key in self._sources and key in self._grads:
            return self._grads[key]._alias()
        return self._grads.pop(key, None)

    def _add(self, key: Hashable, grad: Any) -> None:
        """Accumulate `grad`, which must be a handle that nothing else uses."""
        earlier = self._grads.pop(key, None)
        self._grads[key] = grad if earlier is None else move(earlier) + move(grad)


def _checked(grad: Any, value: Value, record: _TapedOp) -> Value:
    """Check the gradient of an input, and return a new handle to it on the input's device."""
    if not (isinstance(grad, Value) and value.spec.admits(grad.spec)):
        given = grad.spec if isinstance(grad, Value) else type(grad).__name__
        raise record.refusal(f"its gradient gave {given} for the input {value.spec}", Internal)
    if type(grad) is Tensor and type(value) is Tensor and grad.device != value.device:
        route = grad._buffer.device.route_gradient or value._buffer.device.route_gradient
        grad = route(grad, value) if route else grad.to(value.device)
    elif (
        isinstance(grad, Symbol)
        and isinstance(value, Symbol)
        and (route := scopes.context._gradient_route())
    ):
        grad = route(grad, value)  # Where either will be is known only when the graph runs.
    elif isinstance(value, Symbol) and record.device and record.op.transfers:
        with device(None):  # The gradient of `to` goes back.
            grad = COPY_LIKE(value, grad)
    handle: Value = grad._alias()
    return handle


def _is_complex(value: Value) -> bool:
    return value.dtype.kind == "c"


def _listed(values: Any, role: str) -> list[Value]:
    is_many = hasattr(values, "__iter__") and not hasattr(values, "dtype")
    listed = list(values) if is_many else [values]
    for value in listed:
        if not isinstance(value, Value):
            kind = type(value).__name__
            raise InvalidArgument(f"{role} must be a tensor, a variable or a symbol, not {kind}")
    return listed
