"""Dividing the writing among the ranks, by what each of them holds.

There may be millions of pieces. They are made rank by rank, which is how every later step visits
them: in any other order, each visit would miss the processor's cache.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.collector import collector_paused
from modfs.checkpoint.format.names import make_unique
from modfs.checkpoint.format.tensors import Box, OutgoingPiece, Shape, StoredSpec, make_spec
from modfs.checkpoint.saving.ranks.outlines import Holdings
from modfs.checkpoint.saving.shards import Runs, plan_shards
from modfs.errors import InvalidArgument

_Holders: TypeAlias = list[tuple[int, int]]
"""The ranks that could write a piece, each with its position in that rank's holdings."""
_Share: TypeAlias = dict[OutgoingPiece, int]
"""The pieces that one rank writes, each with its position."""
_TENSOR = attrgetter("tensor")


class Orders(NamedTuple):
    """What one rank is to do with the pieces that it holds, by their positions. This is JSON."""

    shards: list[list[tuple[int, str]]]
    """The pieces to write in each, with their keys."""
    replicas: list[int]
    """The pieces to checksum, since other ranks hold them too."""


class Division(NamedTuple):
    specs: list[StoredSpec]
    split_names: dict[int, str]
    runs: list[Runs]
    """What each rank writes."""
    replicas: list[list[OutgoingPiece]]
    """What each rank checksums."""
    own_starts: list[int]
    """The number of each rank's first tensor in a `PerRank`."""


@collector_paused()
def divide(
    tensors: Sequence[Any], numbers: Sequence[Sequence[int]], holdings: Sequence[Holdings]
) -> tuple[Division, list[Orders]]:
    """Plan for merged `tensors`, among which `numbers` finds those of each rank's outline."""
    cuts = _Cuts(tensors, numbers, holdings)
    division = Division(list(cuts.specs), cuts.split_names, [], [[] for _ in holdings], [])
    shares: list[_Share] = [{} for _ in holdings]
    copies: dict[tuple[int, Box], _Holders] = defaultdict(list)
    for rank, share in enumerate(shares):
        for position, number, box in cuts.held_by(rank):
            if box in cuts.repeated[number]:
                copies[number, box].append((rank, position))
            else:
                share[cuts.piece(number, box)] = position
        specs, each = division.specs, holdings[rank]
        division.own_starts.append(len(specs))
        for position, (key, kind, dtype, shape) in enumerate(each.own, len(each.tensors)):
            specs.append(cuts.spec_of(kind, dtype, tuple(shape)))
            share[OutgoingPiece(key, len(specs) - 1, specs[-1], None)] = position
    replicas = {cuts.piece(*which): holders for which, holders in copies.items()}
    _deal(replicas, shares)
    _settle_keys(shares)

    orders = [Orders([], []) for _ in holdings]
    for piece, holders in replicas.items():
        for rank, position in holders if piece.spec.nbytes else ():
            division.replicas[rank].append(piece)
            orders[rank].replicas.append(position)
    for share, each, order in zip(shares, holdings, orders, strict=True):
        # A rank with nothing to write leaves an empty shard, which proves that it shares the store.
        division.runs.append(runs := plan_shards(sorted(share, key=_TENSOR), each.threads) or [[]])
        order.shards.extend([(share[piece], piece.key) for piece in run] for run in runs)
    return division, orders


class _Cuts:
    """How the ranks cut each tensor. Many are cut alike, and each way is checked once."""

    def __init__(
        self, tensors: Sequence[Any], numbers: Sequence[Sequence[int]], holdings: Sequence[Holdings]
    ) -> None:
        self._numbers, self._holdings = numbers, holdings
        self._suffix_of = functools.cache(lambda offsets: f"@{','.join(map(str, offsets))}")
        self.spec_of = functools.cache(make_spec)
        self._keys = [key for key, *_ in tensors]
        self.specs = [self.spec_of(kind, dtype, tuple(shape)) for _, kind, dtype, shape in tensors]
        self._wholes = [Box((0,) * len(spec.shape), spec.shape) for spec in self.specs]
        self.split_names: dict[int, str] = {}
        self.repeated: list[set[Box]] = []
        """Each tensor's boxes of which there are several copies."""

        cuts: list[list[Box]] = [[] for _ in tensors]
        for rank in range(len(holdings)):
            for _, number, box in self.held_by(rank):
                cuts[number].append(box)
        repeated_in = functools.cache(_repeated_in)
        for number, (key, spec, cut) in enumerate(zip(self._keys, self.specs, cuts, strict=True)):
            if (repeated := repeated_in(tuple(cut), spec.shape)) is None:
                raise InvalidArgument(
                    f"the ranks' pieces of {key!r} do not cover it exactly once; the group must "
                    "hold every rank of its mesh, and all must shard it alike"
                )
            self.repeated.append(repeated)
            if cut and cut[0].shape != spec.shape:
                self.split_names[number] = key

    def held_by(self, rank: int) -> Iterator[tuple[int, int, Box]]:
        """Yield each piece's position, tensor and box. Only an empty tensor's box is empty."""
        each, numbers = self._holdings[rank], self._numbers[rank]
        regions = [box and Box(*map(tuple, box)) for box in each.boxes]
        for position, (local, region) in enumerate(zip(each.tensors, each.regions, strict=True)):
            number = numbers[local]
            whole = self._wholes[number]
            box = (self.specs[number].nbytes and regions[region]) or whole
            if box is whole or (len(box.shape) == len(whole.shape) and 0 not in box.shape):
                yield position, number, box

    def piece(self, number: int, box: Box) -> OutgoingPiece:
        key, spec = self._keys[number], self.specs[number]
        if number not in self.split_names:
            return OutgoingPiece(key, number, spec, None)
        part = self.spec_of(spec.kind, spec.dtype, box.shape)
        return OutgoingPiece(key + self._suffix_of(box.offsets), number, part, None, box.offsets)


def _repeated_in(cut: Sequence[Box], shape: Shape) -> set[Box] | None:
    """Return the boxes that come more than once, or None unless the distinct ones tile `shape`."""
    counts = Counter(cut)
    return {box for box in counts if counts[box] > 1} if boxes.tile(counts, shape) else None


def _deal(replicas: dict[OutgoingPiece, _Holders], shares: Sequence[_Share]) -> None:
    """Add each piece to the share of the least burdened of its holders."""
    loads = [sum(piece.spec.nbytes for piece in share) for share in shares]
    for piece in sorted(replicas, key=lambda piece: (len(replicas[piece]), -piece.spec.nbytes)):
        rank, position = min(replicas[piece], key=lambda holder: loads[holder[0]])
        shares[rank][piece] = position
        loads[rank] += piece.spec.nbytes


def _settle_keys(shares: Sequence[_Share]) -> None:
    """A whole tensor's key is its name, so where keys collide, a box gives way."""
    wholes = [piece for share in shares for piece in share if piece.offsets is None]
    parts = [piece for share in shares for piece in share if piece.offsets is not None]
    make_unique(sorted(wholes, key=_TENSOR) + parts)
