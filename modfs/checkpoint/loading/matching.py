"""Comparing a checkpoint with a target, place by place, without changing either."""

from __future__ import annotations

import copy
import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.selection import places
from modfs.checkpoint.format.tensors import JAX_KEY_PREFIX, Shape, StoredTensor
from modfs.checkpoint.format.tree import RankValues, fill
from modfs.checkpoint.frameworks.lookup import kind_of
from modfs.checkpoint.frameworks.objects import (
    AsSaved,
    RandomState,
    algorithm_of,
    pytree_node,
    random_state,
)
from modfs.checkpoint.loading.reads import Reads
from modfs.checkpoint.per_rank import PerRank
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.checkpoint.protocols.team import Team
from modfs.errors import InvalidArgument

Path: TypeAlias = tuple[Any, ...]
Finish: TypeAlias = Callable[[], Any]
"""Called once, after the reading, to return what belongs in a place."""

_NUMBER = int | float | np.number | np.bool_
_SCALAR = _NUMBER | str | bytes | np.generic | None


class RestorePlan:
    """What restoring a skeleton into a target would read and do, and what does not match."""

    def __init__(self, skeleton: Any, target: Any, team: Team) -> None:
        self.reads = Reads()
        self.extra: list[str] = []
        self.unfit: list[str] = []
        self._team = team
        self._kind_of: Callable[[type], ArrayKind | None] = functools.cache(kind_of)
        self._absent: list[tuple[Path, Any]] = []
        self.finish = self._match(skeleton, target, ())
        self.missing = [
            f"missing from the checkpoint: {_place(path)}"
            for path, value in self._absent
            if not self._is_filled_through_a_tie(value)
        ]

    def _match(self, saved: Any, target: Any, path: Path) -> Finish:
        if len(path) > MAX_DEPTH + 1:
            raise InvalidArgument(f"the target is nested more than {MAX_DEPTH} deep")
        if isinstance(target, PerRank):
            return self._per_rank(saved, target, path)
        if type(saved) is RankValues and not isinstance(target, list):
            return self._own_value(saved, target, path)
        if target is None or target is AsSaved:
            return self._adopt(saved)
        if isinstance(target, _SCALAR):
            return self._scalar(saved, target, path)
        if callable(getattr(type(target), "state_dict", None)):
            return self._stateful(saved, target, path)
        if isinstance(target, dict):
            return self._dict(saved, target, path)
        if isinstance(target, list | tuple):
            return self._sequence(saved, target, path)
        if kind := self._kind_of(type(target)):
            return self._array(saved, kind.variant(target), target, path)
        if generator := random_state(target):
            return self._generator(saved, generator, target, path)
        if node := pytree_node(target):
            if not isinstance(saved, dict):
                return self._retyped(saved, target, path)
            children = self._children(saved, node.children, path)
            return lambda: node.rebuild([finish() for finish in children.values()])
        if not isinstance(target, type) and callable(getattr(target, "state_dict", None)):
            return self._stateful(saved, target, path)
        return self._refuse(target, path, f"unsupported: a {type(target).__name__} holds no state")

    def _refuse(self, target: Any, path: Path, reason: str) -> Finish:
        """Record a mismatch, whose reason begins with a word and a colon, and keep the target."""
        verdict, _, detail = reason.partition(": ")
        self.unfit.append(f"{verdict}: {_place(path)}: {detail}")
        return lambda: target

    def _retyped(self, saved: Any, target: Any, path: Path) -> Finish:
        was = _label(*saved.spec[:3]) if type(saved) is StoredTensor else type(saved).__name__
        reason = f"retyped: saved as {was}, and the target is {type(target).__name__}"
        return self._refuse(target, path, reason)

    def _adopt(self, saved: Any) -> Finish:
        for _, tensor in places(saved):
            self.reads.add_fresh(tensor)
        return lambda: fill(saved, self.reads.fresh)

    def _per_rank(self, saved: Any, target: PerRank, path: Path) -> Finish:
        match = self._own_value if type(saved) is RankValues else self._match
        value = match(saved, target.value, path)
        return lambda: PerRank(value())

    def _own_value(self, saved: RankValues, target: Any, path: Path) -> Finish:
        if len(saved) == self._team.size:
            return self._match(saved[self._team.rank], target, path)
        reason = f"reshaped: saved for each of {len(saved)} ranks, not {self._team.size}"
        return self._refuse(target, path, reason)

    def _scalar(self, saved: Any, target: Any, path: Path) -> Finish:
        # A number often starts as 0, and becomes a float or a scalar array in the first step.
        is_number = isinstance(saved, _NUMBER) or (
            type(saved) is StoredTensor and not saved.spec.shape
        )
        if is_number and isinstance(target, _NUMBER):
            return self._adopt(saved)
        if saved is None or isinstance(target, type(saved)):
            return lambda: saved
        return self._retyped(saved, target, path)

    def _array(self, saved: Any, kind: ArrayKind, target: Any, path: Path) -> Finish:
        if type(saved) is not StoredTensor:
            return self._retyped(saved, target, path)
        try:
            dtype, shape = kind.describe(target)
        except ValueError as error:
            return self._refuse(target, path, f"unsupported: {error}")
        spec = saved.spec
        is_other_key = spec.kind != kind.name and all(
            name.startswith(JAX_KEY_PREFIX) for name in (spec.kind, kind.name)
        )
        if (spec.dtype, spec.shape) != (dtype, shape) or is_other_key:
            changes = {
                "reshaped": spec.shape != shape,
                "retyped": spec.dtype != dtype or is_other_key,
            }
            verdict = " and ".join(word for word, applies in changes.items() if applies)
            was, now = _label(*spec[:3]), _label(kind.name, dtype, shape)
            return self._refuse(target, path, f"{verdict}: saved as {was}, and the target is {now}")
        origin = self.reads.origin(kind, target)
        if origin is not None and not _hold_the_same(origin, saved):
            reason = f"tied: it shares memory with {origin.name!r}, but they were saved apart"
            return self._refuse(target, path, reason)
        return self.reads.into(kind, target, saved)

    def _is_filled_through_a_tie(self, value: Any) -> bool:
        """Other tools leave out all but one of a model's tied weights."""
        kind = self._kind_of(type(value))
        try:
            return bool(kind and self.reads.origin(kind.variant(value), value))
        except ValueError:
            return False

    def _children(self, saved: Any, target: dict[Any, Any], path: Path) -> dict[Any, Finish]:
        self.extra += (
            f"extra in the checkpoint: {_place((*path, key))}" for key in saved if key not in target
        )
        children = {}
        for key, child in target.items():
            if key in saved:
                children[key] = self._match(saved[key], child, (*path, key))
            else:
                self._absent.append(((*path, key), child))
                children[key] = functools.partial(target.__getitem__, key)
        return children

    def _dict(self, saved: Any, target: dict[Any, Any], path: Path) -> Finish:
        if not isinstance(saved, dict):
            return self._retyped(saved, target, path)
        # The keys of these are data, and not structure.
        is_open = isinstance(target, Counter | defaultdict) and _is_plain(target)
        children = self._children(saved, dict.fromkeys(saved) if is_open else target, path)
        metadata = self._adopt(saved._metadata) if hasattr(saved, "_metadata") else None

        def finish() -> Any:
            result = copy.copy(target)
            if is_open:
                result.clear()
            for key, child in children.items():
                result[key] = child()
            if metadata and hasattr(result, "_metadata"):
                result._metadata = metadata()
            return result

        return finish

    def _sequence(self, saved: Any, target: list[Any] | tuple[Any, ...], path: Path) -> Finish:
        if not isinstance(saved, list | tuple):
            return self._retyped(saved, target, path)
        cls: Any = type(target)
        make = getattr(cls, "_make", cls)
        has_fields = hasattr(cls, "_fields")
        if len(saved) != len(target) and not has_fields and _is_plain(target) and _is_plain(saved):
            values = self._adopt(saved)  # Such as a history of losses, which is one value.
            return lambda: make(values())
        children = self._children(dict(enumerate(saved)), dict(enumerate(target)), path)
        return lambda: make([finish() for finish in children.values()])

    def _generator(self, saved: Any, generator: RandomState, target: Any, path: Path) -> Finish:
        was, now = algorithm_of(saved), algorithm_of(generator.get())
        if was != now:
            reason = f"retyped: saved from {was or 'no generator'}, and the target is {now}"
            return self._refuse(target, path, reason)
        return _loading(target, generator.set, self._adopt(saved))

    def _stateful(self, saved: Any, target: Any, path: Path) -> Finish:
        if not callable(getattr(target, "load_state_dict", None)):
            reason = f"unsupported: a {type(target).__name__} has no load_state_dict()"
            return self._refuse(target, path, reason)
        if sys.modules.get("torch"):
            from modfs.checkpoint.frameworks.torch.stateful import expected_state

            if isinstance(expected := expected_state(saved, target), str):
                return self._refuse(target, (*path, "param_groups"), expected)
            state, load = expected
        else:
            state, load = target.state_dict(), target.load_state_dict
        return _loading(target, load, self._match(saved, state, path))


def _loading(target: Any, load: Callable[[Any], object], state: Finish) -> Finish:
    def finish() -> Any:
        load(state())
        return target

    return finish


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list | tuple) and depth <= MAX_DEPTH:
        children = value.values() if isinstance(value, dict) else value
        return all(_is_plain(child, depth + 1) for child in children)
    return isinstance(value, _SCALAR)


def _hold_the_same(one: StoredTensor, other: StoredTensor) -> bool:
    first, second = ([(piece.box, piece.digests) for piece in t.pieces] for t in (one, other))
    return one is other or (first == second and all(digests for _, digests in first))


def _label(kind: str, dtype: str, shape: Shape) -> str:
    return f"{kind if kind.startswith(JAX_KEY_PREFIX) else dtype}{list(shape)}"


def _place(path: Path) -> str:
    keys = (key[:200] if type(key) is str else key for key in path)
    return "state" + "".join(f"[{key!r:.200}]" for key in keys)
