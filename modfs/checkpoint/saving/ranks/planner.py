"""How the ranks reach a plan: the leader makes it, and keeps it for as long as it fits."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import xxhash

from modfs.checkpoint.format.tensors import OutgoingPiece, stream
from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.protocols.team import Team
from modfs.checkpoint.saving.plan import SavePlan
from modfs.checkpoint.saving.ranks.division import Division, Orders, divide
from modfs.checkpoint.saving.ranks.merging import Merged, merge
from modfs.checkpoint.saving.ranks.outlines import Account, Holdings, Outline, account_for, rewrite
from modfs.errors import InvalidArgument
from modfs.threads import map_in_threads


class _Kept:
    """What a rank knows from its team's last plan."""

    holdings: Holdings | None = None
    orders: Orders
    # The leader alone has these two.
    basis: Any = None
    division: Division


_kept: weakref.WeakKeyDictionary[Team, _Kept] = weakref.WeakKeyDictionary()


def plan_together(state: FlatState, team: Team, threads: int) -> SavePlan:
    """Plan a save of every rank's state, or refuse it on all of them."""
    account, kept = account_for(state, team.rank, threads), _kept.setdefault(team, _Kept())
    leader = _Leader(account, kept)

    digest = xxhash.xxh3_128_hexdigest(json.dumps(account.outline).encode())
    is_asked = team.exchange([digest, account.holdings != kept.holdings], leader.ask_for_outlines)
    if team.agree([account.outline if is_asked else None, account.values], leader.merge):
        kept.holdings = None  # If the new plan is refused, there is none.
        kept.orders = Orders(*team.exchange(account.holdings, leader.divide))
        kept.holdings = account.holdings

    pieces = account.pieces
    replicas = [pieces[position] for position in kept.orders.replicas]
    team.agree(team.together(lambda: map_in_threads(_digest, replicas, threads)), leader.compare)
    if team.rank:
        runs = [[_keyed(pieces[at], key) for at, key in run] for run in kept.orders.shards]
        return SavePlan({None: runs})
    return leader.plan()


class _Leader:
    """The leader's answers in one save's exchanges, in their order."""

    _merged: Merged

    def __init__(self, account: Account, kept: _Kept) -> None:
        self._account, self._kept = account, kept

    def ask_for_outlines(self, summaries: list[Any]) -> list[bool]:
        """Ask one rank for each outline that is not the leader's own."""
        firsts: dict[str, int] = {}
        self._alike = [firsts.setdefault(each[0], rank) for rank, each in enumerate(summaries)]
        self._has_changed = any(has_changed for _, has_changed in summaries)
        return [0 < rank == first for rank, first in enumerate(self._alike)]

    def merge(self, replies: list[Any]) -> bool:
        """Return whether a new plan is needed."""
        outlines = {rank: Outline(*each[0]) for rank, each in enumerate(replies) if each[0]}
        self._merged = merged = merge({0: self._account.outline} | outlines)
        self._values = [values for _, values in replies]
        self._basis = merged.tensors, [merged.numbers[first] for first in self._alike]
        return self._has_changed or self._basis != self._kept.basis

    def divide(self, holdings: list[Any]) -> list[Orders]:
        self._kept.division, orders = divide(*self._basis, [Holdings(*each) for each in holdings])
        self._kept.basis = self._basis
        return orders

    def compare(self, digests: list[list[int]]) -> None:
        """Refuse replicas that differ."""
        division = self._kept.division
        firsts: dict[OutgoingPiece, tuple[int, int]] = {}
        for rank, (pieces, theirs) in enumerate(zip(division.replicas, digests, strict=True)):
            for piece, digest in zip(pieces, theirs, strict=True):
                first, expected = firsts.setdefault(piece, (rank, digest))
                if digest != expected:
                    raise InvalidArgument(
                        f"the tensor {division.split_names.get(piece.tensor, piece.key)!r} differs "
                        f"between ranks {first} and {rank}; {self._merged.advice}"
                    )

    def plan(self) -> SavePlan:
        specs, split_names, (own, *others), _, starts = self._kept.division
        for start, values in zip(starts, self._values, strict=True):
            for slot, value in zip(self._merged.slots, values, strict=True):
                slot.append(rewrite(value, partial(add, start)))
        runs = list(map(self._filled, own, self._kept.orders.shards))
        return SavePlan({None: runs}, {}, self._merged.tree, specs, split_names, others)

    def _filled(self, run: Sequence[OutgoingPiece], orders: Any) -> list[OutgoingPiece]:
        held = (self._account.pieces[position] for position, _ in orders)
        return [replace(a, content=b.content) for a, b in zip(run, held, strict=True)]


def _keyed(piece: OutgoingPiece, key: str) -> OutgoingPiece:
    """`dataclasses.replace` would take a third of a rank's time for small tensors."""
    return OutgoingPiece(key, piece.tensor, piece.spec, piece.content, piece.offsets)


def _digest(piece: OutgoingPiece) -> int:
    hasher = xxhash.xxh3_64()
    for run in stream([piece]):
        hasher.update(run)
    return hasher.intdigest()
