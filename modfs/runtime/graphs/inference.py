"""Asking what one op would give, without running it."""

from __future__ import annotations

from typing import Any

from modfs.errors import NotFound
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.graph import Graph, Symbol
from modfs.runtime.op import OPS
from modfs.runtime.specs import Spec


def infer(op: Any, /, *inputs: Any, **attrs: Any) -> Any:
    """Return the spec of an op's result, or a tuple of specs, without running it.

    Args:
        op: An `Op`, its name, or a function such as `rt.reshape`.
        *inputs: Each is a `Spec`, a symbol, or an actual value, whose contents count where the op
            needs them.
        **attrs: The op's attributes, or the function's keyword arguments.

    Raises:
        NotFound: No op has that name.
        InvalidArgument: Building the op into a graph would be refused.
    """
    if isinstance(op, str):
        if op not in OPS:
            raise NotFound(f"there is no op named {op!r}")
        op = OPS[op]
    with scopes.overridden(tapes=[]), Graph() as graph:
        result = op(*(_stand_in(graph, value) for value in inputs), **attrs)
    if isinstance(result, tuple | list):
        return tuple(value.spec for value in result)
    return result.spec


def _stand_in(graph: Graph, value: Any) -> Any:
    spec = value.spec if isinstance(value, Symbol) else value
    if isinstance(spec, Spec):
        symbol = graph.placeholder(spec.dtype, spec.shape)
        symbol.spec = symbol.spec._replace(value=spec.value)
        return symbol
    if type(value) in (list, tuple):
        return type(value)(_stand_in(graph, item) for item in value)
    return value
