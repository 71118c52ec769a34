"""What a filesystem class must be, for its plugin to load."""

from __future__ import annotations

import dataclasses
from typing import Any

from modfs.abi import ABI_VERSION, Capability, FileSystem
from modfs.registry.capabilities import names
from modfs.registry.revisions import usable_capabilities

_METHODS = {
    Capability.WRITE: ("open_write", "create_dir", "delete_file", "delete_dir"),
    Capability.APPEND: ("open_append",),
    Capability.ATOMIC_RENAME: ("rename",),
    Capability.MEMORY_MAP: ("open_region",),
    Capability.CONDITIONAL_DELETE: ("delete_version",),
    Capability.CLONE: ("clone",),
}
_KINDS_OF_WRITING = (
    Capability.APPEND
    | Capability.ATOMIC_RENAME
    | Capability.ATOMIC_REPLACE
    | Capability.CLONE
    | Capability.CONDITIONAL_WRITE
    | Capability.EXCLUSIVE_CREATE
)


def find_abi_defect(cls: Any, base: type[Any], home: str) -> str | None:
    """Say why a plugin's class does not implement `base`, which the module `home` exports."""
    if not (isinstance(cls, type) and issubclass(cls, base)):
        return f"{cls!r} is not a subclass of {home}.{base.__name__}"
    name = cls.__name__
    if not hasattr(cls, "abi_version"):
        return f"{name} does not say which ABI it implements; add `abi_version = {ABI_VERSION}`"
    if cls.abi_version != ABI_VERSION:
        return (
            f"{name} implements ABI version {cls.abi_version!r}, and this modfs has version "
            f"{ABI_VERSION}; install releases of the two that match"
        )
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        return f"{name} lacks the required {', '.join(missing)}"
    return None


def find_defect(cls: Any) -> str | None:
    """Say why `cls` cannot serve as a filesystem, or return None if it can."""
    if defect := find_abi_defect(cls, FileSystem, "modfs.abi"):
        return defect
    name = cls.__name__
    if not (isinstance(cls.Options, type) and dataclasses.is_dataclass(cls.Options)):
        return f"{name}.Options is not a dataclass"
    if not isinstance(cls.capabilities, Capability):
        return f"{name}.capabilities is not a modfs.abi.Capability"
    usable = usable_capabilities(cls)
    for declared in names(usable):
        capability = Capability[declared]
        methods = [method for part in capability for method in _METHODS.get(part, ())]
        if missing := [m for m in methods if getattr(cls, m) is getattr(FileSystem, m)]:
            return f"{name} declares {declared} and lacks {', '.join(missing)}"
        if capability in _KINDS_OF_WRITING and Capability.WRITE not in usable:
            return f"{name} declares {declared} without WRITE"
    return None
