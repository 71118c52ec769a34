"""The one way in which a checkpoint is written.

Plan, open the transaction, write each share, collect the reports, commit. One process, ranks and
hosts differ only in who makes the plan and who writes a share.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import WrittenShard
from modfs.checkpoint.frameworks.flatten import FlatState, flatten
from modfs.checkpoint.frameworks.live import settle
from modfs.checkpoint.protocols.hosts import Host
from modfs.checkpoint.protocols.team import ALONE, Team
from modfs.checkpoint.saving.commit import FencedSave, Transaction
from modfs.checkpoint.saving.hosts import leave_on_hosts, write_on_host
from modfs.checkpoint.saving.incremental.cloning import write_with_clones
from modfs.checkpoint.saving.incremental.dealing import deal_anew
from modfs.checkpoint.saving.incremental.precedent import Precedent
from modfs.checkpoint.saving.plan import SavePlan, plan_alone
from modfs.checkpoint.saving.queue import wait_for_earlier_saves
from modfs.checkpoint.saving.ranks.planner import plan_together
from modfs.checkpoint.saving.shards import from_report, size_of, to_report, write_shards
from modfs.errors import InvalidArgument, Unavailable
from modfs.files.location import Location
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

_FOR_JAX = 'has a part on another host; save on every process, with group="jax"'
_FOR_TORCH = (
    "is a DTensor, which is spread over ranks; save on all of them with group=, or save its "
    "full_tensor()"
)


def take(state: Any, directory: Location, team: Team) -> FlatState:
    """Split a live state into what `write` takes, or refuse it. This is not collective."""
    flat = flatten(state, marks_parts=team is not ALONE)
    if team is ALONE:
        require_whole(flat)
        leave_on_hosts(flat, directory)
    settle(flat.tensors)
    return flat


def require_whole(state: FlatState) -> None:
    """Refuse a state of which this process holds only a part."""
    if spread := next((piece for piece in state.tensors if piece.whole), None):
        advice = _FOR_JAX if spread.spec.kind.startswith("jax") else _FOR_TORCH
        raise InvalidArgument(f"{spread.key!r} {advice}")


def write(
    directory: Location,
    state: FlatState,
    *,
    overwrite: bool,
    progress: Progress | None,
    team: Team = ALONE,
    threads: int = 0,
    fenced: FencedSave | None = None,
    metadata: Mapping[str, str] | None = None,
    precedent: Precedent | None = None,
) -> list[str]:
    """Write a state and commit it. Each rank of the team calls this, and rank 0 commits.

    With a `precedent` the save is incremental, and rank 0 gets the donors that seemed damaged.
    """
    wait_for_earlier_saves(directory)
    team.require_same("saves", f"{directory.uri} with overwrite={bool(overwrite)}")
    threads = max(threads, threads_for(directory))
    plan = plan_alone(state, threads) if team is ALONE else plan_together(state, team, threads)
    if precedent is not None:
        plan = deal_anew(plan, precedent, team, threads)
    doubts: list[str] = []
    transaction = Transaction(directory, overwrite=overwrite, fenced=fenced)
    counts = [sum(map(len, plan.shares.values())), *map(len, plan.others)]

    with ExitStack() as stack:

        def begin() -> list[list[str]]:
            names = iter(stack.enter_context(transaction).name_shards(sum(counts)))
            return [list(islice(names, count)) for count in counts]

        def write_own() -> list[WrittenShard]:
            if team.rank:  # Its store may turn out not to be the leader's.
                directory.prepare_dir(durable=True)
            return _write_shares(directory, plan, own, threads, progress, metadata, doubts)

        def check() -> bytes:
            for report, theirs, runs in zip(reports[1:], names[1:], plan.others, strict=True):
                written.extend(from_report(report, dict(zip(theirs, runs, strict=True))))
            return index_of(transaction, plan, written, metadata)

        names = team.together(lambda: [] if team.rank else begin())
        own = team.exchange(None, lambda _: names)
        try:
            written = team.together(write_own)
            reports = team.collect(to_report(written) if team.rank else None)
            data = team.together(lambda: b"" if team.rank else check())
        except Exception as error:
            # The leader may be unable to see these. Cut off from it, a rank cannot know that it
            # will not commit.
            if team.rank and not isinstance(error, Unavailable):
                transaction.discard(own)
            raise
        team.together(lambda: None if team.rank else transaction.commit(data))
    return [] if precedent is None else [each for found in team.collect(doubts) for each in found]


def _write_shares(
    directory: Location,
    plan: SavePlan,
    names: list[str],
    threads: int,
    progress: Progress | None,
    metadata: Mapping[str, str] | None,
    doubts: list[str],
) -> list[WrittenShard]:
    """Write this process's shards while its hosts write theirs."""
    unused = iter(names)
    shares = {host: {next(unused): run for run in runs} for host, runs in plan.shares.items()}

    def write_share(host: Host | None) -> list[WrittenShard]:
        if host is None and plan.still:
            return write_with_clones(directory, shares[host], plan.still, threads, meter, doubts)
        if host is None:
            return write_shards(directory, shares[host], threads, meter, metadata)
        report = write_on_host(host, directory, shares[host], plan.hosted)
        meter.advance(size_of(shares[host]))
        return from_report(report, shares[host])

    with Meter(progress, sum(map(size_of, shares.values())) if progress else 0) as meter:
        parts = map_in_threads(write_share, shares, len(shares))
    return [shard for part in parts for shard in part]


def index_of(
    transaction: Transaction,
    plan: SavePlan,
    written: Sequence[WrittenShard],
    metadata: Mapping[str, str] | None,
) -> bytes:
    """Return the index, having seen that every tensor is whole and every shard is in place."""
    tensors = {piece.tensor for _, pieces, _ in written for piece in pieces}
    size = sum(shard.size - shard.header_size for shard, _, _ in written)
    if len(tensors) < len(plan.specs) or size != sum(spec.nbytes for spec in plan.specs):
        raise InvalidArgument(
            "the shards make no checkpoint: a tensor has no pieces, or too few or too many",
            transaction.directory.uri,
        )
    data = index.encode(
        transaction.save_id,
        plan.tree,
        plan.specs,
        written,
        plan.split_names,
        transaction.stamp,
        metadata,
    )
    transaction.check([shard for shard, _, _ in written])
    return data
