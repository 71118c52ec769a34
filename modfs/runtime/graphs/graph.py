"""Graphs: ops that are recorded, to be run later."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from modfs.errors import AlreadyExists, InvalidArgument, NotFound
from modfs.runtime.dispatch import split_constants
from modfs.runtime.execution.context import GraphBuilder, scopes
from modfs.runtime.op import Op, define
from modfs.runtime.specs import Shape, Spec, as_dtype
from modfs.runtime.tensors import Tensor, Variable
from modfs.runtime.values import Value
from modfs.uri import URILike

if TYPE_CHECKING:
    from modfs.runtime.graphs.importing import Imported

_LONGEST_KNOWN_VECTOR = 64
_Item = TypeVar("_Item", "Node", "Symbol")


def _constant_spec(*, value: Tensor) -> Spec:
    dtype, shape, _ = value.spec
    if dtype.kind in "iu" and len(shape or ()) == 1 and len(value) <= _LONGEST_KNOWN_VECTOR:
        return Spec(dtype, shape, tuple(value.numpy().tolist()))
    return value.spec


# The three ways for a value to enter a graph. Whatever runs the graph supplies it.
PLACEHOLDER = define("Placeholder", None, lambda *, spec: spec)
CONSTANT = define("Constant", None, _constant_spec)
VARIABLE = define("Variable", None, lambda *, variable: variable.spec)


class Symbol(Value):
    """An output of a node: a value that is not computed yet. Ops make these in a graph's block.

    Asking for its truth or its contents raises `InvalidArgument`.

    Args:
        node: The node that gives it.
        index: Its position among that node's outputs.
        spec: What is known of it.
    """

    __slots__ = ("index", "node")

    def __init__(self, node: Node, index: int, spec: Spec) -> None:
        self.node = node
        self.index = index
        self.spec = spec
        self._key = object()

    @property
    def name(self) -> str:
        """Its name in the graph, as `node:index`."""
        return f"{self.node.name}:{self.index}"

    def __repr__(self) -> str:
        return f"<Symbol {self.name} {self.spec}>"

    def __bool__(self) -> bool:
        raise InvalidArgument(f"{self!r} has no value until its graph runs; see rt.where")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return bool(self)

    def __format__(self, format_spec: str) -> str:
        return format(bool(self) if format_spec else str(self))

    def __iter__(self) -> Any:
        if not self.shape or self.shape[0] is None:
            raise InvalidArgument(f"{self!r} has no known length to iterate over")
        return (self[index] for index in range(self.shape[0]))


@dataclass(eq=False, repr=False)
class Node:
    """One use of an op in a graph. Ops make these in a graph's block. `outputs` has its symbols.

    Args:
        graph: The graph that it belongs to.
        name: Its name, which is unique there.
        op: What it runs.
        inputs: The symbols that it reads.
        attrs: The op's attributes.
        device: The full name of the device that it must run on, if any.
        control_inputs: Nodes that must run first.
        colocated_with: The names of nodes whose device this one shares.

    Raises:
        InvalidArgument: The op's shape rule refuses the inputs or the attributes.
    """

    graph: Graph
    name: str
    op: Op
    inputs: tuple[Symbol, ...]
    attrs: Mapping[str, Any]
    device: str | None = None
    control_inputs: tuple[Node, ...] = ()
    colocated_with: tuple[str, ...] = ()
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
    return (None,) * vector.shape[0] if vector.shape[0] <= _LONGEST_KNOWN_VECTOR else None


class Graph:
    """Inside its `with` block, ops add nodes and return symbols.

    Nodes are kept in the order of their making, in which each comes after all that it needs.
    """

    _is_trace = False

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._captured: dict[object, Symbol] = {}
        self._counters: dict[str, int] = {}
        self._outer: list[GraphBuilder | None] = []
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
        """The nodes, in a new list, each after all that it needs."""
        return list(self._nodes.values())

    @property
    def variables(self) -> dict[str, Variable]:
        """The variables that the graph uses, by the names of their nodes."""
        return {node.name: node.attrs["variable"] for node in self.nodes if node.op is VARIABLE}

    def node(self, name: str) -> Node:
        """Return a node.

        Args:
            name: The node's name.

        Raises:
            NotFound: The graph has no such node.
        """
        if name not in self._nodes:
            raise NotFound(f"the graph has no node named {name!r}")
        return self._nodes[name]

    def symbol(self, name: str | Symbol) -> Symbol:
        """Return an output of a node.

        Args:
            name: `node:index`, the name of a node that has one output, or a symbol of this graph.

        Raises:
            NotFound: The graph has no such node, or the node no such output.
            InvalidArgument: It is a symbol of another graph, or neither a symbol nor a string.
        """
        if isinstance(name, Symbol):
            self._own_node(name)
            return name
        if not isinstance(name, str):
            raise InvalidArgument(f"{name!r:.60} is neither a symbol nor the name of one")
        node = self.node(name.partition(":")[0])
        for output in node.outputs:
            if name == output.name or (name == node.name and len(node.outputs) == 1):
                return output
        names = [output.name for output in node.outputs]
        raise NotFound(f"the graph has no symbol named {name!r}; that node's outputs are {names}")

    def name(self, item: _Item, name: str) -> _Item:
        """Give a node a name of your choosing, and return `item`.

        Args:
            item: A node, or a symbol, whose node is meant.
            name: A string without a colon.

        Raises:
            AlreadyExists: Another node has that name.
            InvalidArgument: The name is empty or has a colon, or `item` is not of this graph.
        """
        node = self._own_node(item)
        if name == node.name:
            return item
        old, node.name = node.name, self._name(node.op, name)

        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(node.name if other == old else other for other in names)

        if next(reversed(self._nodes)) == old:  # The usual case, which need not walk the graph.
            self._nodes[node.name] = self._nodes.pop(old)
        else:
            self._nodes = {other.name: other for other in self._nodes.values()}
            for other in self._nodes.values():
                other.colocated_with = renamed(other.colocated_with)
        self._colocated_with = renamed(self._colocated_with)
        return item

    def placeholder(
        self, dtype: Any, shape: Iterable[int | None] | None = None, *, name: str | None = None
    ) -> Symbol:
        """Add an input, which a session feeds, and return its symbol.

        Args:
            dtype: A name or a NumPy dtype.
            shape: The sizes, with None for one that is unknown, or None if the rank is unknown.
            name: The node's name. By default one is made up.

        Raises:
            InvalidArgument: The dtype, the shape or the name is not valid.
            AlreadyExists: Another node has that name.
        """
        sizes = None if shape is None else tuple(shape)
        if not all(size is None or (type(size) is int and size >= 0) for size in sizes or ()):
            raise InvalidArgument(f"{shape!r} is not a shape; use None for an unknown dimension")
        return self._source(PLACEHOLDER, {"spec": Spec(as_dtype(dtype), sizes)}, name)

    @contextmanager
    def control_dependencies(self, *before: Node | Symbol) -> Iterator[None]:
        """Make the nodes added in a `with` block run only after some others have.

        Args:
            *before: Nodes, or symbols, whose nodes are meant.

        Raises:
            InvalidArgument: One is not of this graph.
        """
        outer = self._control_inputs
        self._control_inputs = (*outer, *map(self._own_node, before))
        try:
            yield
        finally:
            self._control_inputs = outer

    @contextmanager
    def colocate_with(self, other: Node | Symbol | Variable) -> Iterator[None]:
        """Make the nodes added in a `with` block run on the same device as another.

        Args:
            other: A node, a symbol or a variable.

        Raises:
            InvalidArgument: It is not of this graph.
        """
        depth = len(self._colocated_with)
        node = self._own_node(self._capture(other) if isinstance(other, Variable) else other)
        self._colocated_with += (node.name,)
        try:
            yield
        finally:
            self._colocated_with = self._colocated_with[:depth]

    def import_graph(
        self,
        source: Graph,
        *,
        prefix: str = "",
        input_map: Mapping[Any, Value] | None = None,
        outputs: Iterable[Symbol | str] = (),
        operations: Iterable[Node | str] = (),
        validate_colocation: bool = True,
    ) -> Imported:
        """Copy the nodes of another graph here, or fail and change nothing.

        The result has the lists `outputs` and `operations`. The two graphs share their variables.

        Args:
            source: The graph to copy.
            prefix: Each copy is named `prefix/name`.
            input_map: Values to use in place of symbols of `source`, by symbol or by name.
            outputs: Symbols of `source`, or their names, whose copies to return.
            operations: Nodes of `source`, or their names, whose copies to return.
            validate_colocation: Check now that colocated nodes exist and can share a device.

        Raises:
            AlreadyExists: This graph has a node with the name of a copy.
            NotFound: A name is not in `source`.
            InvalidArgument: A mapped value does not fit its symbol, a symbol is mapped twice or is
                of another graph, or colocation cannot be met.
        """
        from modfs.runtime.graphs.importing import import_graph

        mapped = input_map or {}
        return import_graph(self, source, prefix, mapped, outputs, operations, validate_colocation)

    def save(self, uri: URILike, *, overwrite: bool = True) -> None:
        """Store the graph, its functions and its variables' values, atomically.

        Args:
            uri: The directory, which becomes a checkpoint.
            overwrite: Whether to replace a checkpoint that is there.

        Raises:
            InvalidArgument: A node's op is neither built in nor of a loaded library, or has an
                attribute that cannot be stored.
            AlreadyExists: A checkpoint is there, and `overwrite` is False.
            Error: Whatever else `modfs.checkpoint.save` raises.
        """
        from modfs.runtime.graphs.storage import save

        save(self, uri, overwrite)

    @staticmethod
    def load(uri: URILike, *, clear_devices: bool = False) -> Graph:
        """Return a stored graph, with new variables.

        Args:
            uri: The directory that `save` wrote.
            clear_devices: Drop the names of its devices, and put its variables on the CPU.

        Raises:
            NotFound: No graph is stored there, or the context lacks a variable's device.
            InvalidArgument: It is a checkpoint of something else.
            Unimplemented: Its format is newer than this modfs, or it has an op whose library is not
                loaded.
            DataLoss: It is damaged or malformed.
        """
        from modfs.runtime.graphs.storage import load

        return load(uri, clear_devices)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(self._nodes), dict(self._captured), dict(self._counters)
        try:
            yield
        except BaseException:
            self._nodes, self._captured, self._counters = before
            raise

    def _insert(self, node: Node) -> None:
        """Add a node that was made elsewhere, under the name that it has."""
        self._nodes[self._name(node.op, node.name)] = node
        if node.op is VARIABLE:
            self._captured.setdefault(node.attrs["variable"], node.outputs[0])

    def _add(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Any:
        symbols = tuple(map(self._capture, inputs))
        constraints = scopes.device, self._control_inputs, self._colocated_with
        node = Node(self, self._name(op, None), op, symbols, dict(attrs), *constraints)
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
                is_usable = value.name and ":" not in value.name and value.name not in self._nodes
                name = value.name if is_usable else None
                self._captured[key] = self._source(VARIABLE, {"variable": value}, name)
        return self._captured[key]

    def _source(self, op: Op, attrs: Mapping[str, Any], name: str | None = None) -> Symbol:
        node = Node(self, self._name(op, name), op, (), attrs)
        self._nodes[node.name] = node
        return node.outputs[0]

    def _name(self, op: Op, chosen: str | None) -> str:
        if chosen is None:
            number = self._counters.get(op.name, 0)
            while (name := f"{op.name}_{number}" if number else op.name) in self._nodes:
                number += 1
            self._counters[op.name] = number
            return name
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


def current_graph() -> Graph | None:
    """Return the graph in whose `with` block this thread is."""
    return cast("Graph | None", scopes.graph)
