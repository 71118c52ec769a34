"""The calls that write a checkpoint."""

from __future__ import annotations

from typing import Any

from modfs.checkpoint.format import index
from modfs.checkpoint.frameworks.flatten import FlatState, flatten
from modfs.checkpoint.frameworks.lookup import team_for
from modfs.checkpoint.protocols.hosts import Hosted
from modfs.checkpoint.protocols.team import ALONE, Team
from modfs.checkpoint.saving.commit import Transaction
from modfs.checkpoint.saving.hosts import leave_on_hosts, write_with_hosts
from modfs.checkpoint.saving.queue import wait_for_earlier_saves
from modfs.checkpoint.saving.shards import Feed, array_chunks, plan_shards, write_shards
from modfs.checkpoint.saving.team_saving import write_together
from modfs.errors import InvalidArgument
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import threads_for
from modfs.uri import URILike


def save(
    uri: URILike,
    state: Any,
    *,
    overwrite: bool = True,
    group: Any = None,
    progress: Progress | None = None,
) -> None:
    """Save a tree of arrays and plain values to a directory, which is made if need be.

    When this returns the checkpoint is durable. If it fails or is killed, the directory holds the
    old checkpoint or the new one, whole. The arrays must not change until it returns.
    With a `torch.distributed` group, all its ranks make the call, and each writes its share.
    """
    team = team_for(group)
    directory, flat = team.together(lambda: (locate(uri), flatten(state)))
    flat = leave_on_hosts(flat, directory, team)
    write(directory, flat, array_chunks, threads_for(directory), overwrite, progress, team)


def write(
    directory: Location,
    state: FlatState,
    feed: Feed,
    threads: int,
    overwrite: bool,
    progress: Progress | None,
    team: Team = ALONE,
) -> None:
    wait_for_earlier_saves(directory)
    if team is not ALONE:
        write_together(directory, state, feed, threads, overwrite, progress, team)
        return
    if spread := next((piece for piece in state.tensors if piece.whole), None):
        raise InvalidArgument(
            f"{spread.key!r} is a DTensor, which is spread over ranks; save on all of them with "
            "group=, or save its full_tensor()",
            directory.uri,
        )
    if any(type(piece.data) is Hosted for piece in state.tensors):
        write_with_hosts(directory, state, feed, threads, overwrite, progress)
        return
    specs = [tensor.spec for tensor in state.tensors]
    plan = plan_shards(state.tensors, threads)
    with Transaction(directory, overwrite=overwrite) as transaction:
        shards = list(zip(transaction.name_shards(len(plan)), plan, strict=True))
        with Meter(progress, sum(spec.nbytes for spec in specs)) as meter:
            written = write_shards(shards, feed, threads, meter)
        transaction.commit(index.encode(transaction.save_id, state.tree, specs, written))
