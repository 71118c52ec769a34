"""The checkpoints in a source: what each commits, and whether it is fit to be copied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from posixpath import basename, dirname, join

from modfs import caller
from modfs.abi import FileStat
from modfs.errors import Changed, DataLoss, Error, FailedPrecondition, NotFound
from modfs.files.copying import shards
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.listings import Destination, File, Tree
from modfs.files.copying.one import check_unchanged
from modfs.files.copying.order import (
    CLAIMS_NAME,
    COPY_ORDER,
    INDEX_NAME,
    RECORD_NAME,
    STEP_NAME,
    Role,
    claim_name,
    committed_ids,
    in_order,
    is_index,
    is_ours,
    is_weights,
    role_of,
    step_number,
)
from modfs.files.copying.shards import Expected, damaged
from modfs.files.copying.steps import CommittedStep, SealedFile, describe, read_sealed
from modfs.files.location import Location


def parts_among(directory: Location, entries: Mapping[str, FileStat]) -> set[str]:
    """Return those of a directory's names that are parts of a checkpoint or of a run."""
    files = {name for name, stat in entries.items() if not stat.is_dir}
    parts = {name for name in files if is_ours(name) or is_weights(name)}
    for name in filter(is_index, files):
        with suppress(Error):  # Whoever copies it will meet that error again.
            if named := HeldIndex(directory, name).shards:
                parts.update([name], files & named)
    folders = entries.keys() - files
    return parts | {name for name in folders if name == CLAIMS_NAME or STEP_NAME.fullmatch(name)}


class Checkpoints:
    """Reads a tree's indexes and records before anything is copied, and adds to its trouble.

    A later index could name shards that were not copied, so these very bytes are published.
    """

    def __init__(self, tree: Tree, threads: int) -> None:
        self._tree, self._threads = tree, threads
        self.roles = in_order(tree.files, COPY_ORDER)
        self.members: dict[str, list[str]] = defaultdict(list)
        """For each directory that needs committing, the files that their names give a part."""
        weights = filter(is_weights, self.roles[Role.CONTENT])
        for name in *self.roles[Role.RECORD], *weights, *self.roles[Role.MARK]:
            self.members[dirname(name)].append(name)
        self.guarded = {*self.roles[Role.CLAIM], *(n for ns in self.members.values() for n in ns)}
        """The files of checkpoints and runs. They are written durably, and through no link."""
        for name in self.roles[Role.INDEX]:
            self.members[dirname(name)].append(name)
        self.members = dict(self.members)

        self.indexes: dict[str, HeldIndex] = {}
        self.old: dict[str, HeldIndex] = {}
        """The indexes at the destination."""
        self.sealed: dict[str, SealedFile] = {}
        """The records and the claims."""
        self.expected: dict[str, Expected] = {}
        self.withheld: set[str] = set()
        """The files of checkpoints that are known, before any copying, to be unfit."""
        self._missing: dict[str, list[str]] = {}
        tree.each(self._hold_index, self.roles[Role.INDEX], threads)
        tree.each(self._hold_sealed, [*self.roles[Role.RECORD], *self.roles[Role.CLAIM]], threads)
        tree.each(self._check_claimed, self._unlisted_claims(), threads)
        self.unread = {
            dirname(name) if basename(name) in (INDEX_NAME, RECORD_NAME) else name
            for name, error in tree.trouble.items()
            if basename(name) in (INDEX_NAME, RECORD_NAME) or step_number(name) is not None
            if not isinstance(error, DataLoss)
        }
        """The directories of which it is unknown what they make void. A damaged file voids none."""

    def _hold_index(self, name: str) -> None:
        tree, neighbours = self._tree, self.members[dirname(name)]
        among_ours = any(is_ours(basename(other)) and other != name for other in neighbours)
        index = self.indexes[name] = HeldIndex(tree.root, name, among_ours=among_ours)
        if index.shards or index.save_id or index.fault:
            self.guarded.update(index.shards, [name])
        if index.fault:
            tree.trouble[name] = index.fault
            return
        self.expected.update(index.expected)
        for shard in sorted(index.shards):
            if shard in tree.files or shard in tree.trouble or self.is_left_out(shard):
                continue
            location = tree.root.child(shard)
            if stat := location.stat_if_any():  # It is newer than the listing.
                tree.files[shard] = File(location, stat)
                self.roles[Role.CONTENT].append(shard)
            elif index.is_replaced():
                raise Changed("was replaced during the copy", index.location.uri)
            elif index.save_id:
                raise damaged("is missing", location)
            else:
                self._missing.setdefault(name, []).append(shard)

    def _hold_sealed(self, name: str) -> None:
        self.sealed[name] = SealedFile(self._tree.files[name].location)
        if index := self._tree.files.get(join(dirname(name), INDEX_NAME)):
            check_unchanged(*index)  # Or else the two may be of different saves.

    def _unlisted_claims(self) -> set[str]:
        named = {
            join(dirname(dirname(name)), CLAIMS_NAME, claim_name(index.stamp.epoch))
            for name, index in self.indexes.items()
            if index.stamp and step_number(dirname(name)) is not None
        }
        return {name for name in named - self._tree.files.keys() if not self.is_left_out(name)}

    def _check_claimed(self, name: str) -> None:
        location = self._tree.root.child(name)
        if location.stat_if_any():
            self.roles[Role.CLAIM].append(name)
            raise Changed("a writer claimed the run during the copy", location.uri)

    def is_left_out(self, name: str) -> bool:
        return name.partition("/")[0] in self._tree.left_out

    def is_unfinished(self, directory: str) -> bool:
        """Whether a directory lacks an index of ours: it is still to come, or it has gone."""
        name = join(directory, INDEX_NAME)
        return not (
            name in self._tree.files or name in self._tree.trouble or self.is_left_out(name)
        )

    def step(self, directory: str) -> CommittedStep | None:
        """Describe a step that has committed, though it may be damaged."""
        number, index = step_number(directory), self.indexes.get(join(directory, INDEX_NAME))
        save_id = (index and index.save_id) or min(self._committed(directory), default=None)
        if number is None or not (index or save_id):
            return None
        return describe(number, save_id, index, self.sealed.get(join(directory, RECORD_NAME)))

    def _committed(self, directory: str) -> set[str]:
        return committed_ids(map(basename, self.members.get(directory, ())))

    def compare_with(self, target: Destination, *, strict: bool, moving: bool) -> None:
        """Read what would be replaced, and withhold what must not replace it.

        `strict` refuses another tool's index that lacks shards, even if it would replace nothing.
        """
        tree = self._tree

        def hold_old(name: str) -> None:
            if target.seen(name) and not target.is_blocked(name):
                with suppress(NotFound):
                    self.old[name] = HeldIndex(target.root, name)

        names = {*self.indexes, *(join(directory, INDEX_NAME) for directory in self.members)}
        tree.each(hold_old, names, self._threads)
        for old in self.old.values():  # Whatever takes the name of a good shard must be as good.
            self.expected.update({k: v for k, v in old.expected.items() if k not in self.expected})

        sound = self.indexes.keys() - tree.trouble.keys()
        tree.each(lambda name: self._check_index(name, target, strict), sound, self._threads)
        rotten = [name for name, file in self.sealed.items() if not file.is_sound]
        tree.each(lambda name: self._check_rotten(name, target), rotten, 1)
        absent = [join(name, INDEX_NAME) for name in self.members if self.is_unfinished(name)]
        tree.each(lambda name: self._check_not_lost(name, target, moving), absent, self._threads)

        for name in tree.trouble:
            if basename(name) in (INDEX_NAME, RECORD_NAME):
                self.withheld.update(self.guarded.intersection(self.members.get(dirname(name), ())))
            for index in filter(None, [self.indexes.get(name), self.old.get(name)]):
                self.withheld.update(index.shards)

    def _check_index(self, name: str, target: Destination, strict: bool) -> None:
        index, old, uri = self.indexes[name], self.old.get(name), self.indexes[name].location.uri
        replaces = bool(old and old.shards)
        if replaces and not (index.shards or index.save_id):
            raise DataLoss(
                f"names no shards, so it will not replace that in {target.root.uri}", uri
            )
        is_whole_there = bool(old and replaces and all(map(target.seen, sorted(old.shards))))
        if name in self._missing and (strict or is_whole_there):
            raise NotFound(f"names {self._missing[name][0]}, which is missing", uri)
        for shard in filter(self.is_left_out, sorted(index.shards)):
            copy = target.root.child(shard)
            try:
                if index.save_id:
                    shards.verify(copy, index.expected[shard], lambda: None)
                elif replaces:
                    copy.stat()
            except (DataLoss, NotFound) as error:
                message = (
                    f"names {shard}, which is neither among the sources nor sound at the target"
                )
                raise FailedPrecondition(message, uri) from error

    def _check_rotten(self, name: str, target: Destination) -> None:
        """A step loads without its record or its claim, so it is still worth a first copy."""
        location = self._tree.files[name].location
        if (old := read_sealed(target.root.child(name))) and old.is_sound:
            raise damaged("does not match its checksum", location)
        caller.warn(f"{location.uri} does not match its checksum, and is copied as it is")

    def _check_not_lost(self, name: str, target: Destination, moving: bool) -> None:
        """Tell an index that is lost from one that is still to come, or was deleted on purpose."""
        tree, directory, old = self._tree, dirname(name), self.old.get(name)
        is_marks_alone = all(role_of(each) is Role.MARK for each in self.members[directory])
        saves = set() if is_marks_alone else self._committed(directory)
        if old and old.save_id and not old.shards.isdisjoint(tree.files):
            saves.add(old.save_id)
        number = step_number(directory)
        if not saves or any(
            record.named_removals().get(number) in saves
            for other, record in self.sealed.items()
            if number is not None and dirname(dirname(other)) == dirname(directory)
        ):
            return
        if moving and old and saves == {old.save_id}:  # An earlier move stopped while deleting.
            for shard, expected in old.expected.items():
                if shard not in tree.files:
                    shards.verify(target.root.child(shard), expected, lambda: None)
            return
        now, location = Tree(tree.root, tree.only), tree.root.child(name)
        if now.indexes() != tree.indexes() or {*self.members[directory]} - now.files.keys():
            raise Changed("came or went during the copy", location.uri)
        raise damaged("the index is missing, though its save had committed", location)

    def check_header(self, name: str, target: Destination) -> None:
        """Refuse another tool's shard if it is cut short: its header is all there is to go by."""
        if not name.endswith(".safetensors") or is_ours(basename(name)):
            return
        location = self._tree.files[name].location
        verdict = shards.is_whole(location)
        if verdict is False:
            raise damaged("is shorter than its header says", location)
        if verdict is None:  # It may be anything, such as a Git LFS pointer, unless it does harm.
            owners = (old for key, old in self.old.items() if self._names(key, name))
            for rival in sorted(
                {name}.union(*(old.shards for old in owners)) & target.files.keys()
            ):
                with suppress(NotFound):
                    if shards.is_whole(target.root.child(rival)):
                        raise damaged("has no safetensors header", location)

    def _names(self, index: str, shard: str) -> bool:
        return index in self.indexes and shard in self.indexes[index].shards
