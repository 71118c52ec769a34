"""Copying whatever can be loaded into a checkpoint, or into one plain safetensors file."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from modfs.abi import Capability, WriteMode
from modfs.caller import warn
from modfs.checkpoint.format.index import SINGLE_NAME
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE, MAX_INDEX_SIZE
from modfs.checkpoint.format.names import Place, PlaceNames, abridge, make_unique
from modfs.checkpoint.format.selection import leaves, places, select, subtree, tensors_in
from modfs.checkpoint.format.tensors import OutgoingPiece, StoredTensor
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.saving.pipeline import write
from modfs.checkpoint.saving.shards import write_shard
from modfs.checkpoint.sources import Source, with_source
from modfs.checkpoint.sources.base import StoredContent
from modfs.dtypes import DTYPES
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
    names = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise InvalidArgument("keys are one or more names such as 'model'", origin.uri)

    def copy(source: Source) -> None:
        skeleton = source.skeleton
        if names is not None:
            skeleton = select(skeleton, names, origin.uri)
            if len(set(names)) == 1:
                skeleton = subtree(skeleton, names[0])
        source.prepare(tensors_in(skeleton))
        if destination.name.endswith(".safetensors"):
            _write_file(destination, skeleton, source, overwrite, progress)
        else:
            first = {tensor: place for place, tensor in reversed(list(places(skeleton)))}
            _check_names(first.values(), MAX_INDEX_SIZE, destination)
            state, threads = flatten(skeleton, partial(StoredContent, source)), threads_for(origin)
            write(destination, state, overwrite=overwrite, progress=progress, threads=threads)

    with_source(origin, copy)


def _write_file(
    file: Location, skeleton: Any, source: Source, overwrite: bool, progress: Progress | None
) -> None:
    found = list(leaves(skeleton))
    _check_names(
        (place for place, leaf in found if type(leaf) is StoredTensor), MAX_HEADER_SIZE, file
    )
    pieces: list[OutgoingPiece] = []
    seen: set[StoredTensor] = set()
    values, copies = [], []
    for place, leaf in found:
        if not isinstance(leaf, StoredTensor):
            values.append(place)
            continue
        # Only a model knows which of its tied names it can do without, so each gets a copy.
        if leaf in seen:
            copies.append(place)
        seen.add(leaf)
        content = StoredContent(source, leaf)
        pieces.append(OutgoingPiece(str(place), len(pieces), leaf.spec, content))
    if not pieces:
        raise InvalidArgument(
            "there is no tensor to write, and safetensors holds no more", file.uri
        )
    make_unique(pieces)
    pieces.sort(key=lambda piece: -DTYPES[piece.spec.dtype].itemsize)  # This aligns them all.

    _check_destination(file, overwrite)
    file.parent.prepare_dir(durable=True)
    mode = WriteMode.REPLACE if overwrite else WriteMode.CREATE
    with Meter(progress, sum(piece.spec.nbytes for piece in pieces)) as meter:
        write_shard(file, pieces, meter.advance, mode)
    for affected, what in (
        (values, "values that are not tensors were left out"),
        (copies, "tied tensors were written as copies"),
    ):
        if affected:
            warn(f"{file.uri}: {what}: {abridge(PlaceNames(affected))}")


def _check_names(written: Iterable[Place], limit: int, destination: Location) -> None:
    """Refuse names that are too long to store, before spelling them fills the memory."""
    if (size := sum(place.length for place in written)) > limit:
        raise InvalidArgument(
            f"the tensors' names would take {size} bytes, over the limit of {limit}",
            destination.uri,
        )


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
        file.parent.list_dir() if file.name == SINGLE_NAME and file.parent.stat_if_any() else []
    )
    if any(SHARD_NAME.fullmatch(entry.name) for entry in beside):
        raise FailedPrecondition(
            "this would hide the checkpoint beside it from transformers, and block saves "
            "there; write to another directory",
            file.uri,
        )
