"""Functions: a graph with a signature, which is called as one op."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modfs.errors import InvalidArgument
from modfs.runtime.execution.context import scopes
from modfs.runtime.execution.partition import partitioned
from modfs.runtime.graphs.graph import PLACEHOLDER, VARIABLE, Graph, Node, Symbol, current_graph
from modfs.runtime.graphs.interpreter import evaluate, prune
from modfs.runtime.op import Op, definer
from modfs.runtime.operands import kind_in, weak_dtype
from modfs.runtime.ops.state import IDENTITY
from modfs.runtime.specs import Spec
from modfs.runtime.tensors import Tensor, Variable, as_operand
from modfs.runtime.values import Value


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A graph with a signature, which is called as one op. A call runs every node, in order.

    Make one with `from_graph`, or with `trace` of an `rt.function`.

    Args:
        name: What errors and stored graphs call it.
        graph: The body. It refers to nothing outside itself: even its variables are inputs.
        inputs: The body's placeholders.
        outputs: The body's symbols that a call returns.
        control_outputs: Nodes that run although no output needs them.
        captures: What calling it supplies for the last inputs. A Call node has these among its own
            inputs.
    """

    name: str
    graph: Graph
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]
    control_outputs: tuple[Node, ...] = ()
    captures: tuple[Value, ...] = ()

    @classmethod
    def from_graph(
        cls,
        name: str,
        inputs: Iterable[Symbol],
        outputs: Iterable[Symbol],
        *,
        control_outputs: Iterable[Node | Symbol] = (),
        append_hash: bool = False,
    ) -> Function:
        """Copy the part of a graph that lies between any of its symbols and others.

        Args:
            name: The function's name.
            inputs: The symbols that its arguments replace.
            outputs: The symbols that it returns.
            control_outputs: Nodes, or their symbols, that run although no output needs them.
            append_hash: End the name with a hash of what the function computes.

        Raises:
            InvalidArgument: The name is empty, the symbols are not in lists or are of several
                graphs, an input is repeated, or a placeholder is needed that is no input.
        """
        if not isinstance(name, str) or not name:
            raise InvalidArgument(f"{name!r} cannot name a function")
        if any(isinstance(part, Value | Node) for part in (inputs, outputs, control_outputs)):
            raise InvalidArgument(f"{name}: give inputs, outputs and control outputs as lists")
        targets = [item.node if isinstance(item, Symbol) else item for item in control_outputs]
        function = extract(name, list(inputs), list(outputs), targets, {})
        if append_hash:
            return dataclasses.replace(function, name=f"{name}_{function._digest}")
        return function

    def __repr__(self) -> str:
        takes, gives = (
            ", ".join(str(s.spec) for s in part) for part in (self._explicit_inputs, self.outputs)
        )
        return f"<Function {self.name}({takes}) -> ({gives})>"

    def __call__(self, *arguments: Any) -> Any:
        """Return a tuple of the outputs. In a graph, a call that has none returns its node.

        Args:
            *arguments: A value for each input, apart from the captures.

        Raises:
            InvalidArgument: Their number, or a dtype or a shape, is wrong.
            Error: Whatever an op of the body raises.
        """
        if len(arguments) != len(self._explicit_inputs):
            raise InvalidArgument(
                f"{self!r} takes {len(self._explicit_inputs)} inputs, not {len(arguments)}"
            )
        values = [*map(self._argument, self._explicit_inputs, arguments), *self.captures]
        results = CALL(*values, function=self)
        return graph.nodes[-1] if not results and (graph := current_graph()) else results

    @property
    def _explicit_inputs(self) -> tuple[Symbol, ...]:
        return self.inputs[: len(self.inputs) - len(self.captures)]

    def _argument(self, symbol: Symbol, given: Any) -> Value:
        if isinstance(given, Variable) and symbol not in self._variables:
            given = given.read()
        if isinstance(given, Value):
            return given
        dtype = weak_dtype(given, symbol.dtype)
        if symbol.dtype.kind not in "biu" and not hasattr(given, "dtype") and kind_in(given) == "b":
            dtype = symbol.dtype
        value: Value = as_operand(given, dtype)
        return value

    @functools.cached_property
    def _variables(self) -> frozenset[Symbol]:
        """The symbols of the body that stand for a variable itself, and not for its value."""
        found: set[Symbol] = set()
        for node in self.graph.nodes:
            if node.op is CALL:
                inner = node.attrs["function"]
                pairs = zip(node.inputs, inner.inputs, strict=True)
                found.update(symbol for symbol, its in pairs if its in inner._variables)
            elif node.op.variable or (node.op.expand and not node.op.transfers):
                found.update(node.inputs[:1] if node.op.variable else node.inputs)
        return frozenset(found)

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op is not PLACEHOLDER]

    @functools.cached_property
    def _digest(self) -> str:
        """A hash of what it computes. The names of its nodes play no part."""
        number = {node.name: position for position, node in enumerate(self.graph.nodes)}

        def numbered(items: Iterable[Symbol | Node]) -> list[Any]:
            return [
                (number[i.node.name], i.index) if isinstance(i, Symbol) else number[i.name]
                for i in items
            ]

        rows: list[Any] = [numbered(self.inputs), numbered(self.outputs)]
        rows.append(numbered(self.control_outputs))
        for node in self.graph.nodes:
            attrs = [(key, _contents(value)) for key, value in sorted(node.attrs.items())]
            edges = numbered([*node.inputs, *node.control_inputs])
            places = node.device, [number[name] for name in node.colocated_with]
            rows.append((node.op.name, attrs, edges, places))
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def _contents(attribute: Any) -> Any:
    if isinstance(attribute, Tensor):
        return attribute.spec, hashlib.sha256(attribute.numpy().tobytes()).hexdigest()
    return attribute._digest if isinstance(attribute, Function) else attribute


def extract(
    name: str,
    inputs: Sequence[Symbol],
    outputs: Sequence[Symbol],
    targets: Sequence[Node],
    outer: Mapping[Symbol, Value],
) -> Function:
    """Copy nodes into a body. Variables, and the symbols in `outer`, become its captures."""
    _check_signature(name, inputs, outputs, targets)
    needed = prune(outputs, targets, {*inputs, *outer})
    used = [*(symbol for node in needed for symbol in node.inputs), *outputs]
    captured = {symbol: outer[symbol] for symbol in used if symbol in outer}
    for node in needed:
        if node.op is VARIABLE and node.outputs[0] not in inputs:
            captured[node.outputs[0]] = node.attrs["variable"]
        elif node.op is PLACEHOLDER:
            raise InvalidArgument(f"{name} needs the placeholder {node.name}, which is no input")

    body = Graph()
    symbols: dict[Symbol, Symbol] = {}
    copies: dict[str, Node] = {}
    for symbol in (*inputs, *captured):
        # An argument need not have the elements that the symbol in its place was known to have.
        spec = symbol.spec if symbol in captured else Spec(symbol.dtype, symbol.shape)
        symbols[symbol] = body._source(PLACEHOLDER, {"spec": spec})
        copies[symbol.node.name] = symbols[symbol].node
    for node in needed:
        if node.op in (PLACEHOLDER, VARIABLE):
            continue
        copy = copies[node.name] = Node(
            body,
            body._name(node.op, None if node.name in body._nodes else node.name),
            node.op,
            tuple(symbols[symbol] for symbol in node.inputs),
            node.attrs,
            node.device,
            tuple(copies[n.name] for n in node.control_inputs if n.name in copies),
            tuple(copies[other].name for other in node.colocated_with if other in copies),
        )
        body._nodes[copy.name] = copy
        for symbol, output in zip(node.outputs, copy.outputs, strict=True):
            symbols.setdefault(symbol, output)
    return Function(
        name,
        body,
        tuple(symbols[symbol] for symbol in (*inputs, *captured)),
        tuple(symbols[symbol] for symbol in outputs),
        tuple(copies[node.name] for node in targets),
        tuple(captured.values()),
    )


def _check_signature(
    name: str, inputs: Sequence[Symbol], outputs: Sequence[Symbol], targets: Sequence[Node]
) -> None:
    for items, kind in ([*inputs, *outputs], Symbol), (targets, Node):
        for item in items:
            if not isinstance(item, kind):
                raise InvalidArgument(f"{name}: {item!r:.60} is not a graph's {kind.__name__}")
    if len({node.graph for node in [*(s.node for s in (*inputs, *outputs)), *targets]}) > 1:
        raise InvalidArgument(f"{name}: its inputs and outputs are of different graphs")
    if len(set(inputs)) < len(inputs):
        raise InvalidArgument(f"{name}: one symbol is given as two inputs")


class _Call(Op):
    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        """A tape sees the ops of the body, in a graph as it does eagerly.

        So a gradient uses the very values that the call computed, and neither repeats an effect
        nor reads a variable again.
        """
        graph, function = current_graph(), attrs["function"]
        if graph and function.outputs and any(tape._watches(inputs) for tape in scopes.tapes):
            return inline(graph, self, inputs, attrs)
        return super().__call__(*inputs, **attrs)


def inline(graph: Graph, op: Op, values: Sequence[Value], attrs: Mapping[str, Any]) -> Any:
    """Add the ops that a composite op runs to the graph that is being built, in place of it."""
    assert op.expand is not None
    op.infer(tuple(value.spec for value in values), attrs)
    start = len(graph._nodes)
    results = op.expand(*values, **attrs)
    # As with a Call, to fetch any output is to run the whole body.
    added = [node for node in graph.nodes[start:] if node.inputs or node.op.expand]
    with graph.control_dependencies(*added):
        return tuple(map(IDENTITY, results))


def _output_specs(*given: Spec, function: Function) -> tuple[Spec, ...]:
    if len(given) != len(function.inputs):
        raise ValueError(f"{function.name} takes {len(function.inputs)} inputs")
    for position, (symbol, spec) in enumerate(zip(function.inputs, given, strict=True)):
        if not symbol.spec.admits(spec):
            raise ValueError(f"input {position} of {function.name} must be {symbol.spec}")
    return tuple(symbol.spec for symbol in function.outputs)


def _run(*values: Value, function: Function) -> tuple[Value, ...]:
    """The one place where the nodes of a function run."""
    feeds = dict(zip(function.inputs, map(_taken_over, values), strict=True))
    with partitioned(values):
        return tuple(evaluate(function._nodes, feeds, function.outputs))


def _taken_over(value: Value) -> Value:
    """Take over a moved tensor, which the body may use more than once."""
    if not (isinstance(value, Tensor) and value._moved):
        return value
    handle = value._alias()
    value._give_up()
    return handle


CALL = definer(_Call)("Call", None, _output_specs, expand=_run, composite=True)
