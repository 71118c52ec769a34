"""A graph as a checkpoint: plain values that list its nodes, beside its arrays.

docs/graph-format.md defines what is stored. Whatever is loaded is untrusted: it can only name ops
that are in the table already, and every node is checked as if it were being built.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from modfs import checkpoint
from modfs.errors import DataLoss, Error, InvalidArgument, NotFound, Unimplemented
from modfs.files.copying.order import INDEX_NAME
from modfs.files.location import locate
from modfs.runtime.devices.base import Device, cpu, full_name
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.functions import Function
from modfs.runtime.graphs.graph import CONSTANT, PLACEHOLDER, VARIABLE, Graph, Node, Symbol
from modfs.runtime.op import OPS
from modfs.runtime.specs import Spec, as_dtype
from modfs.runtime.tensors import Tensor, Variable, adopt
from modfs.uri import URILike

VERSION = 1

_T = TypeVar("_T")
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic)
_SOURCE_ATTRIBUTES = {
    PLACEHOLDER: ("spec", Spec),
    CONSTANT: ("value", Tensor),
    VARIABLE: ("variable", Variable),
}


def save(graph: Graph, uri: URILike, overwrite: bool) -> None:
    encoder = _GraphEncoder()
    nodes = encoder.nodes(graph)
    state = {"modfs_graph": VERSION, "nodes": nodes, **encoder.tables}
    checkpoint.save(uri, state, overwrite=overwrite)


def load(uri: URILike, clear_devices: bool) -> Graph:
    directory = locate(uri)
    # Without this, the checkpoint loader would try other tools' formats, pickles among them.
    if not directory.stat().is_dir or directory.child(INDEX_NAME).stat_if_any() is None:
        raise NotFound("no graph is stored here", directory.uri)
    state = checkpoint.load(uri, framework="numpy")
    version = state.get("modfs_graph") if isinstance(state, dict) else None
    if type(version) is not int or version < 1:
        raise InvalidArgument("this is a checkpoint, but not of a graph", directory.uri)
    if version > VERSION:
        reason = f"the graph has format {version}, and this modfs reads up to {VERSION}; upgrade it"
        raise Unimplemented(reason, directory.uri)
    try:
        return _GraphDecoder(state, clear_devices).graph(state["nodes"])
    except (NotFound, Unimplemented) as error:
        error.uri = directory.uri
        raise
    except (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = error.message if isinstance(error, Error) else repr(error)
        raise DataLoss(f"the stored graph is malformed: {reason}", directory.uri) from error


class _GraphEncoder:
    """Lists each constant, variable and function once, however many nodes use it."""

    def __init__(self) -> None:
        self.tables: dict[str, list[Any]] = {"constants": [], "variables": [], "functions": []}
        self._references: dict[object, dict[str, int]] = {}

    def nodes(self, graph: Graph) -> list[dict[str, Any]]:
        return [
            {
                "name": node.name,
                "op": node.op.name,
                "inputs": [symbol.name for symbol in node.inputs],
                "attrs": self._attributes(node),
                "device": node.device,
                "control_inputs": [other.name for other in node.control_inputs],
                "colocated_with": list(node.colocated_with),
            }
            for node in graph.nodes
        ]

    def _attributes(self, node: Node) -> dict[str, Any]:
        if OPS.get(node.op.name) is not node.op:
            raise InvalidArgument(f"cannot save {node!r}: its op is not in the table")
        try:
            return {name: self._attribute(value) for name, value in node.attrs.items()}
        except TypeError as error:
            raise InvalidArgument(f"cannot save {node!r}: {error}") from None

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Spec):
            return {"spec": (value.dtype.name, value.shape, value.value)}
        if isinstance(value, tuple):
            return tuple(map(self._attribute, value))
        if isinstance(value, np.dtype):
            return {"dtype": as_dtype(value).name}
        key = value._buffer if isinstance(value, Tensor) else value
        if key not in self._references:
            table, row = self._row(value)
            self._references[key] = {table: len(self.tables[table])}
            self.tables[table].append(row)
        return dict(self._references[key])

    def _row(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Tensor):
            return "constants", value.numpy()
        if isinstance(value, Variable):
            return "variables", {"name": value.name, "device": value.device, "value": value.numpy()}
        if not isinstance(value, Function):
            raise TypeError(f"an attribute cannot be a {type(value).__name__}")
        # Another graph's symbols mean nothing once loaded, and a Call has them as inputs anyway.
        is_closure = any(isinstance(capture, Symbol) for capture in value.captures)
        return "functions", {
            "name": value.name,
            "nodes": self.nodes(value.graph),
            "inputs": [symbol.name for symbol in value.inputs],
            "outputs": [symbol.name for symbol in value.outputs],
            "control_outputs": [node.name for node in value.control_outputs],
            "captures": () if is_closure else self._attribute(value.captures),
        }


class _GraphDecoder:
    """A row can refer only to rows that were read before it, so nothing can be circular."""

    def __init__(self, state: Mapping[str, Any], clear_devices: bool) -> None:
        self._clear_devices = clear_devices
        self._tables: dict[str, list[Any]] = {
            "constants": [_tensor(array, cpu(0)) for array in state["constants"]],
            "variables": [self._variable(row) for row in state["variables"]],
            "functions": [],
        }
        for row in state["functions"]:
            self._tables["functions"].append(self._function(row))

    def graph(self, rows: Sequence[Mapping[str, Any]]) -> Graph:
        graph = Graph()
        for row in rows:
            graph._insert(self._node(graph, row))
        return graph

    def _node(self, graph: Graph, row: Mapping[str, Any]) -> Node:
        name, op = _typed(row["name"], str), OPS.get(row["op"])
        if op is None:
            raise Unimplemented(
                f"the node {name!r} has the unknown op {row['op']!r}; "
                "upgrade modfs, or call rt.load_library for the library that defines it"
            )
        attrs = {key: self._attribute(value) for key, value in row["attrs"].items()}
        if op in _SOURCE_ATTRIBUTES:
            key, kind = _SOURCE_ATTRIBUTES[op]
            _typed(attrs[key], kind)
            if row["inputs"]:
                raise ValueError(f"{name!r} is a {op.name}, which takes no inputs")
        device = None if self._clear_devices or row["device"] is None else full_name(row["device"])
        return Node(
            graph,
            name,
            op,
            _symbols(graph, row["inputs"]),
            attrs,
            device,
            tuple(graph._nodes[other] for other in row["control_inputs"]),
            tuple(_typed(other, str) for other in row["colocated_with"]),
        )

    def _attribute(self, stored: Any) -> Any:
        match stored:
            case tuple():
                return tuple(map(self._attribute, stored))
            case {"spec": (dtype, shape, value)}:
                return _spec(dtype, shape, value)
            case {"dtype": str(dtype)}:
                return as_dtype(dtype)
            case dict():
                ((table, position),) = stored.items()
                if position in range(len(self._tables[table])):
                    return self._tables[table][position]
            case _ if isinstance(stored, _PLAIN):
                return stored
        raise ValueError(f"{stored!r:.60} is not an attribute")

    def _variable(self, row: Mapping[str, Any]) -> Variable:
        home = cpu(0) if self._clear_devices else scopes.context._find(row["device"])
        name = None if row["name"] is None else _typed(row["name"], str)
        with scopes.overridden(device=None):
            return Variable(_tensor(row["value"], home), name=name)

    def _function(self, row: Mapping[str, Any]) -> Function:
        body = self.graph(row["nodes"])
        captures = self._attribute(row["captures"])
        if not all(isinstance(capture, Tensor | Variable) for capture in captures):
            raise ValueError("a function captures only constants and variables")
        return Function(
            _typed(row["name"], str),
            body,
            _symbols(body, row["inputs"]),
            _symbols(body, row["outputs"]),
            tuple(body._nodes[name] for name in row["control_outputs"]),
            captures,
        )


def _symbols(graph: Graph, names: Sequence[str]) -> tuple[Symbol, ...]:
    try:
        return tuple(map(graph.symbol, names))
    except NotFound as error:
        raise InvalidArgument(error.message) from None


def _tensor(array: Any, device: Device) -> Tensor:
    # Not owned, since arrays that shared memory when they were saved come back sharing it.
    return adopt(_typed(array, np.ndarray), device, owned=False)


def _spec(dtype: Any, shape: Any, value: Any) -> Spec:
    for vector in shape, value:
        for element in () if vector is None else _typed(vector, tuple):
            if element is not None and (_typed(element, int) < 0 and vector is shape):
                raise ValueError(f"{shape} is not a shape")
    return Spec(as_dtype(_typed(dtype, str)), shape, value)


def _typed(value: Any, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.60} is not a {kind.__name__}")
    return value
