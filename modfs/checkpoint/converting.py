"""Copying whatever can be loaded into a checkpoint, or into one plain safetensors file."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from modfs.abi import Capability, WriteMode
from modfs.checkpoint import plain
from modfs.checkpoint.format.index import SINGLE_NAME
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE, MAX_INDEX_SIZE
from modfs.checkpoint.format.names import Place, PlaceNames
from modfs.checkpoint.format.selection import leaves, places, select, subtree, tensors_in
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.saving.pipeline import write
from modfs.checkpoint.saving.shards import write_shard
from modfs.checkpoint.sources import Source, with_source
from modfs.checkpoint.sources.base import StoredContent
from modfs.errors import AlreadyExists, FailedPrecondition, InvalidArgument, IsADirectory
from modfs.files.copying.order import SHARD_NAME
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import threads_for
from modfs.uri import URILike


def convert(
    src: URILike,
    dst: URILike,
    *,
    keys: str | Iterable[str] | None = None,
    overwrite: bool = True,
    progress: Progress | None = None,
) -> None:
    """Save whatever `load` reads, a few megabytes at a time, verifying it.

    A safetensors file's `__metadata__` is kept.

    Args:
        src: Anything that `load` reads.
        dst: The directory of a checkpoint or, if the name ends in .safetensors, one plain file.
            Such a file holds only tensors, and a warning names what was left out.
        keys: The tensors or subtrees to keep. One name makes that subtree the root. Several keep
            their full names.
        overwrite: Whether to replace what is at `dst`.
        progress: Called with the bytes done and the bytes in all, as for `save`.

    Raises:
        NotFound: There is no checkpoint at `src`, or it lacks one of `keys`.
        DataLoss: The source is damaged. The destination keeps what it had.
        AlreadyExists: Something is at `dst`, and `overwrite` is false.
        InvalidArgument: `keys` are not names, a plain file would hold no tensor, or the result
            would be past a limit.
        FailedPrecondition: The result would replace or hide other weights in that directory.
    """
    origin, destination = locate(src), locate(dst)
    names = plain.names_to_write(keys, origin.uri)

    def copy(source: Source) -> None:
        skeleton = source.skeleton
        if names is not None:
            skeleton = select(skeleton, names, origin.uri)
            if len(set(names)) == 1:
                skeleton = subtree(skeleton, names[0])
        source.prepare(tensors_in(skeleton))
        if _is_plain_file(destination):
            _write_file(destination, skeleton, source, overwrite, progress)
        else:
            first = {tensor: place for place, tensor in reversed(list(places(skeleton)))}
            plain.check_names(first.values(), MAX_INDEX_SIZE, destination.uri)
            write(
                destination,
                flatten(skeleton, partial(StoredContent, source)),
                overwrite=overwrite,
                progress=progress,
                threads=threads_for(origin),
                metadata=source.metadata,
            )
        plain.report_metadata(source, destination.uri)

    with_source(origin, copy, keys=names)


def _is_plain_file(destination: Location) -> bool:
    name = destination.name
    if name.endswith(".safetensors") or not name.lower().endswith(".safetensors"):
        return name.endswith(".safetensors")
    stat = destination.stat_if_any()
    return not (stat and stat.is_dir)  # A checkpoint may have been saved under such a name.


def _write_file(
    file: Location, skeleton: Any, source: Source, overwrite: bool, progress: Progress | None
) -> None:
    tensors: list[tuple[Place, StoredTensor]] = []
    seen: set[StoredTensor] = set()
    values, copies = [], []
    for place, leaf in leaves(skeleton):
        if not isinstance(leaf, StoredTensor):
            values.append(place)
            continue
        # Only a model knows which of its tied names it can do without, so each gets a copy.
        if leaf in seen:
            copies.append(place)
        seen.add(leaf)
        tensors.append((place, leaf))
    if not tensors:
        raise InvalidArgument(
            "there is no tensor to write, and safetensors holds no more", file.uri
        )
    plain.check_names((place for place, _ in tensors), MAX_HEADER_SIZE, file.uri)
    pieces = plain.plan_pieces(source, ((str(place), tensor) for place, tensor in tensors))

    _check_destination(file, overwrite)
    file.parent.prepare_dir(durable=True)
    mode = WriteMode.REPLACE if overwrite else WriteMode.CREATE
    with Meter(progress, sum(piece.spec.nbytes for piece in pieces)) as meter:
        write_shard(file, plain.aligned(pieces), meter.advance, mode, source.metadata)
    plain.report(file.uri, "values that are not tensors were left out", PlaceNames(values))
    plain.report(file.uri, "tied tensors were written as copies", PlaceNames(copies))
    plain.report_changes(pieces, file.uri)


def _check_destination(file: Location, overwrite: bool) -> None:
    if stat := file.stat_if_any():
        if stat.is_dir:
            raise IsADirectory("a name that ends in .safetensors must be a file", file.uri)
        if not overwrite:
            raise AlreadyExists("a file is there already", file.uri)
        file.require(Capability.ATOMIC_REPLACE)
    if SHARD_NAME.fullmatch(file.name):
        raise InvalidArgument("this is the name of a checkpoint's shard", file.uri)
    beside = (
        file.parent.list_dir()
        if file.name.lower() == SINGLE_NAME and file.parent.stat_if_any()
        else []
    )
    if any(SHARD_NAME.fullmatch(entry.name) for entry in beside):
        raise FailedPrecondition(
            "this would hide the checkpoint beside it from transformers, and block saves "
            "there; write to another directory",
            file.uri,
        )
