"""Reverse-mode gradients. A tape records ops, and runs their gradients, which are ops too."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np

from modfs.caller import warn
from modfs.errors import Error, FailedPrecondition, Internal, InvalidArgument, Unimplemented
from modfs.runtime.execution.context import device, scopes
from modfs.runtime.graphs.graph import Symbol
from modfs.runtime.op import Op
from modfs.runtime.operands import overflows, scale_to_fit
from modfs.runtime.ops.elementwise import cast, cast_like, wide
from modfs.runtime.ops.shapes import ones_like
from modfs.runtime.parallel.device import place_like, route_gradient
from modfs.runtime.specs import Spec, is_floating
from modfs.runtime.tensors import Tensor, Variable, as_operand, move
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


class _Exit(NamedTuple):
    """Contents that were taken from a watched value, perhaps only to be printed."""

    key: Hashable
    position: int
    """How many ops had been recorded."""
    description: str


class Tape:
    """Records, inside its `with` block, the ops that depend on variables or on what it watches.

    It keeps their inputs and results for as long as it lives, and gives any number of gradients.

    Raises:
        FailedPrecondition: Its block is entered while it is recording already.
    """

    def __init__(self) -> None:
        self._records: list[_TapedOp] = []
        self._watched: set[Hashable] = set()
        self._exits: list[_Exit] = []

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
        # The caller's device would change how many times a gradient that has replicas counts.
        may_have_replicas = graph or scopes.graph or scopes.context._gradient_route()
        with (
            graph if graph is not None and scopes.graph is None else nullcontext(),
            device(None) if may_have_replicas else nullcontext(),
        ):
            backward = _Backward(self._records, self._watched.intersection(keys))
            self._warn_of_exits(targets, backward.needed)
            seeds = list(zip(targets, weights, strict=True))
            # Gradients are linear in the weights, so an excess of theirs can be put back last.
            scale = max([scale_to_fit(weight, value.dtype) for value, weight in seeds], default=1)
            for value, weight in seeds:
                backward.seed(value, weight, scale)
            backward.run()
            grads = [backward.gradient_of(key) for key in keys]
            return [grad if grad is None or scale == 1 else grad * scale for grad in grads]

    def _note_exit(self, value: Value, taker: str) -> None:
        if self._watches([value]):
            description = f"{taker} took the contents of a {value.spec} that the tape watches"
            self._exits.append(_Exit(value._key, len(self._records), description))

    def _warn_of_exits(self, targets: Sequence[Value], needed: set[Hashable]) -> None:
        """Warn of contents that depend on a source, and from which a target may have been made."""
        keys = {target._key for target in targets}
        first = next((taken for taken in self._exits if taken.key in needed), None)
        earlier = self._records[: first.position] if first else []
        if first and not keys <= {value._key for record in earlier for value in record.results}:
            description = first.description
        elif not keys.isdisjoint(_made_from_assignments(self._records, needed)):
            description = "an assignment took the contents of a value that the tape watches"
        else:
            return
        warn(
            f"{description} before the target was computed, and no gradient flows through them; "
            "use the runtime's ops, or rt.stop_gradient if that is meant",
            UserWarning,
        )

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


class _Sum:
    """The contributions to one value's gradient, added in a dtype that is wide enough."""

    def __init__(self, value: Value, first: Any) -> None:
        self._value = value
        self._total = first
        self._is_finished = True

    def add(self, grad: Any) -> None:
        self._total = wide(move(self._total)) + wide(move(grad))
        self._is_finished = False

    def result(self) -> Any:
        if not self._is_finished:
            self._total = _beside(self._value, cast_like(self._total, self._value))
            self._is_finished = True
        return self._total


class _Backward:
    """One pass from targets back to sources. It holds a gradient only until its last use."""

    def __init__(self, records: Sequence[_TapedOp], sources: set[Hashable]) -> None:
        self._sources = sources
        self.needed = set(sources)
        self._records = []
        for record in records:
            if not self.needed.isdisjoint(record.input_keys):
                self._records.append(record)
                self.needed.update(value._key for value in record.results if value._key)
        self._grads: dict[Hashable, _Sum] = {}

    def seed(self, target: Value, weight: Any, scale: float) -> None:
        if not is_floating(target.dtype):
            raise InvalidArgument(f"the target is {target.spec}, and only floats have gradients")
        if weight is not None:
            weight = _as_weight(weight, target)
        if target._key in self.needed:
            seed = ones_like(target) if weight is None else weight._alias()
            if scale != 1:
                seed = cast_like(cast(seed, "float64") / scale, target)
            self._add(target._key, target, _beside(target, seed))

    def run(self) -> None:
        for record in reversed(self._records):
            keys = [value._key for value in record.results]
            if self._grads.keys().isdisjoint(keys):
                continue
            with device(record.device) if record.device else nullcontext(), _colocated(record):
                grads = list(self._through(record))
            for key, value, grad in grads:  # Outside the scope, so each sum stays on its device.
                self._add(key, value, grad)

    def gradient_of(self, key: Hashable) -> Any:
        return self._grads[key].result()._alias() if key in self._grads else None

    def _through(self, record: _TapedOp) -> Iterator[tuple[Hashable, Value, Any]]:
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
            if key in self.needed:
                grad = partial() if callable(partial) else partial
                if grad is not None:
                    yield key, value, _checked(grad, value, record)

    def _take(self, key: Hashable) -> Any:
        if key in self._sources or key not in self._grads:
            return self.gradient_of(key)
        return self._grads.pop(key).result()

    def _add(self, key: Hashable, value: Value, grad: Any) -> None:
        """Accumulate `grad`, which must be a handle that nothing else uses."""
        if key in self._grads:
            self._grads[key].add(grad)
        else:
            self._grads[key] = _Sum(value, grad)


def _made_from_assignments(records: Sequence[_TapedOp], needed: set[Hashable]) -> set[Hashable]:
    """Return the keys of what was computed from a variable while it held any of `needed`."""
    holders: set[Hashable] = set()
    found: set[Hashable] = set()
    for op, _, _, results, keys, _ in records:
        if op.variable in ("assign", "update"):
            variable, given = keys[0], keys[-1]
            if given in needed or given in found:
                holders.add(variable)
            elif op.variable == "assign":
                holders.discard(variable)
        elif (op.variable and keys[0] in holders) or not found.isdisjoint(keys):
            found.update(value._key for value in results if value._key)
    return found


def _colocated(record: _TapedOp) -> AbstractContextManager[None]:
    """Keep a node's gradient where colocation put the node, so that it has as many replicas."""
    result = record.results[0]
    if isinstance(result, Symbol) and result.node.colocated_with and not record.op.variable:
        return result.node.graph.colocate_with(result)
    return nullcontext()


def _as_weight(weight: Any, target: Value) -> Any:
    dtype = np.dtype(np.float64) if overflows(weight, target.dtype) else target.dtype
    if not isinstance(weight, Value):
        weight = as_operand(weight, dtype)
    if not Spec(dtype, target.shape).admits(weight.spec):
        raise InvalidArgument(f"the output gradient is {weight.spec}, not {target.spec}")
    return weight.read() if isinstance(weight, Variable) else weight


def _beside(value: Value, grad: Any) -> Any:
    """Return a value's whole gradient on its device, with the same contents in any replicas."""
    if scopes.graph is not None:  # Where it is made depends on the device of a later call.
        return place_like(grad, value)
    if type(grad) is Tensor and type(value) is Tensor and grad.device != value.device:
        return grad.to(value.device)
    return grad


def _checked(grad: Any, value: Value, record: _TapedOp) -> Value:
    """Check the gradient of an input, and return a new handle to it on the input's device."""
    if not (isinstance(grad, Value) and value.spec.admits(grad.spec)):
        given = grad.spec if isinstance(grad, Value) else type(grad).__name__
        raise record.refusal(f"its gradient gave {given} for the input {value.spec}", Internal)
    if type(grad) is Tensor and type(value) is Tensor and grad.device != value.device:
        route = grad._buffer.device.route_gradient or value._buffer.device.route_gradient
        grad = route(grad, value) if route else grad.to(value.device)
    elif isinstance(grad, Symbol) and not isinstance(value, Variable):
        # Where either will be is known only when the graph runs, perhaps in another context.
        grad = (scopes.context._gradient_route() or route_gradient)(grad, value)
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
