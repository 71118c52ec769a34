"""A writer that is killed inside the plugin, between two steps that should be one."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import MIB, OLD, has, numbered
from modfs_conformance.checks.stores._killing import import_plugin_for, is_killed
from modfs_conformance.checks.stores._trees import digest, files_in
from modfs_conformance.children import die, elsewhere
from modfs_conformance.declare import needs, patience

_NEW = numbered(0, 2 * MIB + 5)
_MOST_KILLS = 40
_SECONDS = 10


def _replace(top: str, fatal_step: int | None, record: Path) -> None:
    """Replace a file, and die at one call of a built-in function. Or else record their number."""
    modfs.write_bytes(f"{top}/file", OLD, parents=True, durable=True)
    place, steps = locate(f"{top}/file"), 0

    def count(frame: object, event: str, argument: object) -> None:
        nonlocal steps
        if event == "c_call":
            if steps == fatal_step:
                die()
            steps += 1

    sys.setprofile(count)
    place.write_bytes(_NEW, durable=True)
    sys.setprofile(None)
    record.write_text(str(steps))


def _kill_throughout(root: str, record: Path, is_fork_safe: bool) -> bool:
    """Return whether there was time for every kill."""
    if is_fork_safe:
        import_plugin_for(root)
    is_killed(partial(_replace, f"{root}/spared", None, record), "the write")
    steps, deadline = int(record.read_text()), time.monotonic() + _SECONDS
    # From the end, where the commit is, in case time runs out.
    for step in range(steps - 1, -1, -max(1, -(-steps // _MOST_KILLS))):
        if time.monotonic() > deadline:
            return False
        is_killed(partial(_replace, f"{root}/{step}", step, record), "the write")
    return True


@needs(Capability.ATOMIC_REPLACE | Capability.CROSS_PROCESS)
@pytest.mark.modfs_safety
@patience(5)
def test_kill_inside_a_write_leaves_old_or_new(
    root: str, scratch: Path, caveat: Callable[[str], None]
) -> None:
    """Wherever in the plugin's own code a writer is killed, the file is the old or the new."""
    if not elsewhere(_kill_throughout, root, scratch / "steps", has(root, Capability.FORK_SAFE)):
        caveat("the store was too slow for a writer to be killed in the early part of a write")
    for step in modfs.listdir(root):
        found = files_in(f"{root}/{step}")
        assert found in ({"file": OLD}, {"file": digest(_NEW)}), f"after a kill at step {step}"
        modfs.write_bytes(f"{root}/{step}/file", b"")  # No lock of the dead writer is in the way.
