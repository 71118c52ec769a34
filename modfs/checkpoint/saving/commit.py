"""The commit protocol: what may be replaced, when a save counts, and what is deleted after."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import NamedTuple, Self

from modfs.abi import Capability, Entry
from modfs.caller import warn
from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import SINGLE_NAME, Index, Shard, Stamp
from modfs.checkpoint.saving.heartbeat import Heartbeat
from modfs.checkpoint.saving.leftovers import collect_garbage, delete_all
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
from modfs.files import conditional
from modfs.files.copying.order import INDEX_NAME, SHARD_NAME, notice_name, shard_name
from modfs.files.location import Location

MAX_ATTEMPTS = 100

_log = logging.getLogger("modfs.checkpoint")

# A repeated request that finds its own first attempt misses.
_LOST_REPLIES = (Unavailable, *conditional.MISSES)
# After these, no request is still on its way to the store.
_REFUSALS = (AlreadyExists, FailedPrecondition, PermissionDenied, ResourceExhausted, Unimplemented)


def new_save_id() -> str:
    return secrets.token_hex(16)


def new_alias(save_id: str) -> str:
    """Return another id for a save, by which `is_same_save` knows it."""
    return save_id[:16] + new_save_id()[16:]


def is_same_save(save_id: str | None, other: str | None) -> bool:
    return bool(save_id and other and save_id[:16] == other[:16])


class FencedSave(NamedTuple):
    """What a manager adds to the save of a step."""

    save_id: str
    stamp: Stamp
    check_fence: Callable[[], None]
    """Raises unless the manager is still the run's writer."""


class _OldIndex(NamedTuple):
    """The index that a save sets out to replace."""

    entry: Entry | None = None
    """Its stat was taken before its bytes were read, so they are never the older of the two."""
    data: bytes | None = None
    shards: Sequence[str] | None = ()
    """None if it is damaged."""


class Transaction:
    """One save to one directory. Leaving its block uncommitted deletes the shards it named."""

    def __init__(
        self, directory: Location, *, overwrite: bool, fenced: FencedSave | None = None
    ) -> None:
        self.directory = directory
        self.save_id = fenced.save_id if fenced else new_save_id()
        self.stamp = fenced.stamp if fenced else None
        self._fenced = fenced
        self._overwrite = overwrite
        self._index = directory.child(INDEX_NAME)
        self._names: list[str] = []
        self._shards: Sequence[Shard] = ()
        self._may_have_committed = False
        self._old = _OldIndex()

    def __enter__(self) -> Self:
        self.prepare()
        self._heartbeat = Heartbeat(self.directory.child(notice_name(self.save_id, "writing")))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # An unreachable store would make each deletion wait out its retries.
        is_reachable = not isinstance(error, Unavailable)
        self._heartbeat.stop(wait=is_reachable)
        if is_reachable and not self._may_have_committed:
            self.discard(self._names)

    def prepare(self) -> None:
        """Make the directory, or refuse one that a checkpoint must not be saved to."""
        self.directory.require(Capability.WRITE)
        stat = self.directory.stat_if_any()
        if stat and not stat.is_dir:
            raise NotADirectory("a checkpoint is a directory, not a file", self.directory.uri)
        if stat and (trouble := self._find_trouble(self._check_replaceable())):
            raise trouble
        if not self._overwrite:
            self.directory.require(Capability.EXCLUSIVE_CREATE)
        self.directory.prepare_dir(durable=True)

    def name_shards(self, count: int) -> list[str]:
        self._names = [shard_name(self.save_id, number, count) for number in range(count)]
        return self._names

    def discard(self, names: Iterable[str]) -> None:
        """Delete, as far as the store allows, shards that will never be committed."""
        with suppress(Error):
            delete_all(self.directory, names)

    def check(self, shards: Sequence[Shard]) -> None:
        """See that the shards are there, and that nobody has made the directory unfit for them.

        All that is seen here is seen after the version that the commit will replace. So whoever
        changes it later, a new writer of the run or `gc`, either is seen or makes the commit miss.
        """
        self._shards = shards
        for _ in range(MAX_ATTEMPTS):
            before, entries = self._old.entry, self._check_replaceable()
            if self._old.entry == before or not self._is_conditional():
                break
        trouble = self._find_trouble(entries)
        self._check_fence()  # Last, since a takeover is the cause of whatever else it brings.
        if trouble:
            raise trouble

    def commit(self, data: bytes) -> None:
        """Publish an index whose shards were checked, then delete what it made obsolete."""
        has_won = self._publish(data)
        self._heartbeat.stop()
        entries = self._confirm() if has_won else None
        _log.info("committed save %s at %s", self.save_id, self.directory.uri)
        own = {shard.name for shard in self._shards}  # An upload may replace its own first attempt.
        known = own.union(self._old.shards or ())
        try:
            delete_all(self.directory, known - own if has_won else known)
            if has_won and self._old.shards is not None:
                listed = (entries or self._list()).values()
                collect_garbage(self.directory, entries=[e for e in listed if e.name not in known])
        except Error as error:
            warn(f"the checkpoint is saved, but old files were left: {error}")

    def _publish(self, data: bytes) -> bool:
        """Commit durably. Return False if a rival's save has come to stand after this one."""
        for _ in range(MAX_ATTEMPTS):
            self._may_have_committed = True
            try:
                conditional.replace(
                    self._index, self._old.entry, data, strictly=not self._overwrite
                )
                return True
            except Error as error:
                has_won = self._outcome_of(error)
            if has_won is not None:
                self.directory.sync_dir()  # Whoever wrote the index may not have got that far.
                return has_won
            self.check(self._shards)
        raise Changed(f"the index changed during each of {MAX_ATTEMPTS} commits", self._index.uri)

    def _outcome_of(self, error: Error) -> bool | None:
        """Say what came of a commit that raised: as `_publish` does, or None to try it again."""
        try:
            data = index.read(self._index)
        except Error:
            raise self._in_doubt(error) from error.__cause__
        current = self._parsed(data)
        if current and current.save_id == self.save_id:
            if isinstance(error, _LOST_REPLIES):
                return True
            raise self._in_doubt(error)  # An index that can be seen need not be durable.
        is_miss = isinstance(error, conditional.MISSES)
        cannot_land = is_miss or (isinstance(error, Unavailable) and self._is_conditional())
        is_replaced = not index.are_alike(data, self._old.data)
        if cannot_land and current and is_replaced and self._yields_to(current):
            return False
        if not isinstance(error, _REFUSALS):
            raise self._in_doubt(error)
        self._may_have_committed = False
        if not is_miss:
            raise error
        return None

    def _yields_to(self, rival: Index) -> bool:
        """Whether to count this save as made just before a rival's, which has replaced it.

        That may be the very truth, after a lost reply, and then the rival is deleting these shards.
        But a run's writer never yields to a job that it replaced, which cannot overwrite it.
        """
        return self._overwrite and not (self._fenced and rival.stamp)

    def _confirm(self) -> dict[str, Entry] | None:
        """Take back a commit that `gc` had no means to stop. Return the listing, if it took one."""
        if self._is_conditional() and self._index.has(Capability.CONDITIONAL_WRITE):
            return None
        try:
            trouble = self._find_trouble(entries := self._list())
            if not trouble:
                return entries
            seen = conditional.with_stat(self.directory, Entry(INDEX_NAME, is_dir=False))
            current = self._parsed(index.read(self._index))
            if not current or current.save_id != self.save_id:
                return entries  # A later writer has deleted the shards, as it should.
            if self._old.data is None:
                conditional.delete(self._index, seen)
            else:
                conditional.replace(self._index, seen, self._old.data)
            self.directory.sync_dir()
        except Error as error:
            raise self._in_doubt(error) from error.__cause__
        self._may_have_committed = False
        self._check_fence()
        raise trouble

    def _check_fence(self) -> None:
        if self._fenced:
            self._fenced.check_fence()

    def _is_conditional(self) -> bool:
        entry = self._old.entry
        return bool(entry and entry.stat) and self._index.has(Capability.CONDITIONAL_REPLACE)

    def _parsed(self, data: bytes | None) -> Index | None:
        with suppress(DataLoss, Unimplemented):
            if data and (parsed := Index(data, self._index.uri)).is_ours:
                return parsed
        return None

    def _in_doubt(self, error: Error) -> Error:
        error.add_note("The save may or may not have committed. Nothing was deleted.")
        return error

    def _list(self) -> dict[str, Entry]:
        try:
            return {entry.name: entry for entry in self.directory.list_dir()}
        except NotFound:
            return {}

    def _find_trouble(self, entries: dict[str, Entry]) -> Error | None:
        if notice_name(self.save_id, "abandoned") in entries:
            message = "gc took this save for dead, as it had stalled; give gc a greater min_age"
            return FailedPrecondition(message, self.directory.uri)
        for name, size, *_ in self._shards:
            entry = entries.get(name, Entry(name, is_dir=False))
            stat = conditional.with_stat(self.directory, entry).stat
            if stat is None or stat.size != size:
                found = "cannot find it" if stat is None else f"finds {stat.size} bytes"
                return FailedPrecondition(
                    f"{name} was written with {size} bytes, but the process that commits {found}; "
                    "it was deleted, or its writers have separate disks: they must share one store",
                    self.directory.uri,
                )
        return None

    def _check_replaceable(self) -> dict[str, Entry]:
        entries = self._list()
        if SINGLE_NAME in entries:
            raise self._foreign(SINGLE_NAME)
        listed = entries.get(INDEX_NAME)
        entry = listed and conditional.with_stat(self.directory, listed)
        data = index.read(self._index)
        if data is None or data == self._old.data:
            self._old = _OldIndex(entry, data, self._old.shards if data else ())
            return entries
        self._old = _OldIndex(entry, data, self._shards_named_by(data, set(entries)))
        if not self._overwrite:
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
