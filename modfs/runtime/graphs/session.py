"""Running a graph: feeds in, fetches out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from modfs.errors import InvalidArgument
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.graph import VARIABLE, Graph, Node, Symbol
from modfs.runtime.graphs.interpreter import check_fed, evaluate, prune, resolve_devices
from modfs.runtime.graphs.jit import compiled
from modfs.runtime.operands import weak_dtype
from modfs.runtime.tensors import Tensor, Variable, tensor
from modfs.runtime.values import Value

_MOST_CACHED_RUNNERS = 64

_Runner = Callable[[Sequence[Any]], Sequence[Value]]


class Session:
    """Runs parts of a graph in the caller's context.

    Args:
        graph: The graph, which may go on growing.
        jit: Compile what each run needs with XLA, once for each set of fed shapes.

    Raises:
        InvalidArgument: `graph` is not an `rt.Graph`.
    """

    def __init__(self, graph: Graph, jit: bool = False) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgument(f"a session runs an rt.Graph, not {graph!r:.60}")
        self.graph = graph
        self._jit = jit
        self._runners: dict[object, tuple[list[Node], _Runner]] = {}

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """Run only the nodes that `fetches` need, and return their values.

        Args:
            fetches: Symbols, nodes or names, alone or in lists, tuples and dicts. The result has
                the same structure, with a tensor for each symbol and None for each node.
            feeds: The values of any symbols, by symbol or by name.

        Raises:
            NotFound: A name is not in the graph, or the context lacks a node's device.
            InvalidArgument: A placeholder that is needed is not fed, a feed is repeated or does not
                fit its symbol, a symbol is of another graph, or colocation cannot be met.
            FailedPrecondition: The session has `jit`, and JAX is not installed.
            Unimplemented: The session has `jit`, and XLA cannot compile an op.
            Error: Whatever an op raises.
        """
        wanted: list[Symbol | Node] = []
        _map(lambda fetch: wanted.append(self._find(fetch)), fetches)
        # In a graph's block, a run would only add more nodes.
        with scopes.overridden(graph=None) if scopes.graph else nullcontext():
            fed = self._fed({} if feeds is None else feeds)
            symbols = tuple(item for item in wanted if isinstance(item, Symbol))
            targets = tuple(item for item in wanted if isinstance(item, Node))
            nodes, runner = self._runner(symbols, targets, tuple(fed))
            resolve_devices(nodes)
            values = iter([_own_handle(value) for value in runner(list(fed.values()))])
        results = (next(values) if isinstance(item, Symbol) else None for item in wanted)
        return _map(lambda _: next(results), fetches)

    def _find(self, fetch: Any) -> Symbol | Node:
        if isinstance(fetch, Node):
            return self.graph._own_node(fetch)
        if isinstance(fetch, str) and ":" not in fetch and not self.graph.node(fetch).outputs:
            return self.graph.node(fetch)
        return self.graph.symbol(fetch)

    def _fed(self, feeds: Mapping[Any, Any]) -> dict[Symbol, Value]:
        if not isinstance(feeds, Mapping):
            raise InvalidArgument(f"feeds must map symbols or names to values, not {feeds!r:.60}")
        fed = {}
        for key, data in feeds.items():
            symbol = self.graph.symbol(key)
            if symbol in fed:
                raise InvalidArgument(f"{symbol.name!r} is fed twice")
            fed[symbol] = _as_feed(symbol, data)
        return fed

    def _runner(
        self, fetches: tuple[Symbol, ...], targets: tuple[Node, ...], fed: tuple[Symbol, ...]
    ) -> tuple[list[Node], _Runner]:
        key = fetches, targets, fed
        if found := self._runners.get(key):
            return found
        nodes = prune(fetches, targets, fed)
        check_fed(nodes, fed)

        def interpreted(values: Sequence[Value]) -> Sequence[Value]:
            return evaluate(nodes, dict(zip(fed, values, strict=True)), fetches)

        runner: _Runner = interpreted
        if self._jit:
            runner = compiled(nodes, fed, fetches)
        if len(self._runners) >= _MOST_CACHED_RUNNERS:
            self._runners.clear()
        self._runners[key] = nodes, runner
        return nodes, runner


def _as_feed(symbol: Symbol, data: Any) -> Value:
    try:
        if isinstance(data, Tensor | Variable):
            value = _own_handle(data)
        else:
            value = tensor(data, weak_dtype(data, symbol.dtype))
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot feed {symbol.name!r}: {error}") from error
    if not symbol.spec.admits(value.spec):
        raise InvalidArgument(f"{symbol.name!r} is {symbol.spec}, and was fed {value.spec}")
    # A stand-in takes the run's updates, so that neither the feed nor the real variable changes.
    return Variable(value) if symbol.node.op is VARIABLE else value


def _own_handle(value: Value) -> Value:
    """Return a handle of its own, which no later update or move reaches."""
    return value.read() if isinstance(value, Variable) else value._alias()


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_map(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree)
