"""Copying one graph's nodes into another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from modfs.errors import InvalidArgument
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.graph import PLACEHOLDER, VARIABLE, Graph, Node, Symbol
from modfs.runtime.graphs.placement import place
from modfs.runtime.values import Value


class Imported(NamedTuple):
    """The copies of the outputs and operations that an import was asked for."""

    outputs: list[Symbol]
    operations: list[Node]


def import_graph(
    graph: Graph,
    source: Graph,
    prefix: str,
    input_map: Mapping[Any, Value],
    outputs: Iterable[Symbol | str],
    operations: Iterable[Node | str],
    validate_colocation: bool,
) -> Imported:
    if not isinstance(source, Graph) or not isinstance(prefix, str):
        raise InvalidArgument(f"cannot import {source!r:.60} under the prefix {prefix!r:.60}")
    if isinstance(outputs, str | Symbol) or isinstance(operations, str | Node):
        raise InvalidArgument("outputs and operations are lists")
    wanted = [source.symbol(output) for output in outputs]
    targets = [source.node(n) if isinstance(n, str) else source._own_node(n) for n in operations]
    originals = source.nodes
    prefix = f"{prefix.removesuffix('/')}/" if prefix else ""
    names = {node.name: graph._name(node.op, prefix + node.name) for node in originals}
    with graph._all_or_nothing():
        symbols = _replacements(graph, source, input_map)
        _vacate(graph, set(names.values()))
        copies: dict[Node, Node] = {}
        for node in originals:
            if validate_colocation and (missing := set(node.colocated_with) - names.keys()):
                raise InvalidArgument(
                    f"{node.name!r} is colocated with the missing node {min(missing)!r}"
                )
            copies[node] = copy = _copy(graph, node, names, symbols, copies)
            graph._insert(copy)
            for original, symbol in zip(node.outputs, copy.outputs, strict=True):
                symbols.setdefault(original, symbol)
        if validate_colocation:
            place(list(copies.values()))
    return Imported([symbols[s] for s in wanted], [copies[node] for node in targets])


def _replacements(
    graph: Graph, source: Graph, input_map: Mapping[Any, Value]
) -> dict[Symbol, Symbol]:
    replacements = {}
    for key, value in input_map.items():
        old = source.symbol(key)
        if old in replacements:
            raise InvalidArgument(f"{old.name!r} is mapped twice")
        if not isinstance(value, Value) or not old.spec.admits(value.spec):
            raise InvalidArgument(f"{old.name!r} is {old.spec}, and is mapped to {value!r:.80}")
        new = graph._capture(value)
        if old.node.op is VARIABLE and new.node.op is not VARIABLE:
            raise InvalidArgument(f"{old.name!r} is a variable, so map it to another variable")
        if new.node.op is VARIABLE and old.node.op is not VARIABLE:
            with graph:
                new = new.node.attrs["variable"].read()
        replacements[old] = new
    return replacements


def _vacate(graph: Graph, names: set[str]) -> None:
    """Rename the nodes that mapping a tensor or a variable has just added under these names."""
    for name in sorted(names & graph._nodes.keys()):
        others = (f"{name}_{number}" for number in itertools.count(1))
        free = next(other for other in others if other not in names and other not in graph._nodes)
        graph.name(graph.node(name), free)


def _copy(
    graph: Graph,
    node: Node,
    names: Mapping[str, str],
    symbols: Mapping[Symbol, Symbol],
    copies: Mapping[Node, Node],
) -> Node:
    """Return a node's copy. Like any new node, it obeys the `with` blocks around it."""
    name = names[node.name]
    if node.op.kernel is None and node.op.expand is None:
        return Node(graph, name, node.op, (), node.attrs)
    # A placeholder that was replaced will never be fed, so wait for what replaced it.
    before = [
        symbols[other.outputs[0]].node if other.op is PLACEHOLDER else copies[other]
        for other in node.control_inputs
    ]
    beside = [names[other] for other in node.colocated_with if other in names]
    return Node(
        graph,
        name,
        node.op,
        tuple(symbols[symbol] for symbol in node.inputs),
        node.attrs,
        node.device or scopes.device,
        (*before, *graph._control_inputs),
        (*beside, *graph._colocated_with),
    )
