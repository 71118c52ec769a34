"""Writing a model's folder so that, at every moment, it loads whole or not at all."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from modfs.checkpoint import plain
from modfs.checkpoint.format import layouts
from modfs.checkpoint.format.tensors import OutgoingPiece
from modfs.checkpoint.saving.shards import Share, size_of, write_shards
from modfs.checkpoint.sources.formats import Folder
from modfs.errors import AlreadyExists, Error, FailedPrecondition, NotFound
from modfs.files.copying.one import copy_file, is_same, rename
from modfs.files.copying.order import RECORD_NAME, SHARD_NAME
from modfs.files.location import Location
from modfs.files.progress import Meter

_STAGED = ".modfs-export"
"""The suffix of a shard that waits for the old weights to go."""
_ROOTS = (*layouts.TRANSFORMERS, *layouts.DIFFUSERS, *layouts.PEFT)


def split(pieces: Iterable[OutgoingPiece], single: str, limit: float) -> Share:
    """Fill shards in order, and name them. A tensor over the limit has one to itself."""
    runs: list[list[OutgoingPiece]] = []
    room = -1.0
    for piece in pieces:
        if piece.spec.nbytes > room:
            runs.append([])
            room = limit
        runs[-1].append(piece)
        room -= piece.spec.nbytes
    names = [layouts.shard_name(single, number, len(runs)) for number in range(len(runs))]
    return dict(zip(names if len(runs) > 1 else [single], map(plain.aligned, runs), strict=True))


class FolderWriter:
    """One export to a directory. `single` is what its weights are called if they fit one file."""

    def __init__(self, directory: Location, single: str) -> None:
        self._directory = directory
        self._single = single
        self._index = f"{single}.index.json"
        self._before = Folder.of(directory).files if directory.stat_if_any() else []
        # The files that make weights load come first, so that no others go before them.
        self._old = [name for name in (self._index, single) if name in self._before]
        self._old += (n for n in self._before if n != single and layouts.unnumbered(n) == single)
        self._has_model = any(name.lower() in _ROOTS for name in self._before)

    def check(self, sources: Sequence[Location], overwrite: bool) -> None:
        uri = self._directory.uri
        if RECORD_NAME in self._before or any(map(SHARD_NAME.fullmatch, self._before)):
            raise FailedPrecondition("a modfs checkpoint is here; export to another directory", uri)
        if self._has_model and not overwrite:
            raise AlreadyExists("a model is there already", uri)
        for source in sources:
            if source.name in self._old and _is_same(source, self._directory.child(source.name)):
                message = "this would replace the source; export to another directory"
                raise FailedPrecondition(message, uri)

    def write(
        self,
        share: Share,
        companions: Mapping[str, Location | bytes],
        metadata: Mapping[str, str],
        threads: int,
        meter: Meter,
    ) -> None:
        """Publish the weights last. Old ones stay until the new are all written, and verified."""
        self._directory.prepare_dir(durable=True)
        self._delete(name for name in self._before if name.endswith(_STAGED))
        staged = {name: name + _STAGED if self._has_model else name for name in share}
        try:
            if not self._has_model:
                self._delete(self._old)
                self._write_companions(companions)
            files = {staged[name]: pieces for name, pieces in share.items()}
            write_shards(self._directory, files, threads, meter, metadata)
        except BaseException:
            with suppress(Error):
                self._delete([*staged.values(), *(n for n in companions if n not in self._before)])
            raise
        if self._has_model:
            self._delete(self._old)
            self._write_companions(companions)
            for name, waiting in staged.items():
                rename(
                    self._directory.child(waiting).address,
                    self._directory.child(name).address,
                    durable=True,
                )
        if len(share) > 1:
            self._directory.child(self._index).write_bytes(_index_of(share), durable=True)

    def _write_companions(self, companions: Mapping[str, Location | bytes]) -> None:
        for name, content in companions.items():
            target = self._directory.child(name)
            if "/" in name:
                target.parent.prepare_dir(durable=True)
            if isinstance(content, bytes):
                target.write_bytes(content, durable=True)
            elif not _is_same(content, target):
                copy_file(content, target, content.stat().size, True, lambda count: None)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(NotFound):
                self._directory.child(name).delete_file()


def _is_same(file: Location, other: Location) -> bool:
    return is_same(file, file.stat(), other)


def _index_of(share: Share) -> bytes:
    weight_map = {piece.key: name for name, pieces in share.items() for piece in pieces}
    document = {"metadata": {"total_size": size_of(share)}, "weight_map": weight_map}
    return f"{json.dumps(document, indent=2, sort_keys=True)}\n".encode()
