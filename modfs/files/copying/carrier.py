"""Bringing one file of a tree across, with the care that its part in a checkpoint calls for."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable
from dataclasses import dataclass, field

from modfs.abi import Capability, Entry, FileStat
from modfs.errors import Changed
from modfs.files import conditional
from modfs.files.copying import shards
from modfs.files.copying.checkpoints import Checkpoints
from modfs.files.copying.comparing import are_equal, looks_current
from modfs.files.copying.listings import Destination, Tree
from modfs.files.copying.one import copy_file, is_same, is_upload, write_options
from modfs.files.copying.order import INDEX_NAME, mark_name, run_of
from modfs.files.copying.shards import Expected
from modfs.files.copying.twins import clone_twin
from modfs.files.location import Location
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import is_remote


@dataclass(kw_only=True)
class CopyCall:
    """One call, over all its passes. It says what was done even if the call failed."""

    progress: Progress | None = None
    durable: bool = False
    """Whether plain files are written durably, as a checkpoint's always are."""
    moving: bool = False
    syncing: bool = False
    """Whether to skip the files that are equal."""
    delete: bool = False
    """Whether what the source lacks will go."""
    quick: bool = False
    dry_run: bool = False
    copied: dict[str, int] = field(default_factory=dict)
    """With the bytes that each file took, which for a clone are none."""
    unchanged: set[str] = field(default_factory=set)
    deleted: list[str] = field(default_factory=list)
    versions: dict[str, tuple[Hashable, bool]] = field(default_factory=dict)
    """Of each file that has arrived, and whether it was verified. A later pass skips it."""


class Carrier:
    """The work of one pass on single files. It knows nothing of their order."""

    def __init__(self, call: CopyCall, tree: Tree, target: Destination, held: Checkpoints) -> None:
        self._call, self._tree, self._target, self._held = call, tree, target, held
        self.meter = Meter(call.progress, sum(file.stat.size for file in tree.files.values()))
        self.settled: set[str] = set()
        self.shared: set[str] = set()
        """The files that are their own copies, through a link or a second name."""
        self.twins: dict[tuple[str, str], Location] = {}
        """Shards at the destination that may be cloned, by their run and their origin."""

    def bring(self, name: str) -> None:
        if name in self._held.expected:
            self._bring_shard(name, self._held.expected[name])
        elif self.is_due(name):
            self.copy(name, name)
            self.settle(name, copied=True)
            if self._call.syncing:
                source, before = self._tree.files[name]
                now = source.stat()
                # The copy is the newer, which would deceive a quick run. Growth would not.
                if now.size == before.size and now.version != before.version:
                    raise Changed("the file keeps changing", source.uri)

    def is_due(self, name: str) -> bool:
        """Whether a file that no checksum covers must be copied. If not, this settles it."""
        if not (self._target.stat or name in self._held.guarded):
            return True
        call, (source, stat) = self._call, self._tree.files[name]
        old = self._old_stat(name) if call.syncing else None
        # What an earlier pass copied may have changed meanwhile, so its time says nothing.
        quick = call.quick and name not in call.copied
        if name in self._held.guarded and not (quick and old and looks_current(stat, old)):
            self._held.check_header(name, self._target)
        if old:
            copy = self._target.root.child(name), old
            is_current = are_equal((source, stat), copy, quick, self.pulse)
        else:
            is_current = not call.syncing and (self._has_arrived(name) or self._is_shared(name))
        if is_current:
            self._skip(name)
        return not is_current

    def copy(self, name: str, new_name: str) -> None:
        if not self._call.dry_run:
            source, stat = self._tree.files[name]
            durable = self._call.durable or name in self._held.guarded
            to, link = self._target.root.child(new_name), self.link(new_name)
            copy_file(source, to, stat.size, durable, self.meter.advance, link)

    def put(self, name: str, data: bytes, old: bytes | None) -> None:
        """Publish a small file as it was read. `old` is what the destination holds, if known."""
        if (self._call.syncing and old == data and not self.link(name)) or self._is_shared(name):
            self._skip(name)
            return
        if not self._call.dry_run:
            self.write(name, data)
        self.meter.advance(self._tree.files[name].stat.size)
        self.settle(name, copied=True)

    def write(self, name: str, data: bytes) -> None:
        to = self._target.root.child(name)
        if name not in self._held.guarded:
            to.write_bytes(data, durable=self._call.durable)
            return
        try:
            conditional.replace(to, self._target.seen(name), data)
        except conditional.MISSES as error:
            if to.read_bytes() != data:  # Otherwise a reply was lost, or a like copy came first.
                raise Changed("another writer changed it during the copy", to.uri) from error
            to.parent.sync_dir()
        self._target.files[name] = Entry(name, is_dir=False)

    def link(self, name: str) -> Entry | None:
        """Describe the link that a file must replace, where a plain one would write through it."""
        entry = self._target.files.get(name) if name in self._held.guarded else None
        return self._target.seen(name) if entry and entry.is_link else None

    def settle(self, name: str, *, copied: bool) -> None:
        call, stat = self._call, self._tree.files[name].stat
        self.settled.add(name)
        call.versions[name] = stat.version, name in self._held.expected
        if copied:
            call.unchanged.discard(name)
            call.copied[name] = stat.size
        elif name not in call.copied:
            call.unchanged.add(name)

    def _skip(self, name: str) -> None:
        self.meter.advance(self._tree.files[name].stat.size)
        self.settle(name, copied=False)

    def pulse(self, count: int = 0) -> None:
        """Give the callback its chance to cancel, during work that is not progress."""
        self.meter.advance(0)

    def _old_stat(self, name: str) -> FileStat | None:
        seen = None if self.link(name) else self._target.seen(name)
        return seen.stat if seen else None

    def _has_arrived(self, name: str) -> bool:
        version = self._tree.files[name].stat.version
        if version is None or self._call.versions.get(name) != (
            version,
            name in self._held.expected,
        ):
            return False
        return name not in self._held.guarded or name in self._target.files

    def _is_shared(self, name: str) -> bool:
        if self._call.syncing or not self._target.stat or self.link(name):
            return False
        if not self._call.moving and is_upload(self._tree.root, self._target.root):
            return False
        if is_same(*self._tree.files[name], self._target.root.child(name)):
            self.shared.add(name)
        return name in self.shared

    # Shards that an index of ours describes.

    def _bring_shard(self, name: str, expected: Expected) -> None:
        source, stat = self._tree.files[name]
        if stat.size != expected.size or self._is_shared(name):
            shards.verify(source, expected, self.pulse)
        if name in self.shared or self._has_arrived(name) or self._is_held(name, expected):
            self._skip(name)
            return
        is_cloned = not self._call.dry_run and self._clone_shard(name, expected)
        if not (self._call.dry_run or is_cloned):
            self._copy_shard(name, expected)
        self.settle(name, copied=True)
        if is_cloned:
            self.meter.advance(stat.size)
            self._call.copied[name] = 0

    def _clone_shard(self, name: str, expected: Expected) -> bool:
        if not expected.origin or name in self._target.files:
            return False
        twin = self.twins.get((run_of(name), expected.origin))
        source, copy = self._tree.files[name].location, self._target.root.child(name)
        return twin is not None and clone_twin(twin, source, copy, expected, self.pulse)

    def _is_held(self, name: str, expected: Expected) -> bool:
        """Whether the copy is sound. If it is and its source is not, that is `DataLoss`."""
        old = self._old_stat(name) if self._call.syncing else None
        if not (old and old.size == expected.size):
            return False
        source, stat = self._tree.files[name]
        if self._call.quick and looks_current(stat, old) and self._was_vouched_for(name):
            return True
        copy = self._target.root.child(name), old
        return shards.is_sound_copy((source, stat), copy, expected, self.pulse)

    def _was_vouched_for(self, name: str) -> bool:
        """Whether an earlier copy committed this shard, and no manager has found damage since."""
        directory = posixpath.dirname(name)
        old = self._held.old.get(posixpath.join(directory, INDEX_NAME))
        if not (old and old.save_id and name in old.expected):
            return False
        mark = posixpath.join(directory, mark_name(old.save_id, "damaged"))
        return mark not in self._tree.files and mark not in self._target.files

    def _copy_shard(self, name: str, expected: Expected) -> None:
        source, stat = self._tree.files[name]
        to, link, advance = self._target.root.child(name), self.link(name), self.meter.advance
        is_on_server = source.mount.key[0] == to.mount.key[0] and is_remote(to)
        if is_on_server and stat.checksum and name not in self._target.files:
            # The store may spare us the upload. No index commits this until its checksum agrees.
            shards.verify(source, expected, self.pulse)
            copy_file(source, to, stat.size, True, advance)
            if to.stat().checksum == stat.checksum:
                return
        elif name in self._target.files and not to.has(Capability.ATOMIC_REPLACE):
            shards.verify(source, expected, self.pulse)  # Writing would destroy the old at once.
        shards.copy_verified(
            source, to, expected, write_options(to, stat.size, True, link), advance
        )
