"""One pass over a tree: the order that every way to copy keeps.

Claims go first, then new records, then all content side by side. Last, each directory commits with
its index and its marks, and a run's steps do so one after another.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from posixpath import basename, dirname, join, splitext

from modfs.abi import Capability
from modfs.errors import Changed, FailedPrecondition, NotFound
from modfs.files.copying.carrier import Carrier, CopyCall
from modfs.files.copying.checkpoints import Checkpoints
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.listings import Destination, Tree, lineage
from modfs.files.copying.one import check_unchanged, copy_file, link_at
from modfs.files.copying.order import (
    COPY_ORDER,
    INDEX_NAME,
    Role,
    in_order,
    in_sequences,
    mark_name,
    notice_name,
    run_of,
    runs_among,
    step_number,
)
from modfs.files.copying.removal import delete_files
from modfs.files.copying.steps import CommittedStep
from modfs.files.copying.twins import find_twins
from modfs.files.location import Location
from modfs.threads import map_in_threads

STAND_IN = re.compile(r".*\.modfs-sync-[0-9a-f]{16}\.[^./]*", re.DOTALL)


def linked(directory: Location) -> FailedPrecondition:
    reason = "is a link, and writing a checkpoint through it would change another directory"
    return FailedPrecondition(f"{reason}; delete the link, or name its target", directory.uri)


class TreeCopy:
    """Copies all that it safely can, and leaves the reasons for the rest in the tree's trouble.

    Before `run`, have `target` list at least `guarded_directories`.
    """

    def __init__(self, call: CopyCall, tree: Tree, target: Destination) -> None:
        self._call, self._tree, self._target = call, tree, target
        self._threads = max(tree.root.fs.concurrency, target.root.fs.concurrency)
        self.held = Checkpoints(tree, self._threads)
        self.carrier = Carrier(call, tree, target, self.held)
        self.guarded_directories = set(map(dirname, self.held.guarded))
        self._spoilt: set[str] = set()
        self._old_marks: dict[str, list[str]] = {}

    def run(self) -> None:
        call, tree, target, held = self._call, self._tree, self._target, self.held
        root = target.root
        if target.stat and held.guarded and step_number(root.name) is not None and link_at(root):
            raise linked(root)
        held.compare_with(target, strict=call.syncing, moving=call.moving)
        self._make_directories()
        # Shards that would be overwritten while an index names them must change all at once.
        in_use = {
            shard
            for name, old in held.old.items()
            if name in held.indexes
            for shard in old.shards & held.indexes[name].shards
            if shard not in held.expected
        }
        # A record speaks for the index beside it, so it waits until that is about to be replaced.
        early = (n for n in held.roles[Role.RECORD] if _index_beside(n) not in target.files)
        # A link keeps its old date, so it waits for the files that show `gc` that the copy lives.
        may_clone = call.syncing and root.has(Capability.CLONE)
        still = {name for name, expected in held.expected.items() if may_clone and expected.origin}
        content = [name for name in held.roles[Role.CONTENT] if name not in in_use]
        with self.carrier.meter:
            tree.each(self._put_sealed, self._fit(held.roles[Role.CLAIM]), self._threads)
            tree.each(self._put_sealed, self._fit(early), self._threads)
            tree.each(self.carrier.bring, self._fit({*content} - still), self._threads)
            self._bring_still(self._fit(still.intersection(content)))
            self._commit_all()

    def _bring_still(self, names: list[str]) -> None:
        """Bring the shards that incremental saves share. Each origin crosses at most once."""
        carrier, target = self.carrier, self._target
        keys = {name: (run_of(name), self.held.expected[name].origin) for name in sorted(names)}
        committed = (dirname(name) for name in target.files if basename(name) == INDEX_NAME)
        wanted = {run for name, (run, _) in keys.items() if name not in target.files}
        for run, steps in runs_among(committed if wanted else ()).items():
            newest = max(steps)
            # If the source has two steps, it has kept them apart itself.
            sources = {dirname(name) for name in names if run_of(name) == run}
            is_apart = not (self._call.delete or len(sources) > 1 or steps[newest] in sources)
            if run in wanted:
                directory = target.root.child(run) if run else target.root
                found = find_twins(directory, steps, newest if is_apart else None)
                carrier.twins.update(((run, origin), twin) for origin, twin in found.items())
        firsts = {key: name for name, key in keys.items()}
        self._tree.each(carrier.bring, firsts.values(), self._threads)
        arrived = {key: name for key, name in firsts.items() if name in carrier.settled}
        carrier.twins.update((key, target.root.child(name)) for key, name in arrived.items())
        self._tree.each(carrier.bring, keys.keys() - firsts.values(), self._threads)

    def _fit(self, names: Iterable[str]) -> list[str]:
        withheld, trouble, is_blocked = (
            self.held.withheld,
            self._tree.trouble,
            self._target.is_blocked,
        )
        return [n for n in names if not (n in withheld or n in trouble or is_blocked(n))]

    def _make_directories(self) -> None:
        call, tree, target = self._call, self._tree, self._target
        if call.dry_run:
            return
        needed = {"", *tree.directories}
        durable: set[str] = set()
        if target.root.has(Capability.IMPLICIT_DIRECTORIES):
            needed -= {*map(dirname, [*tree.directories, *tree.files]), *target.directories}
        else:
            # One that an interrupted copy made may be there, and yet not be durable.
            new = (d for d in self.guarded_directories if join(d, INDEX_NAME) not in target.files)
            durable = {name for directory in new for name in ("", *lineage(directory))}
            needed -= set() if call.durable else target.directories - durable

        def make(name: str) -> None:
            directory = target.root.child(name) if name else target.root
            directory.create_dirs(durable=call.durable or name in durable, is_copy=bool(name))

        if "" in needed:
            make("")
        tree.each(make, (n for n in needed if n and not target.is_blocked(n)), self._threads)

    def _put_sealed(self, name: str) -> None:
        old = None
        with suppress(NotFound):
            if self._target.seen(name) and self._call.syncing:
                old = self._target.root.child(name).read_bytes()
        self.carrier.put(name, self.held.sealed[name].data, old)

    # Committing.

    def _commit_all(self) -> None:
        held, settled = self.held, self.carrier.settled
        self._spoilt = set(map(dirname, self._tree.trouble))
        for name in in_order(self._target.files if held.guarded else (), COPY_ORDER)[Role.MARK]:
            self._old_marks.setdefault(dirname(name), []).append(name)
        unclaimed = {dirname(dirname(n)) for n in held.roles[Role.CLAIM] if n not in settled}
        sequences = in_sequences({*held.members, *held.unread})
        ready = [sequence for sequence in sequences if dirname(sequence[0]) not in unclaimed]
        map_in_threads(self._commit_in_turn, ready, self._threads)

    def _commit_in_turn(self, sequence: list[str]) -> None:
        """Commit directories one by one, but none that a step which stayed behind makes void."""
        behind: list[CommittedStep] = []
        for directory in sequence:
            step = self.held.step(directory)
            is_void = step is not None and any(lower.voids(step) for lower in behind)
            if not is_void and self._commit(directory):
                continue
            if directory in self.held.unread:
                return  # It may have rewound any of the rest.
            if step:
                behind.append(step)

    def _commit(self, directory: str) -> bool:
        """Publish a directory's indexes, and return whether it has all that the source has."""
        tree, held, settled = self._tree, self.held, self.carrier.settled
        members = in_order(held.members.get(directory, ()), COPY_ORDER)
        # A backup must go on beside a file that always fails, so in a sync only shards count.
        if self._target.is_blocked(directory) or (
            directory in self._spoilt and not self._call.syncing
        ):
            return False
        indexes = [held.indexes[name] for name in members[Role.INDEX] if self._is_ready(name)]
        ready = {index.name: index for index in indexes}
        name = join(directory, INDEX_NAME)
        is_due = name in ready or held.is_left_out(name)
        if is_due:
            tree.each(self._put_sealed, self._fit({*members[Role.RECORD]} - settled), 1)
            if not settled.issuperset(members[Role.RECORD]):
                return False
        tree.each(lambda name: self._publish(ready[name]), ready, 1)
        if not settled.issuperset(members[Role.INDEX]):
            return False
        if is_due:
            tree.each(self.carrier.bring, self._fit(members[Role.MARK]), 1)
        if name in ready and (members[Role.RECORD] or ready[name].stamp):
            tree.each(lambda _: self._drop_stale_marks(ready[name]), [name], 1)
        return not any(each in tree.trouble for each in (name, *held.members.get(directory, ())))

    def _is_ready(self, name: str) -> bool:
        index = self.held.indexes.get(name)
        return index is not None and len(self._fit([name, *index.shards])) > len(index.shards)

    def _publish(self, index: HeldIndex) -> None:
        call, tree, carrier, root = self._call, self._tree, self.carrier, self._target.root
        names = sorted(name for name in index.shards if name in tree.files)
        stale = [name for name in names if name not in carrier.settled and carrier.is_due(name)]
        tag = f".modfs-sync-{os.urandom(8).hex()}"
        suffixes = {name: tag + (splitext(name)[1] or ".") for name in stale}
        map_in_threads(lambda name: carrier.copy(name, name + suffixes[name]), stale, self._threads)
        if index.shards and not index.save_id:  # Another tool may have begun to save over them.
            for name in names:
                check_unchanged(*tree.files[name])
            if index.is_replaced():
                raise Changed("the file keeps changing", index.location.uri)
        if index.shards and not call.dry_run and not call.unchanged.isdisjoint(names):
            root.child(index.name).parent.sync_dir()  # Whoever wrote those may have been killed.
        old = self.held.old.get(index.name)
        if not stale or call.dry_run:
            carrier.put(index.name, index.data, old.data if old else None)
            if index.save_id and not old and not call.dry_run:
                self._confirm(index)
        else:
            # An index that names the stand-ins serves while the real names are rewritten.
            carrier.write(index.name, index.with_suffixes(suffixes))
            for name, suffix in suffixes.items():
                stand_in, size = root.child(name + suffix), tree.files[name].stat.size
                link = carrier.link(name)
                copy_file(stand_in, root.child(name), size, True, carrier.pulse, link)
            carrier.write(index.name, index.data)
            delete_files(root, map("".join, suffixes.items()), self._threads)
            carrier.meter.advance(len(index.data))
            carrier.settle(index.name, copied=old is None or old.data != index.data)
        for name in stale:
            carrier.settle(name, copied=True)

    def _confirm(self, index: HeldIndex) -> None:
        """Take back a first index if `gc`, which cannot make it miss, has its shards for dead."""
        copy = self._target.root.child(index.name)
        names = {entry.name for entry in copy.parent.list_dir()}
        is_abandoned = notice_name(index.save_id or "", "abandoned") in names
        if is_abandoned or not names.issuperset(map(basename, index.shards)):
            copy.delete_file()
            self.carrier.settled.discard(index.name)
            raise Changed("gc took the copy for a dead save, as it had stalled", copy.uri)

    def _drop_stale_marks(self, index: HeldIndex) -> None:
        """Delete the marks of the save that was replaced, and of damage that has been mended."""
        own = mark_name(index.save_id or "", "committed")
        marks = self._old_marks.get(dirname(index.name), ())
        stale = [name for name in marks if name not in self._tree.files and basename(name) != own]
        if stale and not self._call.dry_run:
            delete_files(self._target.root, stale, 1)
            self._target.root.child(index.name).parent.sync_dir()
        for name in stale:
            del self._target.files[name]
        self._call.deleted.extend(stale)


def _index_beside(name: str) -> str:
    return join(dirname(name), INDEX_NAME)
