"""Running a graph's nodes one by one, through the dispatcher."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from modfs.errors import InvalidArgument
from modfs.runtime.execution.context import device, scopes
from modfs.runtime.execution.pending import QueuedRun
from modfs.runtime.graphs.graph import (
    CONSTANT,
    PLACEHOLDER,
    VARIABLE,
    Graph,
    Node,
    Symbol,
    current_graph,
)
from modfs.runtime.graphs.placement import place
from modfs.runtime.tensors import move
from modfs.runtime.values import Value


def prune(
    fetches: Iterable[Symbol], targets: Iterable[Node], fed: Collection[Symbol]
) -> list[Node]:
    """Return, in order, the nodes that must run to give `fetches` and to run `targets`."""
    fed = set(fed)
    pending = [*targets, *(symbol.node for symbol in fetches if symbol not in fed)]
    if not pending:
        return []
    graph = pending[0].graph
    needed: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in needed and not (node.op is PLACEHOLDER and node.outputs[0] in fed):
            needed.add(node)
            pending += node.control_inputs
            pending += (symbol.node for symbol in node.inputs if symbol not in fed)
    return [node for node in graph.nodes if node in needed]


def check_fed(nodes: Iterable[Node], fed: Collection[Symbol]) -> None:
    """Name the placeholders among `nodes` that have no value."""
    unfed = [node for node in nodes if node.op is PLACEHOLDER and node.outputs[0] not in fed]
    if unfed:
        names = ", ".join(f"{node.name!r} ({node.outputs[0].spec})" for node in unfed)
        raise InvalidArgument(f"no value was fed for the placeholder {names}")


def resolve_devices(nodes: Sequence[Node]) -> dict[Node, str | None]:
    """Place the nodes. If they are about to run, check that the context has their devices."""
    devices = place(nodes)
    if scopes.graph is None:
        for name, node in {name: node for node, name in devices.items() if name}.items():
            with _blaming(node):
                scopes.context._find(name)
    return devices


def evaluate(
    nodes: Sequence[Node], feeds: Mapping[Symbol, Value], fetches: Sequence[Symbol]
) -> list[Value]:
    """Run nodes in order, or add them to the graph that is being built.

    Each value is given up at its last use, so that its buffer is reused or freed. The caller's
    handles keep that from happening to `feeds`.
    """
    if scopes.context._queue and scopes.queued_run is None:
        with scopes.overridden(queued_run=QueuedRun()):
            return evaluate(nodes, feeds, fetches)
    check_fed(nodes, feeds)
    devices = resolve_devices(nodes)
    last_use: dict[Symbol, Node | None] = {s: node for node in nodes for s in node.inputs}
    last_use.update(dict.fromkeys(fetches))
    values = dict(feeds)
    graph = current_graph()
    copies: dict[Node, Node] = {}
    for node in nodes:
        if node.op is PLACEHOLDER:
            continue
        with _blaming(node), device(devices[node] or scopes.device), _ordered(graph, node, copies):
            results = _run(node, _take_inputs(node, values, last_use))
        values.update(
            (symbol, result)
            for symbol, result in zip(node.outputs, results, strict=True)
            if symbol in last_use and symbol not in feeds
        )
        del results
        if graph is not None and node.op not in (CONSTANT, VARIABLE):
            copies[node] = next(reversed(graph._nodes.values()))
    return [values[symbol] for symbol in fetches]


def _take_inputs(
    node: Node, values: dict[Symbol, Value], last_use: Mapping[Symbol, Node | None]
) -> list[Value]:
    taken = {symbol: values[symbol] for symbol in node.inputs}
    for symbol in taken:
        if last_use[symbol] is node:
            # An alias, since the handle may be the caller's, or stand for another symbol too.
            alias = values.pop(symbol)._alias()
            taken[symbol] = alias if node.op.expand else move(alias)
    return [taken[symbol] for symbol in node.inputs]


def _run(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if node.op is CONSTANT:
        return [node.attrs["value"]._alias()]
    if node.op is VARIABLE:
        return [node.attrs["variable"]]
    if node.op.expand and not node.op.composite:  # Nothing is saved or restored after a failure.
        if scopes.partitioner:
            scopes.partitioner.finish()
        if scopes.queued_run:
            scopes.queued_run.finish()
    result = node.op(*inputs, **node.attrs)
    return result if node.op.expand else [result]


def _ordered(
    graph: Graph | None, node: Node, copies: Mapping[Node, Node]
) -> AbstractContextManager[None]:
    """Carry a node's control dependencies into the graph that is being built."""
    if graph is None:
        return nullcontext()
    before = [copies[other] for other in node.control_inputs if other in copies]
    return graph.control_dependencies(*before)


class _blaming(AbstractContextManager[None]):
    """Say which node an error came from."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            error.add_note(f"At the node {self._node.name!r}.")
