"""The commit protocol: what may be replaced, when a save counts, and what is deleted after."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType
from typing import Self

from modfs.abi import Capability, Entry, WriteMode
from modfs.caller import warn
from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import SINGLE_NAME, Index, Shard
from modfs.errors import (
    AlreadyExists,
    Changed,
    DataLoss,
    Error,
    FailedPrecondition,
    NotADirectory,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unavailable,
    Unimplemented,
)
from modfs.files.copying.order import INDEX_NAME, SHARD_NAME, shard_name
from modfs.files.location import Location
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

MIN_AGE = 24 * 60 * 60

_log = logging.getLogger("modfs.checkpoint")

# A repeated request that finds its own first attempt gives one of the last two.
_LOST_REPLIES = (Unavailable, AlreadyExists, Changed)
# After these, no request is still on its way to the store.
_REFUSALS = (AlreadyExists, PermissionDenied, ResourceExhausted, Unimplemented)


class Transaction:
    """One save to one directory. Leaving its block uncommitted deletes the shards it named."""

    def __init__(self, directory: Location, *, overwrite: bool) -> None:
        self.directory = directory
        self.save_id = secrets.token_hex(16)
        self._index = directory.child(INDEX_NAME)
        self._mode = WriteMode.REPLACE if overwrite else WriteMode.CREATE
        self._names: list[str] = []
        self._may_have_committed = False
        self._old_index: bytes | None = None
        self._old_shards: list[str] | None = []  # None where the old index is damaged.

    def __enter__(self) -> Self:
        self.directory.require(Capability.WRITE)
        stat = self.directory.stat_if_any()
        if stat and not stat.is_dir:
            raise NotADirectory("a checkpoint is a directory, not a file", self.directory.uri)
        if stat:
            self._check_replaceable()
        if self._mode is WriteMode.CREATE:
            self.directory.require(Capability.EXCLUSIVE_CREATE)
        self.directory.prepare_dir(durable=True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # An unreachable store would make each deletion wait out its retries.
        if not self._may_have_committed and not isinstance(error, Unavailable):
            self.discard(self._names)

    def name_shards(self, count: int) -> list[str]:
        self._names = [shard_name(self.save_id, number, count) for number in range(count)]
        return self._names

    def discard(self, names: Iterable[str]) -> None:
        """Delete, as far as the store allows, shards that will never be committed."""
        with suppress(Error):
            _delete(self.directory, names)

    def check(self, shards: Iterable[Shard]) -> None:
        """See that the shards are there, and that no rival save has made the directory unfit."""
        entries = self._check_replaceable()
        for name, size, *_ in shards:
            stat = (name in entries and entries[name].stat) or self.directory.child(
                name
            ).stat_if_any()
            if stat is None or stat.size != size:
                found = "cannot find it" if stat is None else f"finds {stat.size} bytes"
                raise FailedPrecondition(
                    f"{name} was written with {size} bytes, but the process that commits {found}; "
                    "it was deleted, or its writers have separate disks: they must share one store",
                    self.directory.uri,
                )

    def commit(self, data: bytes) -> None:
        """Publish an index whose shards were checked, then delete what it made obsolete."""
        self._publish(data)
        _log.info("committed save %s at %s", self.save_id, self.directory.uri)
        if self._old_shards is None:
            return
        try:
            _delete(self.directory, self._old_shards)
            collect_garbage(self.directory, keep=self._names)
        except Error as error:
            warn(f"the checkpoint is saved, but old files were left: {error}")

    def _publish(self, data: bytes) -> None:
        try:
            with self._index.open_write(self._mode, durable=True, size_hint=len(data)) as file:
                file.write(memoryview(data))
                self._may_have_committed = True
        except Error as error:
            if not self._may_have_committed:
                raise
            landed = self._has_landed()
            if landed and isinstance(error, _LOST_REPLIES):
                return
            if landed is False and isinstance(error, _REFUSALS):
                self._may_have_committed = False
            else:
                # Even an index that can be seen may not be durable, so both sets of shards stay.
                error.add_note("The save may or may not have committed. Nothing was deleted.")
            raise

    def _has_landed(self) -> bool | None:
        try:
            data = index.read(self._index)
            if data is None:
                return False
            current = Index(data, self._index.uri)
            return current.is_ours and current.save_id == self.save_id
        except Error:
            return None

    def _check_replaceable(self) -> dict[str, Entry]:
        try:
            entries = {entry.name: entry for entry in self.directory.list_dir()}
        except NotFound:
            entries = {}
        if SINGLE_NAME in entries:
            raise self._foreign(SINGLE_NAME)
        data = index.read(self._index)
        if data is None:
            self._old_index, self._old_shards = None, []
        if data is None or data == self._old_index:
            return entries
        self._old_index, self._old_shards = data, self._shards_named_by(data, set(entries))
        if self._mode is WriteMode.CREATE:
            raise AlreadyExists("a checkpoint is there already", self.directory.uri)
        if not self.directory.has(Capability.ATOMIC_REPLACE):
            raise Unimplemented(
                "this store lacks ATOMIC_REPLACE, so overwriting could lose both checkpoints; "
                "save to a new directory",
                self.directory.uri,
            )
        return entries

    def _shards_named_by(self, data: bytes, neighbours: set[str]) -> list[str] | None:
        try:
            old = Index(data, self._index.uri)
            if not old.is_ours:
                raise self._foreign(INDEX_NAME)
            return [shard.name for shard in old.shards()]
        except DataLoss:
            # A half-downloaded index does not say whose it is, but the files beside it do.
            weights = sorted(name for name in neighbours if name.endswith(".safetensors"))
            theirs = [name for name in weights if not SHARD_NAME.fullmatch(name)]
            if theirs and set(weights) - set(self._names) == set(theirs):
                raise self._foreign(theirs[0]) from None
            return None

    def _foreign(self, name: str) -> Error:
        return FailedPrecondition(
            f"the directory holds another tool's {name}; save to another directory",
            self.directory.uri,
        )


def collect_garbage(
    directory: Location,
    *,
    min_age: float = MIN_AGE,
    dry_run: bool = False,
    keep: Iterable[str] = (),
) -> list[str]:
    """Delete what killed saves left at least `min_age` seconds ago, and return the names.

    Beside an index that cannot be read, this raises and deletes nothing. `keep` names shards that
    are known to be in use, which spares reading the index when there are no others.
    """
    kept = set(keep)
    saves: dict[str, dict[str, int]] = {}
    for entry in directory.list_dir():
        match = SHARD_NAME.fullmatch(entry.name)
        if match and not entry.is_dir and entry.name not in kept:
            stat = entry.stat or directory.child(entry.name).stat_if_any()
            if stat:
                saves.setdefault(match["save_id"], {})[entry.name] = stat.mtime_ns
    # A slow save is as young as its newest shard.
    cutoff = time.time_ns() - min_age * 1e9
    stale = {name for times in saves.values() if max(times.values()) <= cutoff for name in times}

    location = directory.child(INDEX_NAME)
    if (stale or not kept) and (data := index.read(location)) is not None:
        current = Index(data, location.uri)
        if current.is_ours:
            stale -= {shard.name for shard in current.shards()}
    if not dry_run:
        _delete(directory, stale)
        if stale:
            _log.info("deleted %d shards of unfinished saves in %s", len(stale), directory.uri)
    return sorted([*stale, *(entry.name for entry in directory.sweep(min_age, dry_run=dry_run))])


def _delete(directory: Location, names: Iterable[str]) -> None:
    """Delete all that can be deleted, then raise the first failure."""

    def delete(name: str) -> Error | None:
        try:
            directory.child(name).delete_file()
        except NotFound:
            pass
        except Error as error:
            return error
        return None

    for failure in map_in_threads(delete, names, threads_for(directory)):
        if failure:
            raise failure
