"""Killing a process at each of many points in turn, in forks of one that has no store open."""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Callable

from modfs import uri as uris
from modfs.registry.plugins import owner_of


def import_plugin_for(uri: str) -> None:
    """Import a plugin once, and not in each fork. Only one with FORK_SAFE is sure to allow that."""
    owner_of(uris.parse(uri)[0])


def is_killed(action: Callable[[], object], what: str) -> bool:
    """Run `action` in a fork, and return whether it died of SIGKILL. It may not fail otherwise."""
    if not (pid := os.fork()):
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), f"{what} failed by itself"
    return status != 0
