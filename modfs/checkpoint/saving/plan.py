"""Planning a save: one checkpoint from the ranks' states, and who writes each piece of it.

Every rank reaches each verdict here from the same gathered facts, so all refuse alike.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.names import join, make_unique
from modfs.checkpoint.format.tensors import Box, OutgoingPiece, StoredSpec, make_spec, stream
from modfs.checkpoint.format.tree import decode
from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.protocols.hosts import Host, Hosted
from modfs.checkpoint.protocols.team import ALONE, Team
from modfs.checkpoint.saving.shards import plan_shards
from modfs.errors import InvalidArgument
from modfs.threads import map_in_threads

_ADVICE = "wrap what differs from rank to rank in checkpoint.PerRank"


class SavePlan(NamedTuple):
    """The whole checkpoint, and the part of it that this process sees to."""

    tree: Any
    specs: list[StoredSpec]
    split_names: dict[int, str]
    shares: dict[Host | None, list[list[OutgoingPiece]]]
    """The pieces of each shard, by the host that writes it. None is this process."""
    hosted: Mapping[OutgoingPiece, Hosted]


class _HeldPiece(NamedTuple):
    """A piece, and the ranks that could write it. It has content if this rank is among them."""

    piece: OutgoingPiece
    holders: list[int]


def make_plan(state: FlatState, team: Team, threads: int) -> SavePlan:
    if team is not ALONE:
        return _plan_together(state, team, threads)
    shares: dict[Host | None, list[OutgoingPiece]] = defaultdict(list)
    for piece in state.tensors:
        if piece.whole:
            raise InvalidArgument(
                f"{piece.key!r} is a DTensor, which is spread over ranks; save on all of them "
                "with group=, or save its full_tensor()"
            )
        shares[state.hosted[piece].host if piece.content is None else None].append(piece)
    runs = {host: plan_shards(share, threads) for host, share in shares.items()}
    return SavePlan(state.tree, [piece.spec for piece in state.tensors], {}, runs, state.hosted)


def _plan_together(state: FlatState, team: Team, threads: int) -> SavePlan:
    common = [piece for piece in state.tensors if piece.per_rank is None]
    own = [piece for piece in state.tensors if piece.per_rank is not None]
    _compare_structure(team, state, common)
    specs = [piece.whole or piece.spec for piece in common]
    held, split_names = _find_holders(team, common)
    _compare_replicas(team, held, threads)

    numbers = {piece.tensor: number for number, piece in enumerate(common)}
    listings = team.gather([[_key_on(team.rank, piece), *piece.spec[:3]] for piece in own])
    for rank, listing in enumerate(listings):
        for position, (key, *described) in enumerate(listing):
            piece = OutgoingPiece(key, len(specs), make_spec(*described), None)
            if rank == team.rank:
                piece.content, numbers[own[position].tensor] = own[position].content, piece.tensor
            specs.append(piece.spec)
            held.append(_HeldPiece(piece, [rank]))
    make_unique([piece for piece, _ in held])

    slots: list[list[Any]] = []

    def keep(values: list[Any]) -> list[Any]:
        slots.append([_rewrite(values[0], numbers.__getitem__, list)])
        return slots[-1]

    tree = _rewrite(state.tree, numbers.__getitem__, keep)
    for slot, *values in zip(slots, *team.gather([slot[0] for slot in slots]), strict=True):
        slot[:] = values
    # A rank with nothing to write leaves an empty shard, which proves that it shares the store.
    runs = plan_shards(_share(team, held), threads) or [[]]
    return SavePlan(tree, specs, split_names, {None: runs}, {})


def _rewrite(node: Any, tensor: Callable[[int], Any], ranks: Callable[[Any], Any]) -> Any:
    """Copy a tree, passing each tensor's number and each `PerRank` through a function."""
    if type(node) is tuple:
        return (tensor(node[0]),)
    if type(node) is list:
        return [_rewrite(child, tensor, ranks) for child in node]
    if type(node) is not dict:
        return node
    if "ranks" in node:
        return {"ranks": ranks(node["ranks"])}
    return {tag: _rewrite(child, tensor, ranks) for tag, child in node.items()}


def _key_on(rank: int, piece: OutgoingPiece) -> str:
    """Rename a tensor of a `PerRank`, which was flattened as if on rank 0."""
    assert piece.per_rank is not None
    return f"{piece.per_rank[:-1]}{rank}{piece.key[len(piece.per_rank) :]}"


def _compare_structure(team: Team, state: FlatState, common: Sequence[OutgoingPiece]) -> None:
    labels = {}
    for piece in common:
        kind, dtype, shape, _ = piece.whole or piece.spec
        labels[piece.tensor] = f"the {kind} {dtype} tensor {piece.key!r} of shape {list(shape)}"
    outline = _rewrite(state.tree, labels.__getitem__, lambda _: None)
    digests = team.gather(xxhash.xxh3_128_hexdigest(json.dumps(outline).encode()))
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is not None:
        outlines = team.gather(outline if team.rank in (0, odd) else None)
        name, ours, theirs = next(_differences(outlines[0], outlines[odd], None))
        place = "the state" if name is None else repr(name)
        raise InvalidArgument(
            f"{place} has {ours:.200} on rank 0, but {theirs:.200} on rank {odd}; {_ADVICE}"
        )


def _differences(a: Any, b: Any, name: str | None) -> Iterator[tuple[str | None, str, str]]:
    if json.dumps(a) == json.dumps(b):  # Unlike ==, this tells 1 from 1.0 and from True.
        return
    ours, theirs = _branches(a), _branches(b)
    if ours and theirs and a.keys() == b.keys():
        if lone := [key for key in ours | theirs if (key in ours) != (key in theirs)]:
            found = ["a value" if lone[0] in side else "nothing" for side in (ours, theirs)]
            yield join(name, lone[0]), found[0], found[1]
        for key in ours:
            yield from _differences(ours[key], theirs.get(key), join(name, key))
        if list(ours) != list(theirs):
            yield name, f"the keys {list(ours)}", f"the keys {list(theirs)}"
        for field in a.keys() & {"maxlen", "class"}:
            yield name, f"the {field} {a[field]}", f"the {field} {b[field]}"
    yield name, _show(a), _show(b)


def _branches(node: Any) -> dict[str, Any]:
    match node:
        case {"dict": values, "keys": keys} | {"namespace": values, "keys": keys}:
            metadata = {"_metadata": node["metadata"]} if "metadata" in node else {}
            return (
                dict(zip((join(None, decode(key, ())) for key in keys), values, strict=True))
                | metadata
            )
        case {"list": values} | {"tuple": values} | {"deque": values}:
            return {str(position): value for position, value in enumerate(values)}
    return {}


def _show(node: Any) -> str:
    match node:
        case [str(label)]:
            return label
        case {"ranks": _}:
            return "a PerRank"
    return json.dumps(node)


def _find_holders(
    team: Team, common: Sequence[OutgoingPiece]
) -> tuple[list[_HeldPiece], dict[int, str]]:
    regions = team.gather([piece.whole and [piece.offsets, piece.spec.shape] for piece in common])
    held: list[_HeldPiece] = []
    split_names: dict[int, str] = {}
    for number, (piece, *parts) in enumerate(zip(common, *regions, strict=True)):
        spec = piece.whole or piece.spec
        everything = Box((0,) * len(spec.shape), spec.shape)
        holders: dict[Box, list[int]] = {}
        for rank, part in enumerate(parts):
            box = Box(*map(tuple, part)) if part and spec.nbytes else everything
            if box == everything or (len(box.shape) == len(spec.shape) and 0 not in box.shape):
                holders.setdefault(box, []).append(rank)
        if list(holders) == [everything]:
            held.append(
                _HeldPiece(
                    OutgoingPiece(piece.key, number, spec, piece.content), holders[everything]
                )
            )
            continue
        if not boxes.tile(holders, spec.shape):
            raise InvalidArgument(
                f"the ranks' pieces of {piece.key!r} do not cover it exactly once; the group must "
                "hold every rank of its mesh, and all must shard it alike"
            )
        split_names[number] = piece.key
        for (offsets, shape), ranks in holders.items():
            key = f"{piece.key}@{','.join(map(str, offsets))}"
            part = make_spec(spec.kind, spec.dtype, shape)
            held.append(_HeldPiece(OutgoingPiece(key, number, part, piece.content, offsets), ranks))
    return held, split_names


def _compare_replicas(team: Team, held: Sequence[_HeldPiece], threads: int) -> None:
    replicas = [entry for entry in held if len(entry.holders) > 1 and entry.piece.spec.nbytes]

    def digest(piece: OutgoingPiece) -> str:
        hasher = xxhash.xxh3_64()
        for run in stream([piece]):
            hasher.update(run)
        return hasher.hexdigest()

    mine = [piece for piece, holders in replicas if team.rank in holders]
    digests = list(
        map(iter, team.gather(team.together(lambda: map_in_threads(digest, mine, threads))))
    )
    for piece, (first, *others) in replicas:
        expected = next(digests[first])
        for rank in others:
            if next(digests[rank]) != expected:
                raise InvalidArgument(
                    f"the tensor {piece.key!r} differs between ranks {first} and {rank}; {_ADVICE}"
                )


def _share(team: Team, held: Sequence[_HeldPiece]) -> list[OutgoingPiece]:
    """Give each piece to the least burdened of its holders, and return this rank's in order."""
    loads = [0] * team.size
    mine = set()
    for piece, holders in sorted(held, key=lambda e: (len(e.holders), -e.piece.spec.nbytes)):
        writer = min(holders, key=loads.__getitem__)
        loads[writer] += piece.spec.nbytes
        if writer == team.rank:
            mine.add(piece)
    return [piece for piece, _ in held if piece in mine]
