"""The plan of a save: what the checkpoint holds, and who writes each piece of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modfs.checkpoint.format.index import Shard
from modfs.checkpoint.format.tensors import OutgoingPiece, StoredSpec
from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.protocols.hosts import Host, Hosted
from modfs.checkpoint.saving.shards import Runs, plan_shards


class Donor(NamedTuple):
    """A shard of an earlier step, whose checksums are those of a run that is to be saved."""

    folder: str
    """The name of its step's directory."""
    shard: Shard
    digests: bytes


class SavePlan(NamedTuple):
    """What this process sees to. Only the one that commits knows more than its `shares`."""

    shares: dict[Host | None, Runs]
    """By the host that writes them. None is this process."""
    hosted: Mapping[OutgoingPiece, Hosted] = {}
    tree: Any = None
    specs: Sequence[StoredSpec] = ()
    split_names: Mapping[int, str] = {}
    others: Sequence[Runs] = ()
    """What each of the other ranks writes."""
    still: Sequence[Donor | None] = ()
    """For each of this process's last runs, if they have not changed, the shard to clone."""


def plan_alone(state: FlatState, threads: int) -> SavePlan:
    shares: dict[Host | None, list[OutgoingPiece]] = defaultdict(list)
    for piece in state.tensors:
        shares[state.hosted[piece].host if piece.content is None else None].append(piece)
    runs = {host: plan_shards(share, threads) for host, share in shares.items()}
    return SavePlan(runs, state.hosted, state.tree, [piece.spec for piece in state.tensors])
