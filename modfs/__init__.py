"""A pluggable filesystem with one tested contract for every storage scheme.

A URI is `scheme://authority/path` or a local path, as a string or a path object. Errors are those
of `modfs.errors`. Each function lists its own, and any that takes a URI may also raise these:

    InvalidArgument: The URI is malformed, or the store cannot hold that name.
    Unimplemented: No plugin serves the scheme, or the store lacks a capability that the call needs.
    NotADirectory: A name on the way is a file, in a store with real directories.
    FailedPrecondition: The plugin failed to load, or cannot go on after a fork.
    PermissionDenied, Unavailable, ResourceExhausted, DataLoss, Internal: The store failed.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from modfs import abi, errors
from modfs.abi import Capability, FileStat
from modfs.errors import Error
from modfs.files.content import map, open, read_bytes, write_bytes
from modfs.files.copying.one import copy, rename
from modfs.files.copying.sync import SyncResult, sync
from modfs.files.copying.trees import copytree, move
from modfs.files.directories import (
    capabilities,
    exists,
    is_dir,
    listdir,
    makedirs,
    mkdir,
    remove,
    rmdir,
    rmtree,
    stat,
    walk,
)
from modfs.files.mounts import configure, flush_caches
from modfs.files.patterns import escape, glob
from modfs.registry.loader import hookimpl
from modfs.registry.plugins import load_plugin, schemes

__version__ = "0.1.0"

__all__ = [
    "Capability",
    "Error",
    "FileStat",
    "SyncResult",
    "abi",
    "capabilities",
    "configure",
    "copy",
    "copytree",
    "errors",
    "escape",
    "exists",
    "flush_caches",
    "glob",
    "hookimpl",
    "is_dir",
    "listdir",
    "load_plugin",
    "makedirs",
    "map",
    "mkdir",
    "move",
    "open",
    "read_bytes",
    "remove",
    "rename",
    "rmdir",
    "rmtree",
    "schemes",
    "stat",
    "sync",
    "walk",
    "write_bytes",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        # These load when first used, since they need NumPy or pickle.
        if name in ("checkpoint", "extend", "runtime"):
            return importlib.import_module(f"modfs.{name}")
        raise AttributeError(f"module 'modfs' has no attribute {name!r}")
