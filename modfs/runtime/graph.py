"""Graphs: ops that are recorded, to be run later."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from modfs.errors import AlreadyExists, InvalidArgument, NotFound
from modfs.runtime.context import scopes
from modfs.runtime.dispatch import split_constants
from modfs.runtime.op import Op, define
from modfs.runtime.specs import Shape, Spec, as_dtype
from modfs.runtime.tensors import Tensor, Variable
from modfs.runtime.values import Value

_LONGEST_KNOWN_VECTOR = 64


def _constant_spec(*, value: Tensor) -> Spec:
    dtype, shape, _ = value.spec
    if dtype.kind in "iu" and len(shape or ()) == 1 and len(value) <= _LONGEST_KNOWN_VECTOR:
        return Spec(dtype, shape, tuple(value.numpy().tolist()))
    return value.spec


# The three ways for a value to enter a graph. Whatever runs the graph supplies it.
PLACEHOLDER = define(Op("Placeholder", None, lambda *, spec: spec))
CONSTANT = define(Op("Constant", None, _constant_spec))
VARIABLE = define(Op("Variable", None, lambda *, variable: variable.spec))


class Symbol(Value):
    """An output of a node: a value that is not computed yet."""

    __slots__ = ("index", "node")

    def __init__(self, node: Node, index: int, spec: Spec) -> None:
        self.node = node
        self.index = index
        self.spec = spec
        self._key = object()

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    def __repr__(self) -> str:
        return f"<Symbol {self.name} {self.spec}>"

    def __bool__(self) -> bool:
        raise InvalidArgument(f"{self!r} has no value until its graph runs; see rt.where")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return bool(self)

    def __iter__(self) -> Any:
        if not self.shape or self.shape[0] is None:
            raise InvalidArgument(f"{self!r} has no known length to iterate over")
        return (self[index] for index in range(self.shape[0]))


@dataclass(eq=False, repr=False)
class Node:
    """One use of an op in a graph."""

    graph: Graph
    name: str
    op: Op
    inputs: tuple[Symbol, ...]
    attrs: Mapping[str, Any]
    device: str | None = None
    control_inputs: tuple[Node, ...] = ()
    """Nodes that must run first."""
    colocated_with: tuple[str, ...] = ()
    """The names of nodes whose device this one shares."""
    outputs: tuple[Symbol, ...] = field(init=False)

    def __post_init__(self) -> None:
        operands, constants = split_constants(self.op, self.inputs)
        known = {name: _known_elements(symbol.spec) for name, symbol in constants.items()}
        specs = self.op.infer(tuple(symbol.spec for symbol in operands), {**self.attrs, **known})
        specs = specs if self.op.expand else (specs,)
        self.outputs = tuple(Symbol(self, index, spec) for index, spec in enumerate(specs))

    def __repr__(self) -> str:
        return f"<Node {self.name} of {self.op.name}>"


def _known_elements(vector: Spec) -> Shape:
    if vector.value is not None or vector.shape is None or vector.shape[0] is None:
        return vector.value
    return (None,) * vector.shape[0]


class Graph:
    """Inside its `with` block, ops add nodes and return symbols.

    Nodes are kept in the order of their making, in which each comes after all that it needs.
    """

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._captured: dict[object, Symbol] = {}
        self._counters: dict[str, Iterator[int]] = {}
        self._outer: list[Graph | None] = []
        self._control_inputs: tuple[Node, ...] = ()
        self._colocated_with: tuple[str, ...] = ()

    def __enter__(self) -> Self:
        self._outer.append(scopes.graph)
        scopes.graph = self
        return self

    def __exit__(self, *exception: object) -> None:
        scopes.graph = self._outer.pop()

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def node(self, name: str) -> Node:
        if name not in self._nodes:
            raise NotFound(f"the graph has no node named {name!r}")
        return self._nodes[name]

    def placeholder(
        self, dtype: Any, shape: Iterable[int | None] | None = None, *, name: str | None = None
    ) -> Symbol:
        """Add an input. None stands for an unknown dimension, or for an unknown rank."""
        sizes = None if shape is None else tuple(shape)
        if not all(size is None or (type(size) is int and size >= 0) for size in sizes or ()):
            raise InvalidArgument(f"{shape!r} is not a shape; use None for an unknown dimension")
        return self._source(PLACEHOLDER, {"spec": Spec(as_dtype(dtype), sizes)}, name)

    @contextmanager
    def control_dependencies(self, *before: Node | Symbol) -> Iterator[None]:
        """Make the nodes added in the block run only after these have."""
        outer = self._control_inputs
        self._control_inputs = (*outer, *map(self._own_node, before))
        try:
            yield
        finally:
            self._control_inputs = outer

    @contextmanager
    def colocate_with(self, other: Node | Symbol | Variable) -> Iterator[None]:
        """Make the nodes added in the block run on the device of `other`."""
        outer = self._colocated_with
        node = self._own_node(self._capture(other) if isinstance(other, Variable) else other)
        self._colocated_with = (*outer, node.name)
        try:
            yield
        finally:
            self._colocated_with = outer

    def _add(
        self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], name: str | None = None
    ) -> Any:
        symbols = tuple(map(self._capture, inputs))
        constraints = scopes.device, self._control_inputs, self._colocated_with
        node = Node(self, self._name(op, name), op, symbols, dict(attrs), *constraints)
        self._nodes[node.name] = node
        return node.outputs if op.expand else node.outputs[0]

    def _capture(self, value: Value) -> Symbol:
        """Return the symbol that stands here for any value."""
        if isinstance(value, Symbol):
            self._own_node(value)
            return value
        assert isinstance(value, Tensor | Variable)
        key = value._buffer if isinstance(value, Tensor) else value
        if key not in self._captured:
            if isinstance(value, Tensor):
                self._captured[key] = self._source(CONSTANT, {"value": Tensor(value._buffer)})
            else:
                name = None if value.name in self._nodes else value.name
                self._captured[key] = self._source(VARIABLE, {"variable": value}, name)
        return self._captured[key]

    def _source(self, op: Op, attrs: Mapping[str, Any], name: str | None = None) -> Symbol:
        node = Node(self, self._name(op, name), op, (), attrs)
        self._nodes[node.name] = node
        return node.outputs[0]

    def _name(self, op: Op, chosen: str | None) -> str:
        if chosen is None:
            numbers = self._counters.setdefault(op.name, itertools.count())
            names = (f"{op.name}_{number}" if number else op.name for number in numbers)
            return next(name for name in names if name not in self._nodes)
        if not isinstance(chosen, str) or not chosen or ":" in chosen:
            raise InvalidArgument(f"{chosen!r} cannot name a node: use a string without a colon")
        if chosen in self._nodes:
            raise AlreadyExists(f"the graph has a node named {chosen!r} already")
        return chosen

    def _own_node(self, item: Node | Symbol) -> Node:
        node = item.node if isinstance(item, Symbol) else item
        if not isinstance(node, Node) or node.graph is not self:
            raise InvalidArgument(f"{item!r} is not of this graph")
        return node
