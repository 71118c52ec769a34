"""The places at which a checkpoint and a target differ, and how they are reported."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.names import join
from modfs.checkpoint.format.tensors import Shape, StoredTensor
from modfs.checkpoint.frameworks.lookup import kind_of, parts_of

Path: TypeAlias = tuple[Any, ...]
Finish: TypeAlias = Callable[[], Any]
"""Called after the reading, to return what belongs in a place."""

MISSING, EXTRA = "missing from the checkpoint", "extra in the checkpoint"
_MAX_LEAVES = 2000
_MAX_CANDIDATES = 16
_MAX_WARNED = 20
_MAX_STEP = 200


@dataclass(eq=False, slots=True)
class Mismatch:
    """One place that does not match. It keeps the target's value, unless it is waived."""

    verdict: str
    path: Path
    saved: Any = None
    target: Any = None
    """For an extra entry, the container that lacks it."""
    detail: str = ""
    shapes: tuple[Shape, Shape] | None = None
    types: tuple[str, str] | None = None
    is_final: bool = False
    """Whether it stands, whatever the objects above it would take."""
    waiver: Finish | None = None
    """Gives what the place gets instead, since an object above it takes what was saved."""

    def __str__(self) -> str:
        return f"{self.verdict}: {_place(self.path)}{self.detail and ': '}{self.detail}"

    @property
    def name(self) -> str:
        """The place, as `keys` and `rename` spell it."""
        return "/".join(join(None, key) for key in self.path)


def refusal(mismatches: list[Mismatch]) -> str:
    """List every mismatch."""
    order = {MISSING: 0, EXTRA: 1}
    lines = map(str, sorted(mismatches, key=lambda each: order.get(each.verdict, 2)))
    return "\n  ".join(["the target does not match:", *lines, *_suggestion(mismatches)])


def losses(mismatches: list[Mismatch], unmatched: list[Path]) -> list[str]:
    """List what a restore that is not strict must own up to. A lone missing array is expected."""
    missing = [each for each in mismatches if each.verdict == MISSING]
    bereft = {each.path[:-1] for each in missing}
    whole = [path for path in unmatched if path in bereft]
    listed = set(whole)
    whole += [
        each.path
        for each in missing
        if each.path[:-1] not in listed and _live_children(each.target)
    ]
    extra = [each for each in mismatches if each.verdict == EXTRA]
    lines = [f"nothing matched: {_place(path)}" for path in whole]
    lines += [str(each) for each in mismatches if each.verdict not in (MISSING, EXTRA)]
    lines += map(str, extra[:_MAX_WARNED])
    if len(extra) > _MAX_WARNED:
        lines.append(f"{EXTRA}: {len(extra) - _MAX_WARNED:,} more, which compare() lists")
    return lines and lines + _suggestion(mismatches)


def _suggestion(mismatches: list[Mismatch]) -> list[str]:
    """Name the change of prefix that would pair the most extra entries with missing ones."""
    extra = [(each.path, each.saved) for each in mismatches if each.verdict == EXTRA]
    missing = [(each.path, each.target) for each in mismatches if each.verdict == MISSING]
    if not extra:
        return []
    heads = defaultdict(list)
    for name, shape in islice(_leaves(missing), _MAX_LEAVES):
        for head, tail in _splits(name):
            heads[tail, shape].append(head)
    votes: Counter[tuple[str, str]] = Counter()
    for name, shape in islice(_leaves(extra), _MAX_LEAVES):
        for head, tail in _splits(name):
            if found := heads.get((tail, shape)):
                votes.update((head, new) for new in found[:_MAX_CANDIDATES] if new != head)
                break
    if not votes:
        return []
    old, new = max(votes, key=lambda pair: (votes[pair], -len(pair[0]) - len(pair[1])))
    subtree = f"keys={old[:-1]!r} or " if old.endswith("/") and not new else ""
    return [f"the names differ by a prefix: try {subtree}rename={{{old!r}: {new!r}}}"]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    starts = [0, *(found.end() for found in islice(re.finditer("[./]", name), MAX_DEPTH))]
    return ((name[:start], name[start:]) for start in starts)


def _leaves(nodes: Iterable[tuple[Path, Any]]) -> Iterator[tuple[str, Shape | None]]:
    for path, node in nodes:
        children = _live_children(node) if len(path) < MAX_DEPTH else None
        if children is not None:
            yield from _leaves(((*path, key), child) for key, child in children.items())
            continue
        try:
            shape = node.spec.shape if type(node) is StoredTensor else tuple(node.shape)
        except (AttributeError, RuntimeError, TypeError):  # No array, or a lazy one.
            shape = None
        yield "/".join(join(None, key)[:_MAX_STEP] for key in path), shape


def _live_children(node: Any) -> dict[Any, Any] | None:
    if callable(getattr(type(node), "state_dict", None)):
        node = node.state_dict()
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if type(node) is StoredTensor or kind_of(type(node)):
        return None
    return parts.children if (parts := parts_of(node)) else None


def _place(path: Path) -> str:
    keys = (key[:_MAX_STEP] if type(key) is str else key for key in path)
    return "state" + "".join(f"[{key!r:.{_MAX_STEP}}]" for key in keys)
