"""`UPath` for the `modfs+` protocols. Only those who have universal-pathlib import this."""

from __future__ import annotations

import re
from typing import Any

import fsspec
from upath import UPath
from upath.registry import register_implementation


class ModfsPath(UPath):
    """A path on `modfs+SCHEME://`, with the arguments and the methods of any `UPath`."""

    __slots__ = ()

    @classmethod
    def _transform_init_args(
        cls, args: tuple[Any, ...], protocol: str, storage_options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], str, dict[str, Any]]:
        # UPath takes its rules for paths from the filesystem's class, but only from a loaded one.
        fsspec.get_filesystem_class(protocol)
        # It also cuts each argument's protocol at the "+", then refuses it. So they go without.
        bare = []
        for arg in args:
            if isinstance(arg, ModfsPath) and arg.protocol == protocol and arg.is_absolute():
                storage_options = {**arg.storage_options, **storage_options}
                arg = arg.path
            bare.append(arg.removeprefix(f"{protocol}://") if isinstance(arg, str) else arg)
        return tuple(bare), protocol, storage_options


def register_path(protocol: str) -> None:
    """Make `UPath` take this protocol, if it can parse its name."""
    if re.fullmatch("[a-z0-9+]+", protocol):
        for _ in range(2):  # UPath drops its cached lookups only when an entry is replaced.
            register_implementation(protocol, ModfsPath, clobber=True)
