"""What an author implements."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

NAMES = "outage", "power_cut", "usage", "spare_store", "local_path"


class Probes:
    """Ways to reach a store behind its plugin's back. Override those that you can honestly supply.

    The checks that need any other are reported as not tested. Each method is given the URI of the
    directory that a check works in, and may act on that alone or on the whole store.

    Attributes:
        in_worker: False runs the methods in your own process, where your fixtures and servers are.
            True pickles this object, and runs them in the process that runs the plugin.
        untested: What these probes cannot show, such as "a disk that lies about its cache". The
            report lists each.
    """

    in_worker: bool = False
    untested: Sequence[str] = ()

    def outage(self, directory: str) -> AbstractContextManager[object]:
        """Make the back end fail or stall for the length of a block, and lose nothing by it.

        Args:
            directory: Where the check works. It exists, and is writable.
        """
        raise NotImplementedError

    def power_cut(self, directory: str) -> AbstractContextManager[object]:
        """Let a block write, and at its end restart the store with only what it had made durable.

        Args:
            directory: Where the check works. It is empty as the block starts, and may be assumed
                to survive.
        """
        raise NotImplementedError

    def usage(self, directory: str) -> int:
        """Return the bytes that the back end holds, with staging and unfinished uploads.

        Only differences count. Leave out space that is free for the store to use again.

        Args:
            directory: Where the check works.
        """
        raise NotImplementedError

    def spare_store(self, directory: str) -> str:
        """Make a new, empty store of the same scheme, and return its URI, such as `mine://new`.

        A check writes and deletes at its very root, and may leave a few small files there.

        Args:
            directory: Where the check works.
        """
        raise NotImplementedError

    def local_path(self, directory: str) -> str:
        """Return where a directory is on this machine, for the checks of links, locks and syncs.

        Supply this only for a plugin that claims all that the contract says of a disk, and makes
        its system calls through `os` and `fcntl`.

        Args:
            directory: Where the check works.
        """
        raise NotImplementedError


def supplied_by(probes: Probes | None) -> frozenset[str]:
    """Return the names of the methods that `probes` overrides."""
    cls = type(probes or Probes())
    return frozenset(name for name in NAMES if getattr(cls, name) is not getattr(Probes, name))
