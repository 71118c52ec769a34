"""Turning a graph's device and colocation constraints into a device for each node."""

from __future__ import annotations

from collections.abc import Sequence

from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import cpu
from modfs.runtime.execution.context import scopes
from modfs.runtime.graphs.graph import VARIABLE, Node


def place(nodes: Sequence[Node]) -> dict[Node, str | None]:
    """Return the device of each of some nodes of one graph, or None where any will do.

    A constraint binds even if the node that states it does not run.
    """
    groups = _colocation_groups(nodes[0].graph.nodes) if nodes else {}
    placed: dict[Node, str | None] = {}
    for node in nodes:
        if node not in groups:
            placed[node] = node.device
        elif node not in placed:
            placed.update(dict.fromkeys(groups[node], _shared_device(groups[node])))
    return {node: placed[node] for node in nodes}


def _colocation_groups(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op.variable == "read":  # Using a variable's value must not tie the variable down.
            continue
        for name in node.colocated_with:
            if (other := node.graph._nodes.get(name)) is None:
                raise InvalidArgument(f"{node.name!r} is colocated with the missing node {name!r}")
            pair = groups.setdefault(other, [other]), groups.setdefault(node, [node])
            larger, smaller = sorted(pair, key=len, reverse=True)
            if larger is not smaller:
                larger += smaller
                groups.update(dict.fromkeys(smaller, larger))
    return groups


def _shared_device(group: Sequence[Node]) -> str:
    demands = {device: node for node in group if (device := _demanded_device(node))}
    if len(demands) > 1:
        conflict = " and ".join(f"{node.name!r} on {device}" for device, node in demands.items())
        raise InvalidArgument(f"colocated nodes must share a device, but the graph has {conflict}")
    return next(iter(demands), scopes.device or cpu(0).name)


def _demanded_device(node: Node) -> str | None:
    source = node.inputs[0].node if node.op.variable else node
    return source.attrs["variable"].device if source.op is VARIABLE else node.device
