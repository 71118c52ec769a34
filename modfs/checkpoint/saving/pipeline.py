"""One checkpoint from the shards of several writers, however they talk to one another.

A leader opens a `Transaction` and names the shards. Each writer calls `write_part` and sends back
its report, which is JSON. The leader calls `collect`, and commits the index that it returns.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import Index, Shard, WrittenShard
from modfs.checkpoint.format.tensors import OutgoingPiece, StoredSpec, make_spec
from modfs.checkpoint.saving.commit import Transaction
from modfs.checkpoint.saving.shards import Feed, write_shards
from modfs.errors import DataLoss, FailedPrecondition, InvalidArgument
from modfs.files.location import Location
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads


def write_part(
    directory: Location,
    shards: Mapping[str, Sequence[OutgoingPiece]],
    feed: Feed,
    threads: int,
    progress: Progress | None = None,
) -> list[Any]:
    """Write one writer's shards durably, under the names that it was given, and report on them."""
    directory.prepare_dir(durable=True)
    files = [(directory.child(name), pieces) for name, pieces in shards.items()]
    total = sum(piece.spec.nbytes for pieces in shards.values() for piece in pieces)
    with Meter(progress, total) as meter:
        return [_describe(written) for written in write_shards(files, feed, threads, meter)]


def collect(
    transaction: Transaction,
    tree: Any,
    specs: Sequence[StoredSpec],
    split_names: Mapping[int, str],
    reports: Iterable[list[Any]],
) -> bytes:
    """Return the index, having seen that every shard is in place and every tensor is whole."""
    directory = transaction.directory
    written = [_recall(record, specs) for report in reports for record in report]

    def check(shard: Shard) -> None:
        stat = directory.child(shard.name).stat_if_any()
        if stat is None or stat.size != shard.size:
            found = "cannot find it" if stat is None else f"finds {stat.size} bytes"
            raise FailedPrecondition(
                f"{shard.name} was written with {shard.size} bytes, but the process that commits "
                f"{found}; all must share one store, and not write to separate disks",
                directory.uri,
            )

    map_in_threads(check, [shard for shard, _, _ in written], threads_for(directory))
    data = index.encode(transaction.save_id, tree, specs, written, split_names)
    try:
        Index(data, directory.uri).contents()
    except DataLoss as error:
        raise InvalidArgument(
            f"the shards make no checkpoint: {error.message}", directory.uri
        ) from None
    return data


def _describe(written: WrittenShard) -> Any:
    (name, size, header_size, header_digest), pieces, digests = written
    assert header_digest is not None
    rows = [[piece.key, piece.tensor, piece.offsets, piece.spec.shape] for piece in pieces]
    return [name, size, header_size, header_digest.hex(), rows, digests.hex()]


def _recall(record: Any, specs: Sequence[StoredSpec]) -> WrittenShard:
    name, size, header_size, header_digest, rows, digests = record
    pieces = []
    for key, number, offsets, shape in rows:
        spec = specs[number]
        if offsets is not None:
            spec, offsets = make_spec(spec.kind, spec.dtype, shape), tuple(offsets)
        pieces.append(OutgoingPiece(key, number, spec, None, offsets))
    shard = Shard(name, size, header_size, bytes.fromhex(header_digest))
    return WrittenShard(shard, pieces, bytes.fromhex(digests))
