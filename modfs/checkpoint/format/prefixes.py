"""The steps that PyTorch's wrappers add to the dotted names of a model's state.

Most wrappers add a step that no model would choose, so it is a wrapper's wherever it stands.
DistributedDataParallel adds `module`, which models use as well. A wrapper holds nothing beside what
it wraps, so a `module` that has a sibling is always the model's own.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from modfs.checkpoint.format.limits import MAX_DEPTH

_RESERVED = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_dmp_wrapped_module"}
)
_AMBIGUOUS = "module"


def unwrapped(names: Collection[str]) -> dict[str, str]:
    """Map each of one model's names to the name that it has without wrappers.

    With no model to compare, `module` is dropped only from the front of every name. Names that
    would become equal are left as they are.
    """
    *_, root = _Node.of(names).unwrappings()
    return _without_collisions({name: ".".join(_steps(name)[root.depth :]) for name in names})


def without_reserved(name: str) -> str:
    """Drop from a name in any tree the steps that only a wrapper could have added."""
    return "/".join(".".join(_steps(key)) for key in name.split("/"))


class Respelling:
    """Spells the names of a saved model as a target does, whichever wrappers each of them has."""

    def __init__(self, saved: Collection[Any], wanted: Collection[Any]) -> None:
        self._saved = saved
        self._root = _Node.of(saved)
        _align(self._root, _Node.of(wanted))

    @staticmethod
    def may_matter(names: Collection[Any]) -> bool:
        """Whether any of the names could have a wrapper's step."""
        return any(type(n) is str and ("module." in n or "_orig_mod." in n) for n in names)

    def names(self) -> dict[Any, Any]:
        """Map each saved name to the target's. No two get the same, and odd keys stay."""
        return _without_collisions({n: self.name(n) if type(n) is str else n for n in self._saved})

    def name(self, name: str) -> str:
        """Respell one name. As much of it as the target has no place for stays as it is."""
        *path, last = steps = _steps(name)
        node = known = self._root
        for step in path:
            if step not in node.children:
                break
            node = node.children[step]
            known = node if node.partner else known
        partner = known.partner
        assert partner
        if known.depth == len(path) and (twins := partner.leaves.get(last)):
            return name if name in twins else twins[0]
        return partner.prefix + ".".join(steps[known.depth :])


class _Node:
    """A submodule, in the tree of names from which the reserved steps are gone."""

    def __init__(self, depth: int, prefix: str) -> None:
        self.depth = depth
        self.prefix = prefix
        """What the names in it really begin with."""
        self.children: dict[str, _Node] = {}
        self.leaves: dict[str, list[str]] = {}
        self.partner: _Node | None = None

    @classmethod
    def of(cls, names: Collection[Any]) -> _Node:
        root = cls(0, "")
        for name in names:
            if type(name) is str:
                root._add(name)
        return root

    def _add(self, name: str) -> None:
        *path, last = name.split(".", MAX_DEPTH)
        node, is_new = self, not self.children and not self.leaves
        for count, step in enumerate(path, 1):
            if step not in _RESERVED:
                is_new = step not in node.children
                if is_new:
                    node.children[step] = _Node(node.depth + 1, "")
                node = node.children[step]
            if is_new:
                node.prefix = ".".join(path[:count]) + "."
        node.leaves.setdefault(last, []).append(name)

    def unwrappings(self) -> Iterator[_Node]:
        """Yield this node, and what it would be without each `module` that may be a wrapper."""
        yield (node := self)
        while not node.leaves and node.children.keys() == {_AMBIGUOUS}:
            yield (node := node.children[_AMBIGUOUS])

    def overlap(self, other: _Node) -> int:
        children, leaves = self.children.keys(), self.leaves.keys()
        return len(children & other.children.keys()) + len(leaves & other.leaves.keys())


def _align(saved: _Node, wanted: _Node) -> None:
    """Pair submodules, stepping over a `module` only where more names then agree."""
    choices = itertools.product(saved.unwrappings(), wanted.unwrappings())
    inner, partner = max(choices, key=lambda pair: pair[0].overlap(pair[1]))
    saved.partner, inner.partner = wanted, partner
    for step in inner.children.keys() & partner.children.keys():
        _align(inner.children[step], partner.children[step])


def _steps(name: str) -> list[str]:
    *path, last = name.split(".", MAX_DEPTH)
    return [*(step for step in path if step not in _RESERVED), last]


def _without_collisions(names: dict[Any, Any]) -> dict[Any, Any]:
    while len(counts := Counter(names.values())) < len(names):
        names = {old: old if counts[new] > 1 else new for old, new in names.items()}
    return names
