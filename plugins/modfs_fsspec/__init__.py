"""fsspec in both directions.

This module is the plugin that makes fsspec's back ends modfs schemes. `modfs_fsspec.adapter` goes
the other way. Neither it nor fsspec is imported before it is needed.
"""

from __future__ import annotations

from collections.abc import Mapping

import modfs
from modfs.abi import FileSystem

__all__ = ["modfs_fallback_filesystem", "modfs_filesystems", "register"]


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    """Offer `fsspec+PROTOCOL://` to modfs, which calls this hook when it loads the plugin."""
    from modfs_fsspec.bridge.choice import ChosenBridge

    return {"fsspec": ChosenBridge}


@modfs.hookimpl(trylast=True)
def modfs_fallback_filesystem(scheme: str) -> type[FileSystem] | None:
    """Return the class that serves a scheme through fsspec, or None if fsspec lacks it too.

    Args:
        scheme: One that no plugin owns, such as `s3`.

    Raises:
        Unimplemented: It looks like a misspelling of one of fsspec's protocols.
    """
    from modfs_fsspec.bridge.backend import protocols, refuse_near_miss
    from modfs_fsspec.bridge.choice import ChosenBridge

    if scheme in protocols():
        return ChosenBridge
    refuse_near_miss(scheme)
    return None


def register(scheme: str) -> str:
    """Offer a modfs scheme to fsspec in this process, and return its protocol, `modfs+SCHEME`.

    Args:
        scheme: A bare name, such as `"sqlite"`. Registering it again changes nothing.

    Raises:
        InvalidArgument: That is not the name of a scheme.
        Unimplemented: No plugin serves the scheme.
    """
    from modfs_fsspec import adapter

    return adapter.register(scheme)
