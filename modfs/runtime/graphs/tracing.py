"""`rt.function`: Python, run once for each signature to make a function."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.functions import CALL, Function, extract
from modfs.runtime.graphs.graph import CONSTANT, PLACEHOLDER, Graph, Node, Symbol
from modfs.runtime.op import Op
from modfs.runtime.specs import Spec
from modfs.runtime.tensors import Tensor, as_operand
from modfs.runtime.values import Value


def function(python: Callable[..., Any]) -> Traced:
    """Make a Python function or method run as a graph, traced once for each signature.

    A signature is the dtype and shape of each tensor or array, and the value of any other argument.
    The result is called as the Python would be, and its `trace` gives an `rt.Function`.

    Args:
        python: What to trace. Its effects other than ops happen only while it is traced.

    Raises:
        InvalidArgument: It cannot be called.
    """
    if not callable(python):
        raise InvalidArgument(f"rt.function takes something to call, not {python!r:.60}")
    return Traced(python, {})


class _Slot(NamedTuple):
    """Stands for a tensor, by its position among a function's inputs or outputs."""

    position: int


class _Trace(NamedTuple):
    function: Function
    returned: Any
    """What the Python returned, with slots for the tensors."""


class Traced:
    """What `rt.function` returns. Call it as the Python would be called."""

    def __init__(self, python: Callable[..., Any], traces: dict[Hashable, _Trace]) -> None:
        functools.update_wrapper(self, python, updated=())
        self._python = python
        self._name = getattr(python, "__name__", type(python).__name__)
        self._parameters = inspect.signature(python)
        self._traces = traces
        self._traces_by_instance: dict[int, dict[Hashable, _Trace]] = {}
        self._kept: list[object] = []

    def __get__(self, instance: object, owner: type | None = None) -> Traced:
        if instance is None:
            return self
        if id(instance) not in self._traces_by_instance:
            try:
                weakref.finalize(instance, self._traces_by_instance.pop, id(instance), None)
            except TypeError:
                self._kept.append(instance)  # Or another object could come to have its id.
        traces = self._traces_by_instance.setdefault(id(instance), {})
        return Traced(self._python.__get__(instance, owner), traces)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function for these arguments, and trace it first if their signature is new.

        Args:
            *args: Tensors, variables, arrays and hashable values, or lists, tuples and dicts of
                them.
            **kwargs: The same, by name.

        Raises:
            InvalidArgument: An argument is of another sort, or the Python makes a variable on every
                call or asks for a symbol's contents.
        """
        (traced, returned), values = self._find(args, kwargs)
        return _fill_slots(returned, CALL(*values, *traced.captures, function=traced))

    def trace(self, /, *args: Any, **kwargs: Any) -> Function:
        """Return the function for these arguments, and do not run it.

        Its inputs are the distinct tensors among them, and its outputs those among the results.

        Args:
            *args: Tensors, variables, arrays and hashable values, or lists, tuples and dicts of
                them.
            **kwargs: The same, by name.

        Raises:
            InvalidArgument: An argument is of another sort, or the Python makes a variable on every
                call or asks for a symbol's contents.
        """
        return self._find(args, kwargs)[0].function

    def _find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Trace, list[Value]]:
        bound = self._parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments, values = _extract_tensors(bound.arguments)
        specs = [Spec(value.dtype, value.shape) for value in values]
        # A gradient is traced differently where it may have to cross between replicas.
        key = _key(arguments), scopes.context._gradient_route(), *specs
        if trace := self._traces.get(key):
            return trace, values
        # State that is made on first use is made once. Other variables would be new on each eager
        # call, and shared between traced ones.
        for _ in range(2):
            made = scopes.variables_made
            trace = self._record(bound, arguments, specs)
            if scopes.variables_made == made:
                break
        else:
            raise InvalidArgument(f"{self._name} makes a variable on every call; make it outside")
        # An enclosing graph's symbols mean nothing to the next caller.
        if not any(isinstance(value, Symbol) for value in trace.function.captures):
            self._traces[key] = trace
        return trace, values

    def _record(self, bound: inspect.BoundArguments, arguments: Any, specs: list[Spec]) -> _Trace:
        with _TracedGraph() as graph, isolated():
            inputs = [graph._source(PLACEHOLDER, {"spec": spec}) for spec in specs]
            bound.arguments = _fill_slots(arguments, inputs)
            returned, results = _extract_tensors(self._python(*bound.args, **bound.kwargs))
            outputs = [graph._capture(result) for result in results]
        return _Trace(extract(self._name, inputs, outputs, graph.effects, graph.outer()), returned)


def isolated() -> AbstractContextManager[None]:
    """Hide the caller's tapes and device, which apply to a call and not to what is called."""
    return scopes.overridden(tapes=[], device=None)


class _TracedGraph(Graph):
    """A graph that keeps its effects in order, and notes the values that it takes from outside."""

    _is_trace = True

    def __init__(self) -> None:
        super().__init__()
        self.effects: list[Node] = []
        self._last_access: tuple[Node, ...] = ()
        self._outer_values: dict[Symbol, Value] = {}
        self._handles: list[tuple[Symbol, weakref.ref[Tensor]]] = []

    def outer(self) -> dict[Symbol, Value]:
        """Return the values that must be inputs, because a tape may watch them at some call.

        A tensor whose handles are all gone never can be watched, so it stays a constant.
        """
        handles = [(symbol, handle()) for symbol, handle in reversed(self._handles)]
        return self._outer_values | {s: handle for s, handle in handles if handle is not None}

    def _add(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Any:
        result = super()._add(op, inputs, attrs)
        if op.variable or (op.expand and not op.transfers):
            node = next(reversed(self._nodes.values()))
            node.control_inputs += self._last_access
            self._last_access = (node,)
            if op.variable != "read":
                self.effects.append(node)
        elif op.refuses:  # Eager code would raise, whether or not it used the result.
            self.effects.append(result.node)
        return result

    def _capture(self, value: Value) -> Symbol:
        if isinstance(value, Tensor):
            key = value._buffer, value._key
            if key not in self._captured:
                self._captured[key] = self._source(CONSTANT, {"value": Tensor(value._buffer)})
            if value._key is not None and not value._moved:
                self._outer_values.setdefault(self._captured[key], value._alias())
            elif not value._moved:
                self._handles.append((self._captured[key], weakref.ref(value)))
            return self._captured[key]
        if isinstance(value, Symbol) and value.node.graph is not self:
            if value not in self._captured:
                self._captured[value] = self._source(PLACEHOLDER, {"spec": value.spec})
                self._outer_values[self._captured[value]] = value
            return self._captured[value]
        return super()._capture(value)


def _map(change: Callable[[Any], Any], item: Any) -> Any:
    """Rebuild nested lists, tuples and dicts, with everything else changed."""
    if isinstance(item, dict):
        rebuilt = copy.copy(item)
        rebuilt.update({key: _map(change, value) for key, value in item.items()})
        return rebuilt
    if isinstance(item, list | tuple) and not isinstance(item, _Slot):
        return getattr(item, "_make", type(item))([_map(change, value) for value in item])
    return change(item)


def _extract_tensors(nest: Any) -> tuple[Any, list[Value]]:
    """Put slots in place of the tensors, symbols and arrays. One given twice has one slot."""
    slots: dict[int, _Slot] = {}
    values: list[Value] = []

    def take(item: Any) -> Any:
        if not isinstance(item, Tensor | Symbol | np.ndarray | np.generic):
            return item
        if id(item) not in slots:
            slots[id(item)] = _Slot(len(values))
            values.append(item if isinstance(item, Value) else as_operand(item))
        return slots[id(item)]

    return _map(take, nest), values


def _fill_slots(nest: Any, values: Sequence[Value]) -> Any:
    return _map(lambda item: values[item.position] if isinstance(item, _Slot) else item, nest)


def _key(item: Any) -> tuple[Any, ...]:
    """Return what tells one argument from another: 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(item, dict):
        return type(item), *map(_key, item.items())
    if isinstance(item, list | tuple):
        return type(item), *map(_key, item)
    if isinstance(item, float | complex):
        return type(item), repr(item)
    with suppress(TypeError):
        hash(item)
        return type(item), item
    raise InvalidArgument(
        f"a traced function cannot take a {type(item).__name__}: pass tensors, variables, arrays "
        "and hashable values, or lists, tuples and dicts of them"
    )
