"""Dealing each rank's share anew, so that its still pieces have shards of their own.

The ranks name pieces to one another by their positions in the share as it was first planned.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import xxhash

from modfs.checkpoint.format.tensors import DIGEST_SIZE, SMALL, OutgoingPiece
from modfs.checkpoint.protocols.team import Team
from modfs.checkpoint.saving.incremental.precedent import PieceId, Precedent
from modfs.checkpoint.saving.plan import Donor, SavePlan
from modfs.checkpoint.saving.shards import Runs, as_row, chunks_of, from_row, plan_shards
from modfs.files.tuning import local_threads
from modfs.threads import map_in_threads

MIN_STILL_SIZE = 16 << 20


class _Offer(NamedTuple):
    """What the leader tells a rank about its share. This is JSON."""

    checksums: list[str | None]
    """Of each piece, in the newest good step."""
    donors: list[tuple[str, list[Any], list[int]]]
    """Each with its folder, its record and its pieces."""


def deal_anew(plan: SavePlan, precedent: Precedent, team: Team, threads: int) -> SavePlan:
    """Return the plan of an incremental save. This is collective."""
    own = plan.shares.get(None, [])
    shares = [list(chain.from_iterable(runs)) for runs in (own, *plan.others)]
    offer = _Offer(*team.exchange(None, lambda _: _offers(precedent, shares, plan.split_names)))
    runs, still = team.together(lambda: _deal(shares[0], offer, threads)) or (own, [])
    positions = {piece: at for at, piece in enumerate(shares[0])} if still and team.rank else {}
    dealt = team.collect([[positions[piece] for piece in run] for run in runs] if positions else [])
    others = [
        [[share[at] for at in run] for run in new] or old
        for share, new, old in zip(shares[1:], dealt[1:], plan.others, strict=True)
    ]
    return plan._replace(
        shares={**plan.shares, None: runs} if still else plan.shares, others=others, still=still
    )


def _offers(
    precedent: Precedent, shares: Sequence[Sequence[OutgoingPiece]], split_names: Mapping[int, str]
) -> list[_Offer]:
    newest = {name: digests for each in precedent.newest for name, digests in each.digests.items()}
    places: dict[PieceId, tuple[int, int]] = {}
    offers = [_Offer([], []) for _ in shares]
    for rank, share in enumerate(shares if newest else ()):
        for position, piece in enumerate(share):
            name = split_names.get(piece.tensor, piece.key), *piece.spec[:3], piece.offsets
            places[name] = rank, position
            offers[rank].checksums.append(newest[name].hex() if name in newest else None)
    for folder, shard, digests in precedent.donors:
        if digests.keys() <= places.keys() and digests.items() <= newest.items():
            ranks, positions = zip(*map(places.__getitem__, digests), strict=True)
            if len(set(ranks)) == 1:
                offers[ranks[0]].donors.append((folder, as_row(shard), list(positions)))
    return offers


def _deal(
    share: Sequence[OutgoingPiece], offer: _Offer, threads: int
) -> tuple[Runs, list[Donor | None]] | None:
    """Return the runs, and the donor of each still one. None means that too little is still."""
    known = {p: text for p, text in zip(share, offer.checksums, strict=False) if text is not None}
    largest_first = sorted(known, key=lambda piece: -piece.spec.nbytes)
    verdicts = map_in_threads(lambda p: _has_digests(p, known[p]), largest_first, local_threads())
    free = {piece for piece, is_still in zip(largest_first, verdicts, strict=True) if is_still}

    cloned: Runs = []
    donors: list[Donor | None] = []
    for folder, row, positions in offer.donors:
        if free.issuperset(run := [share[at] for at in positions]):
            free.difference_update(run)
            cloned.append(run)
            digests = bytes.fromhex("".join(known[piece] for piece in run))
            donors.append(Donor(folder, from_row(row), digests))
    set_apart = plan_shards(_worth_setting_apart([p for p in share if p in free]), threads)
    if not (cloned or set_apart):
        return None
    taken = {*chain(*cloned, *set_apart)}
    # A link keeps its old date, so `gc` would take a save of links alone for a dead one.
    changed = plan_shards([piece for piece in share if piece not in taken], threads) or [[]]
    return [*changed, *set_apart, *cloned], [*[None] * len(set_apart), *donors]


def _has_digests(piece: OutgoingPiece, text: str) -> bool:
    """Stop at the first chunk that differs, so that a changed piece costs next to nothing."""
    digests = bytes.fromhex(text)
    return all(
        digests.startswith(xxhash.xxh3_64_digest(chunk), number * DIGEST_SIZE)
        for number, chunk in enumerate(chunks_of([piece]))
    )


def _worth_setting_apart(still: list[OutgoingPiece]) -> list[OutgoingPiece]:
    # A learning rate that changes now and then would spoil a whole shard each time.
    large = [piece for piece in still if piece.spec.nbytes >= SMALL]
    chosen = large if _size(large) >= 0.99 * _size(still) else still
    return chosen if _size(chosen) >= MIN_STILL_SIZE else []


def _size(pieces: Sequence[OutgoingPiece]) -> int:
    return sum(piece.spec.nbytes for piece in pieces)
