"""Deleting files so that, whenever the power fails, what is left does not mislead."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from modfs.abi import Entry
from modfs.errors import NotFound
from modfs.files import conditional
from modfs.files.copying.order import DELETION_ORDER, Role, in_order, in_sequences
from modfs.files.location import Location
from modfs.threads import map_in_threads


def delete_files(root: Location, names: Iterable[str], threads: int) -> None:
    def delete(name: str) -> None:
        with suppress(NotFound):
            root.child(name).delete_file()

    map_in_threads(delete, names, threads)


def delete_in_order(root: Location, files: Mapping[str, Entry]) -> None:
    """Delete files by their relative names. An index that is no longer as seen is `Changed`."""
    roles = in_order(files, DELETION_ORDER)
    content, claims = roles.pop(Role.CONTENT), roles.pop(Role.CLAIM)
    checkpoints: dict[str, list[str]] = defaultdict(list)
    for name in (name for batch in roles.values() for name in batch):
        checkpoints[posixpath.dirname(name)].append(name)
    others: list[str] = []
    for name in content:
        checkpoints.get(posixpath.dirname(name), others).append(name)
    sequences = in_sequences(checkpoints)
    threads = max(root.fs.concurrency // max(len(sequences), 1), 1)

    def clear(sequence: list[str]) -> None:
        for directory in reversed(sequence):
            for role, batch in in_order(checkpoints[directory], DELETION_ORDER).items():
                if role is Role.INDEX:
                    for name in batch:
                        conditional.delete(root.child(name), files[name])
                else:
                    delete_files(root, batch, threads)
                if batch:
                    with suppress(NotFound):
                        (root.child(directory) if directory else root).sync_dir()

    map_in_threads(clear, sequences, root.fs.concurrency)
    delete_files(root, others, root.fs.concurrency)
    delete_files(root, claims, root.fs.concurrency)
