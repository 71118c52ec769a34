"""A save whose arrays are on hosts: each host writes its own, and this process commits."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from modfs.abi import Capability
from modfs.checkpoint.format.tensors import OutgoingPiece
from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.checkpoint.frameworks.numpy import NUMPY
from modfs.checkpoint.protocols.hosts import Host, Hosted, PortableLocation
from modfs.checkpoint.protocols.team import ALONE, Team
from modfs.checkpoint.saving.commit import Transaction
from modfs.checkpoint.saving.pipeline import collect, write_part
from modfs.checkpoint.saving.shards import Feed, array_chunks, plan_shards
from modfs.dtypes import Array
from modfs.files.location import Location
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

Shards = Mapping[str, Sequence[OutgoingPiece]]


def leave_on_hosts(state: FlatState, directory: Location, team: Team) -> FlatState:
    """Make `Hosted` the data of each piece that its host can write. The rest are fetched."""
    if team is not ALONE or not directory.has(Capability.CROSS_PROCESS):
        return state
    kinds = {name: kind_named(name) for name in {piece.spec.kind for piece in state.tensors}}
    for piece in state.tensors:
        kind = kinds[piece.spec.kind]
        if (host := kind.host(piece.data)) is not None:
            piece.data = Hosted(host, kind.to_handle(piece.data))
    return state


def write_with_hosts(
    directory: Location,
    state: FlatState,
    feed: Feed,
    threads: int,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    shares: dict[Host | None, list[OutgoingPiece]] = defaultdict(list)
    for piece in state.tensors:
        shares[piece.data.host if type(piece.data) is Hosted else None].append(piece)
    plans = {host: plan_shards(share, threads) for host, share in shares.items()}
    specs = [piece.spec for piece in state.tensors]

    with Transaction(directory, overwrite=overwrite) as transaction:
        names = iter(transaction.name_shards(sum(map(len, plans.values()))))
        parts = {host: {next(names).name: run for run in plan} for host, plan in plans.items()}
        with Meter(progress, sum(spec.nbytes for spec in specs)) as meter:

            def write(host: Host | None) -> list[Any]:
                if host is None:
                    report = write_part(directory, parts[host], feed, threads)
                else:
                    report = _send(host, directory, parts[host])
                meter.advance(sum(piece.spec.nbytes for piece in shares[host]))
                return report

            reports = map_in_threads(write, parts, len(parts))
        transaction.commit(collect(transaction, state.tree, specs, {}, reports))


def _send(host: Host, directory: Location, shards: Shards) -> list[Any]:
    handles = [piece.data.handle for pieces in shards.values() for piece in pieces]
    outlines = {
        name: [dataclasses.replace(piece, data=None) for piece in pieces]
        for name, pieces in shards.items()
    }
    report, _ = host.run(partial(_write_on_host, PortableLocation.of(directory), outlines), handles)
    return report


def _write_on_host(
    place: PortableLocation, outlines: Shards, arrays: list[Array]
) -> tuple[list[Any], list[Array]]:
    data = iter(arrays)
    shards = {
        name: [
            dataclasses.replace(piece, spec=piece.spec._replace(kind=NUMPY.name), data=next(data))
            for piece in pieces
        ]
        for name, pieces in outlines.items()
    }
    directory = place.resolve()
    return write_part(directory, shards, array_chunks, threads_for(directory)), []
