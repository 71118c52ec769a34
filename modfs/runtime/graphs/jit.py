"""Compiling nodes with XLA: the table's own kernels, traced by JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from modfs.errors import FailedPrecondition, InvalidArgument, Unimplemented
from modfs.runtime.devices.base import cpu
from modfs.runtime.dispatch import split_constants
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.functions import inline
from modfs.runtime.graphs.graph import CONSTANT, PLACEHOLDER, VARIABLE, Graph, Node, Symbol
from modfs.runtime.graphs.interpreter import evaluate
from modfs.runtime.graphs.tracing import isolated
from modfs.runtime.op import Op
from modfs.runtime.ops.numerics import opaque
from modfs.runtime.specs import Spec
from modfs.runtime.tensors import Tensor, Variable, adopt
from modfs.runtime.values import Value

_MOST_PROGRAMS = 64
_OPTIONS = {"xla_allow_excess_precision": False}  # Or it skips roundings to narrow floats.


def compiled(
    nodes: Sequence[Node], fed: Sequence[Symbol], fetches: Sequence[Symbol]
) -> Callable[[Sequence[Any]], Sequence[Value]]:
    """Return what runs `nodes` as one XLA program, compiled anew for each set of fed shapes.

    The interpreter runs them instead if an op would raise, so that the error and the updates before
    it are those of a session without jit. It also does for a tape or a parallel device.
    """
    _import_jax()

    @functools.lru_cache(_MOST_PROGRAMS)
    def program(*specs: Spec) -> _Program:
        with _InlinedGraph() as graph, isolated(), _deferring_refusals():
            inputs = [graph._source(PLACEHOLDER, {"spec": spec}) for spec in specs]
            results = evaluate(nodes, dict(zip(fed, inputs, strict=True)), fetches)
            outputs = [graph._capture(r.read() if type(r) is Variable else r) for r in results]
        return _Program(graph.nodes, inputs, outputs)

    def run(tensors: Sequence[Any]) -> Sequence[Value]:
        with suppress(_NeedsInterpreter):
            return program(*(tensor.spec for tensor in tensors)).run(tensors)
        return evaluate(nodes, dict(zip(fed, tensors, strict=True)), fetches)

    return run


class _NeedsInterpreter(Exception):
    """A program cannot do this run. It has changed nothing."""


@contextmanager
def _deferring_refusals() -> Iterator[None]:
    """Leave a shape rule's error to the interpreter, since an earlier op may have one too."""
    try:
        yield
    except InvalidArgument as error:
        raise _NeedsInterpreter from error


def _import_jax() -> Any:
    try:
        import jax
    except ImportError as error:
        raise FailedPrecondition("jit=True needs JAX: pip install 'modfs[xla]'") from error
    return jax


class _InlinedGraph(Graph):
    """A graph that takes, in place of a call or another composite op, the ops that it runs."""

    def _add(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Any:
        if op.composite:
            return inline(self, op, inputs, attrs)
        if op.kernel is None:
            raise Unimplemented(f"XLA cannot compile {op.name}; run it in a session without jit")
        return super()._add(op, inputs, attrs)


class _Program:
    """Nodes with no calls among them, as a pure function of feeds, constants and variables."""

    def __init__(self, nodes: list[Node], inputs: list[Symbol], outputs: list[Symbol]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._nodes = [node for node in nodes if node.op.kernel]
        self._constants = {n.outputs[0]: n.attrs["value"] for n in nodes if n.op is CONSTANT}
        self._variables = {n.outputs[0]: n.attrs["variable"] for n in nodes if n.op is VARIABLE}
        writes = [n.inputs[0] for n in nodes if n.op.variable in ("assign", "update")]
        self._written = list(dict.fromkeys(writes))
        self._devices = {node.device for node in nodes if node.device}
        static = self._static = _static_symbols(nodes)
        sources = [*inputs, *self._constants, *self._variables]
        self._fixed = [symbol for symbol in sources if symbol in static]
        self._passed = [symbol for symbol in sources if symbol not in static]
        self._jitted = _import_jax().jit(self._trace, static_argnums=0, compiler_options=_OPTIONS)

    def run(self, tensors: Sequence[Tensor | Variable]) -> list[Tensor]:
        sources: dict[Symbol, Any] = dict(zip(self._inputs, tensors, strict=True))
        sources |= self._constants | self._variables
        if self._needs_each_op(list(sources.values())):
            raise _NeedsInterpreter
        with ExitStack() as stack:
            # So that no other thread's update falls between the read and the write, and is lost.
            for variable in sorted(self._variables.values(), key=id):
                stack.enter_context(variable._lock)
            fixed = tuple((sources[s].shape, sources[s].numpy().tobytes()) for s in self._fixed)
            with _import_jax().enable_x64(True):
                passed = [sources[symbol].numpy() for symbol in self._passed]
                is_refused, *arrays = self._jitted(fixed, passed)
            if is_refused:
                raise _NeedsInterpreter
            device = scopes.chosen_device() or cpu(0)
            results = [adopt(np.asarray(array), device, owned=False) for array in arrays]
            for symbol, value in zip(self._written, results[len(self._outputs) :], strict=True):
                sources[symbol].assign(value)
        return results[: len(self._outputs)]

    def _needs_each_op(self, sources: Sequence[Tensor | Variable]) -> bool:
        """Whether a tape is to record the run, or any of it is on a device that has replicas."""
        devices = [(s._tensor if isinstance(s, Variable) else s)._buffer.device for s in sources]
        devices += map(scopes.context._find, filter(None, [*self._devices, scopes.device]))
        has_replicas = any(device.route_gradient for device in devices)
        return has_replicas or any(tape._watches(sources) for tape in scopes.tapes)

    def _trace(self, fixed: Sequence[tuple[Any, bytes]], passed: Sequence[Any]) -> list[Any]:
        """Return whether an op refuses its inputs, the outputs, and the variables' new values."""
        jax = _import_jax()
        values = dict(zip(self._passed, passed, strict=True))
        with jax.ensure_compile_time_eval():
            for symbol, (shape, data) in zip(self._fixed, fixed, strict=True):
                values[symbol] = jax.numpy.asarray(np.frombuffer(data, symbol.dtype).reshape(shape))
        is_refused = False
        for node in self._nodes:
            (output,) = node.outputs
            with jax.ensure_compile_time_eval() if output in self._static else nullcontext():
                values[output], refuses = _apply(jax, node, values)
            is_refused |= refuses
            if node.op.variable:
                values[node.inputs[0]] = values[output]
        return [is_refused, *(values[symbol] for symbol in (*self._outputs, *self._written))]


def _static_symbols(nodes: Sequence[Node]) -> set[Symbol]:
    """Return the symbols whose contents decide a shape, which XLA must know as it compiles."""
    static: set[Symbol] = set()
    for node in reversed(nodes):
        static.update(split_constants(node.op, node.inputs)[1].values())
        if node.op.variable and node.inputs[0] in static:
            static.update(node.outputs)
        if not node.op.shape_only and not static.isdisjoint(node.outputs):
            static.update(node.inputs)
    return static


def _apply(jax: Any, node: Node, values: Mapping[Symbol, Any]) -> tuple[Any, Any]:
    """Return a node's result, and whether its op refuses its inputs."""
    xp, op = jax.numpy, node.op
    assert op.kernel is not None
    operands, constants = split_constants(op, node.inputs)
    arrays = [values[symbol] for symbol in operands]
    attrs = {**node.attrs, **{name: tuple(values[s].tolist()) for name, s in constants.items()}}
    specs = tuple(Spec(array.dtype, array.shape) for array in arrays)
    with _deferring_refusals():
        spec = op.infer(specs, attrs)
    try:
        result = opaque(xp.asarray(op.kernel(xp, *arrays, **attrs), spec.dtype))
        return result, op.refuses is not None and xp.any(op.refuses(xp, *arrays, **attrs))
    except (AttributeError, NotImplementedError, TypeError, jax.errors.JAXIndexError) as error:
        reason = f"XLA cannot compile its kernel: {error}"
        raise op.refusal(specs, attrs, reason, Unimplemented) from error
    except (IndexError, ValueError) as error:
        raise _NeedsInterpreter from error
