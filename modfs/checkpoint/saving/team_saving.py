"""A save by several ranks: each writes its share, and rank 0 commits."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.protocols.team import Team
from modfs.checkpoint.saving.commit import Transaction
from modfs.checkpoint.saving.pipeline import collect, write_part
from modfs.checkpoint.saving.plan import divide
from modfs.checkpoint.saving.shards import Feed, plan_shards
from modfs.errors import Error, InvalidArgument, Unavailable
from modfs.files.location import Location
from modfs.files.progress import Progress


def write_together(
    directory: Location,
    state: FlatState,
    feed: Feed,
    threads: int,
    overwrite: bool,
    progress: Progress | None,
    team: Team,
) -> None:
    calls = team.gather(f"{directory.uri} with overwrite={bool(overwrite)}")
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise InvalidArgument(f"rank 0 saves to {calls[0]}, but rank {rank} to {call}")
    tree, specs, split_names, share = divide(team, state, feed, threads)
    # A rank with nothing to write leaves an empty shard, which proves that it shares the store.
    plan = plan_shards(share, threads) or [[]]
    counts = team.gather(len(plan))
    transaction = Transaction(directory, overwrite=overwrite)

    with ExitStack() as stack:

        def begin() -> list[str]:
            stack.enter_context(transaction)
            return [shard.name for shard in transaction.name_shards(sum(counts))]

        first = sum(counts[: team.rank])
        shards = dict(zip(team.by_leader(begin)[first : first + len(plan)], plan, strict=True))
        try:
            report = team.together(lambda: write_part(directory, shards, feed, threads, progress))
            reports = team.gather(report)
            data = team.together(
                lambda: (
                    b"" if team.rank else collect(transaction, tree, specs, split_names, reports)
                )
            )
        except Unavailable:
            raise  # Cut off from the leader, a rank cannot know that it will not commit.
        except Exception:
            for name in shards:  # The leader may be unable to see them.
                with suppress(Error):
                    directory.child(name).delete_file()
            raise
        team.together(lambda: None if team.rank else transaction.commit(data))
