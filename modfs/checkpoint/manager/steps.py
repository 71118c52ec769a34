"""One step's directory: what it holds, whose it is, and how it is marked and deleted."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from modfs.abi import Entry
from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import SINGLE_NAME, Index, Stamp
from modfs.checkpoint.manager import sealed
from modfs.checkpoint.saving.leftovers import delete_all
from modfs.errors import DataLoss, DirectoryNotEmpty, Error, NotFound, Unimplemented
from modfs.files import conditional
from modfs.files.copying.order import (
    DELETION_ORDER,
    INDEX_NAME,
    MARK_NAME,
    RECORD_NAME,
    SHARD_NAME,
    Role,
    committed_ids,
    in_order,
    is_ours,
    mark_name,
    notice_name,
)
from modfs.files.copying.record import Removals, StepRecord, from_text
from modfs.files.location import Location

_NOTHING: Mapping[Any, Any] = {}


class Status(enum.Enum):
    GOOD = enum.auto()
    """Committed, and not known to be damaged."""
    DAMAGED = enum.auto()
    UNFINISHED = enum.auto()
    DISCARDED = enum.auto()
    """A stray, or what is left of a step that a later save set out to delete."""


class Step(NamedTuple):
    number: int
    entries: Mapping[str, Entry] = _NOTHING
    """Its files, whose stats were taken before any was read, and its folders, as `name/`."""
    status: Status = Status.UNFINISHED
    owned: bool = False
    """Whether a manager wrote it, so that a manager may delete it."""
    is_link: bool = False
    save_id: str | None = None
    stamp: Stamp | None = None
    metric: float | None = None
    metric_lost: bool = False
    removes: Removals = _NOTHING
    coming_id: str | None = None
    """Of the save that an unfinished step's record announces."""
    is_marked_damaged: bool = False
    is_stray: bool = False
    """A damaged stray is never resumed from either, but it is kept for salvage."""

    @property
    def has_index(self) -> bool:
        return INDEX_NAME in self.entries

    @property
    def is_committed(self) -> bool:
        return self.status in (Status.GOOD, Status.DAMAGED)

    @property
    def is_unsettled(self) -> bool:
        if self.status is Status.UNFINISHED:
            return not self.entries or any(map(is_ours, self.entries))
        as_marked = self._replace(status=Status.DAMAGED) if self.is_marked_damaged else self
        return bool(as_marked.wrong_marks())

    def wrong_marks(self) -> set[str]:
        """Return the marks that it lacks, and those that it should not have."""
        if not (self.owned and self.save_id and self.has_index and self.is_committed):
            return set()
        wanted = {mark_name(self.save_id, "committed")}
        if self.status is Status.DAMAGED:
            wanted.add(mark_name(self.save_id, "damaged"))
        return wanted.symmetric_difference(filter(MARK_NAME.fullmatch, self.entries))


def examine(directory: Location, known: Step, on_index: Callable[[Index], None]) -> Step:
    """Describe a step without reading any shard, or any file at all if it is still as known."""
    entries = {}
    with suppress(NotFound):
        for entry in directory.list_dir():
            name = f"{entry.name}/" if entry.is_dir else entry.name
            entries[name] = (
                entry._replace(stat=None)
                if entry.is_dir
                else conditional.with_stat(directory, entry)
            )
    if entries == known.entries:
        return known
    step = Step(known.number, entries, is_link=known.is_link)
    try:
        described = None if SINGLE_NAME in entries else _with_index(directory, step, on_index)
        if described:
            return _with_record(directory, described)
    except Unimplemented:  # A newer format. Loading says so.
        pass
    return step._replace(status=Status.GOOD)


def mend_marks(directory: Location, step: Step) -> None:
    """Store what is known of a step, so that it is still known after a restart."""
    wrong = step.wrong_marks()
    for name in sorted(wrong - step.entries.keys()):
        directory.child(name).write_bytes(b"", durable=True)
    delete_all(directory, wrong & step.entries.keys())


def find_staging(directory: Location) -> set[str]:
    """Name what killed writers left unpublished in a step."""
    try:
        return {entry.name for entry in directory.sweep(0, dry_run=True)}
    except NotFound:
        return set()


def remove(directory: Location, step: Step, staging: set[str]) -> None:
    """Delete a manager's own files as they were seen, and the directory unless it holds others.

    Each kind of file is durably gone before the next goes. If the step has been saved again
    meanwhile, this raises `Changed`, and has harmed nothing of that save.
    """
    batches = in_order(filter(is_ours, step.entries), DELETION_ORDER)
    with suppress(NotFound, DirectoryNotEmpty):
        for role, names in batches.items():
            if role is Role.RECORD:  # Staging too is known to be ours only while that is there.
                _delete_staging(directory, staging)
                directory.sync_dir()
            if role not in (Role.INDEX, Role.RECORD):
                delete_all(directory, names)  # These have a save's id in their names.
                continue
            for name in names:
                conditional.delete(directory.child(name), step.entries[name])
            if role is Role.INDEX:
                directory.sync_dir()
        directory.delete_dir()


def _delete_staging(directory: Location, names: set[str]) -> None:
    """By name where the store allows, since a sweep would also take what was begun meanwhile."""
    if names:
        with suppress(Error):
            delete_all(directory, names)
        if any(entry.name in names for entry in directory.sweep(0, dry_run=True)):
            directory.sweep(0)


def _with_index(directory: Location, step: Step, on_index: Callable[[Index], None]) -> Step | None:
    """Add what the index says, or return None if it is another tool's."""
    if not step.has_index:
        return step
    location = directory.child(INDEX_NAME)
    with suppress(DataLoss):
        parsed = Index(index.read(location) or b"", location.uri)
        if not parsed.is_ours:
            return None
        is_marked = mark_name(parsed.save_id, "damaged") in step.entries
        step = step._replace(
            save_id=parsed.save_id, stamp=parsed.stamp, is_marked_damaged=is_marked
        )
        for name, size, *_ in parsed.shards():
            entry = step.entries.get(name, Entry(name, is_dir=False))  # It may be newer than those.
            stat = conditional.with_stat(directory, entry).stat
            if stat is None or stat.size != size:
                break
        else:
            on_index(parsed)
            return step._replace(status=Status.GOOD)
    return step._replace(status=Status.DAMAGED)


def _with_record(directory: Location, step: Step) -> Step:
    """Add whose the step is, and what its record says of the save that is there."""
    record, marked = None, committed_ids(step.entries)
    if RECORD_NAME in step.entries:
        with suppress(DataLoss, NotFound):
            record = sealed.read(directory.child(RECORD_NAME), StepRecord.decode)
    is_known = step.save_id is not None
    if not is_known and marked:
        # Of several marks, the record knows the newest.
        save_id = record.save_id if record and record.save_id in marked else min(marked)
        step = step._replace(status=Status.DAMAGED, save_id=save_id)
    if step.is_link or not _is_a_managers(step, record, marked, is_known):
        return step
    step = step._replace(owned=True)
    if RECORD_NAME not in step.entries:
        return step._replace(status=Status.DISCARDED)
    if record and step.status is Status.UNFINISHED:
        return step._replace(coming_id=record.save_id)
    if record and step.save_id and (said := record.of_save(step.save_id)):
        metric, removes = said
        if not marked and max(removes, default=0) > step.number and _was_collected(step):
            return step._replace(status=Status.DISCARDED)  # It must not void the later steps.
        return step._replace(metric=metric, removes=removes)
    if record and step.stamp:  # The record is of another save, which never committed here.
        return step._replace(metric=from_text(step.stamp.metric))
    return step._replace(metric_lost=step.save_id is not None)


def _was_collected(step: Step) -> bool:
    """Whether `gc` took the shards of a stalled save, which has yet to take back its commit."""
    shards = (SHARD_NAME.fullmatch(name) for name in step.entries)
    return step.status is Status.DAMAGED and (
        notice_name(step.save_id or "", "abandoned") in step.entries
        or not any(shard and shard["save_id"] == step.save_id for shard in shards)
    )


def _is_a_managers(step: Step, record: StepRecord | None, marked: set[str], has_id: bool) -> bool:
    if RECORD_NAME not in step.entries:
        # A job that was replaced can leave an index or marks in a step that was deleted under it.
        is_late_index = bool(step.stamp and step.stamp.step == step.number)
        rest = step.entries.keys() - ({INDEX_NAME} if is_late_index else set())
        is_bare = all(MARK_NAME.fullmatch(name) or not is_ours(name) for name in rest)
        return is_bare and (is_late_index or bool(marked))
    if step.stamp:
        return step.stamp.step == step.number  # Otherwise it is somebody's copy.
    if record and record.step != step.number:
        return False
    if not has_id or step.save_id in marked:
        return True
    if record and record.save_id:  # Its own save would be stamped.
        return step.save_id == record.old_save_id
    return not marked  # Otherwise someone has saved over the manager's checkpoint.
