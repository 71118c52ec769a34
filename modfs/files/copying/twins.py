"""Sparing the copy of a shard whose destination has its *twin*: a shard of the same origin."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from modfs.abi import Capability
from modfs.errors import Error
from modfs.files.copying import shards
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.order import INDEX_NAME, step_name
from modfs.files.copying.shards import Expected
from modfs.files.location import Location
from modfs.files.tuning import is_remote

DONOR_STEPS = 3
"""How many of a run's newest steps are searched for a shard to clone."""


def find_twins(run: Location, steps: Iterable[int], neighbour: int | None) -> dict[str, Location]:
    """Return the shards of a run's newest steps, by origin.

    `neighbour` is the step that will stand just below the new one. On a disk the two must share no
    file, so that one bad block leaves one of them whole. A copy on a server shares nothing.
    """
    if not run.has(Capability.CLONE):
        return {}
    found = {number: _by_origin(run, number) for number in sorted(steps)[-DONOR_STEPS:]}
    twins = {origin: twin for each in found.values() for origin, twin in each.items()}
    if neighbour is None or is_remote(run):
        return twins
    shared = found[neighbour] if neighbour in found else _by_origin(run, neighbour)
    return {origin: twin for origin, twin in twins.items() if origin not in shared}


def clone_twin(
    twin: Location, source: Location, copy: Location, expected: Expected, pulse: Callable[[], None]
) -> bool:
    """Make a shard's copy from its twin. If this returns False, it must be copied after all."""
    try:
        copy.clone_from(twin)
        stat = copy.stat()
    except Error:
        return False
    if shards.is_sound_copy((source, source.stat()), (copy, stat), expected, pulse):
        return True
    copy.delete_file()
    return False


def _by_origin(run: Location, number: int) -> dict[str, Location]:
    directory = run.child(step_name(number))
    with suppress(Error):
        expected = HeldIndex(directory, INDEX_NAME).expected
        return {e.origin: directory.child(name) for name, e in expected.items() if e.origin}
    return {}
