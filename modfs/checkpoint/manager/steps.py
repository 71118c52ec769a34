"""The directories of a run's steps: what each holds, whose it is, and how it is deleted."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from modfs.abi import Entry
from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import SINGLE_NAME, Index
from modfs.checkpoint.manager import record as step_record
from modfs.checkpoint.manager.record import StepRecord
from modfs.checkpoint.saving.commit import Transaction
from modfs.errors import DataLoss, DirectoryNotEmpty, NotFound, Unimplemented
from modfs.files.copying.order import (
    DELETION_ORDER,
    INDEX_NAME,
    MARK_NAME,
    RECORD_NAME,
    STEP_NAME,
    Role,
    committed_ids,
    in_order,
    is_ours,
    mark_name,
    step_name,
)
from modfs.files.location import Location
from modfs.threads import map_in_threads


class Status(enum.Enum):
    GOOD = enum.auto()
    """Committed, and not known to be damaged."""
    DAMAGED = enum.auto()
    UNFINISHED = enum.auto()
    DISCARDED = enum.auto()
    """A later save set out to delete it, and was interrupted."""


@dataclass
class Step:
    number: int
    names: frozenset[str]
    status: Status = Status.UNFINISHED
    owned: bool = False
    """Whether a manager wrote it, so that a manager may delete it."""
    save_id: str | None = None
    metric: float | None = None
    metric_lost: bool = False
    removes: Mapping[int, str | None] = field(default_factory=dict)

    @property
    def has_index(self) -> bool:
        return INDEX_NAME in self.names


class Steps:
    """The steps under one directory. One thread uses it at a time."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self.verdicts: dict[str, bool] = {}
        """For each save id that was read in full, whether it was sound."""
        self._seen: dict[int, tuple[Hashable, Step]] = {}

    def directory(self, number: int) -> Location:
        return self._root.remounted().child(step_name(number))

    def survey(self) -> list[Step]:
        """Describe every step, in rising order, without reading any shard."""
        root = self._root.remounted()
        try:
            entries = root.list_dir()
        except NotFound:
            # A run that has not begun has no directory, but it does have its bucket.
            Location(root.mount, "/", root.uri).stat()
            return []
        links = {
            int(match[1]): entry.is_link
            for entry in entries
            if entry.is_dir and (match := STEP_NAME.fullmatch(entry.name))
        }
        steps = map_in_threads(self.examine, sorted(links), root.fs.concurrency)
        self._seen = {number: seen for number, seen in self._seen.items() if number in links}
        by_number = {step.number: step for step in steps}
        for step in steps:
            step.owned &= not links[step.number]
            for number, save_id in step.removes.items():
                if (other := by_number.get(number)) and not links[number]:
                    _note_removal(other, save_id, rewound=number > step.number)
        return steps

    def examine(self, number: int) -> Step:
        """Describe one step. Its index is read again only if its files have changed."""
        directory = self.directory(number)
        try:
            entries = {entry.name: entry for entry in directory.list_dir() if not entry.is_dir}
            version = frozenset(_version(directory, entry) for entry in entries.values())
            if number not in self._seen or self._seen[number][0] != version:
                sizes = {name: size for name, size, *_ in version}
                self._seen[number] = version, _describe(directory, number, sizes)
        except NotFound:
            return Step(number, frozenset())  # It was deleted meanwhile.
        step = replace(self._seen[number][1])
        if step.status is Status.GOOD and step.save_id:
            is_marked = mark_name(step.save_id, "damaged") in step.names
            if not self.verdicts.get(step.save_id, not is_marked):
                step.status = Status.DAMAGED
        return step

    def write_record(self, record: StepRecord, old: Step | None) -> None:
        """Write a step's record, unless a save to its directory would be refused."""
        directory = self.directory(record.step)
        with Transaction(directory, overwrite=True):
            pass
        for save_id in committed_ids(old.names if old else ()):
            _delete(directory.child(mark_name(save_id, "committed")))
        step_record.write(directory, record)

    def mark(self, step: Step) -> None:
        """Store what is known of a step, so that it is still known after a restart."""
        if not (step.owned and step.save_id and step.has_index):
            return
        wanted = {mark_name(step.save_id, "committed")}
        if step.status is Status.DAMAGED:
            wanted.add(mark_name(step.save_id, "damaged"))
        directory = self.directory(step.number)
        for name in wanted - step.names:
            directory.child(name).write_bytes(b"", durable=True)
        for name in filter(MARK_NAME.fullmatch, step.names - wanted):
            _delete(directory.child(name))

    def remove(self, step: Step) -> None:
        """Delete a manager's own files, and the directory unless it holds others."""
        directory = self.directory(step.number)
        names = [name for name in step.names if is_ours(name)]
        for role, batch in in_order(names, DELETION_ORDER).items():
            if role is Role.RECORD:  # Staging too is known to be ours only while that is there.
                with suppress(NotFound):
                    directory.sweep(0)
            map_in_threads(_delete, map(directory.child, batch), directory.fs.concurrency)
        with suppress(NotFound, DirectoryNotEmpty):
            directory.delete_dir()


def _version(directory: Location, entry: Entry) -> tuple[str, int, int, Hashable]:
    stat = entry.stat or directory.child(entry.name).stat_if_any()
    if stat is None:  # A link to nothing.
        return entry.name, -1, 0, None
    return entry.name, stat.size, stat.mtime_ns, stat.version


def _describe(directory: Location, number: int, sizes: Mapping[str, int]) -> Step:
    step = Step(number, frozenset(sizes))
    committed_id = min(committed_ids(sizes), default=None)
    record = None
    try:
        if RECORD_NAME in sizes:
            try:
                record = step_record.read(directory)
            except (DataLoss, NotFound):
                step.metric_lost = True
            step.owned = record is None or record.step == number  # Else it is somebody's copy.
        is_foreign = SINGLE_NAME in sizes or not _read_index(directory, step, sizes)
    except Unimplemented:  # A newer format. Loading says so.
        is_foreign = True
    if is_foreign:
        return Step(number, step.names, Status.GOOD)

    if step.save_id is None and committed_id:
        step.status, step.save_id = Status.DAMAGED, committed_id
    elif committed_id not in (None, step.save_id):
        step.owned = False  # Someone has saved over the manager's checkpoint.
    if record and step.owned and step.save_id:
        if step.save_id == record.old_save_id:
            step.metric = record.old_metric
        else:
            step.metric, step.removes = record.metric, record.removes
    return step


def _read_index(directory: Location, step: Step, sizes: Mapping[str, int]) -> bool:
    """Fill in what the index says, and return False if it is another tool's."""
    if not step.has_index:
        return True
    step.status = Status.DAMAGED
    location = directory.child(INDEX_NAME)
    with suppress(DataLoss):
        parsed = Index(index.read(location) or b"", location.uri)
        if not parsed.is_ours:
            return False
        step.save_id = parsed.save_id
        if all(sizes.get(shard.name) == shard.size for shard in parsed.shards()):
            step.status = Status.GOOD
    return True


def _note_removal(step: Step, save_id: str | None, *, rewound: bool) -> None:
    """Recognize what is left of a step that another's record says to delete."""
    is_named = step.owned and step.save_id == save_id
    is_husk = step.owned and step.status is Status.UNFINISHED and not rewound
    is_bare = step.names <= {RECORD_NAME} and (step.owned or not step.names)
    # An older step that is still whole stays on offer, in case the newer one proves damaged.
    if is_husk or is_bare or (is_named and (rewound or not step.has_index)):
        step.status, step.owned = Status.DISCARDED, True


def _delete(location: Location) -> None:
    with suppress(NotFound):
        location.delete_file()
