"""What a library offers for each scheme, and whether that is a plugin at all."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

from modfs.abi import Capability
from modfs.native import ffi
from modfs_c.host import Call, function_of, slot_of
from modfs_c.linking import Refusal

_ABI, _EXTENSION_VERSION = 0, 1
_BITS: dict[str, int] = ffi.typeof("modfs_capability").relements

# Each table, the slots that it must have, and those of the filesystem's that need it.
_TABLES = {
    "filesystem_ops": (("init", "cleanup", "new_random_access_file", "stat", "get_children"), ()),
    "random_access_file_ops": (("cleanup", "read"), ("new_random_access_file",)),
    "writable_file_ops": (
        ("cleanup", "append", "close"),
        ("new_writable_file", "new_appendable_file"),
    ),
    "read_only_memory_region_ops": (
        ("cleanup", "data", "length"),
        ("new_read_only_memory_region_from_file",),
    ),
}
_TOGETHER = ("stat", "stat_file"), ("begin", "commit", "abort")
_WRITING = "new_writable_file", "create_dir", "delete_file", "delete_dir"
# The slots without which a capability cannot be true. Either side of an "or" will do.
_NEEDS = {
    Capability.WRITE: _WRITING,
    Capability.ATOMIC_REPLACE: (*_WRITING, "rename_file or extension.begin"),
    Capability.EXCLUSIVE_CREATE: (*_WRITING, "extension.begin"),
    Capability.APPEND: (*_WRITING, "new_appendable_file"),
    Capability.ATOMIC_RENAME: (*_WRITING, "rename_file"),
    Capability.MEMORY_MAP: ("new_read_only_memory_region_from_file",),
    Capability.CONDITIONAL_REPLACE: (*_WRITING, "extension.stat", "extension.begin"),
    Capability.CONDITIONAL_DELETE: (*_WRITING, "extension.stat", "extension.delete_version"),
}


class Tables(NamedTuple):
    """One scheme's functions, copied out of the library's memory. An empty slot is false."""

    scheme: str
    filesystem: Any
    reader: Any
    writer: Any
    region: Any
    extension: Any
    free: Any

    @property
    def declared(self) -> Capability:
        """What the extension declares. Without one nothing is guaranteed, and writes are tried."""
        if not self.extension.size:
            return Capability(0) if self.lacks(Capability.WRITE) else Capability.WRITE
        names = [name for name, bit in _BITS.items() if bit & self.extension.capabilities]
        found = (Capability[name.removeprefix("MODFS_")] for name in names)
        return functools.reduce(operator.or_, found, Capability(0))

    def lacks(self, capabilities: Capability) -> str | None:
        """Say which slot one of these capabilities needs, if that is empty."""
        if Capability.CLONE in capabilities:
            return "the C ABI has no slot for CLONE"
        filled = {name for name, slot in vars(self.filesystem).items() if slot}
        filled |= {f"extension.{name}" for name, slot in vars(self.extension).items() if slot}
        for capability in capabilities:
            for need in _NEEDS.get(capability, ()):
                if filled.isdisjoint(need.split(" or ")):
                    return f"{capability.name} needs the slot {need}, which is empty"
        return None


def read_tables(library: ctypes.CDLL) -> list[Tables]:
    """Ask a library for its schemes. If any of them is unsound, raise `Refusal`."""
    initialize = _function(library, "TF_InitPlugin", "void(*)(TF_FilesystemPluginInfo*)")
    extend = _function(library, "modfs_get_extension", "modfs_extension*(*)(char*, int)")
    if not initialize:
        raise Refusal('it does not export TF_InitPlugin; in C++, declare that `extern "C"`')
    info = ffi.new("TF_FilesystemPluginInfo*")
    Call().run(initialize, info)
    for hook in "plugin_memory_allocate", "plugin_memory_free":
        if not getattr(info, hook):
            raise Refusal(f"TF_InitPlugin does not set {hook}")
    if not (info.num_schemes and info.ops):
        raise Refusal("TF_InitPlugin offers no scheme")
    offers = [info.ops[number] for number in range(info.num_schemes)]
    with ExitStack() as stack:
        allocated = {getattr(ops, name) for ops in offers for name in ("scheme", *_TABLES)}
        for pointer in filter(None, [info.ops, *allocated]):
            stack.callback(info.plugin_memory_free, pointer)
        found = [_read_scheme(ops, extend, info.plugin_memory_free) for ops in offers]
    ((commonest, count),) = Counter(tables.scheme for tables in found).most_common(1)
    if count > 1:
        raise Refusal(f"it offers {commonest}:// twice")
    return found


def _function(library: ctypes.CDLL, name: str, kind: str) -> Any:
    return function_of(library, name, kind) if hasattr(library, name) else None


def _read_scheme(ops: Any, extend: Any, free: Any) -> Tables:
    if not ops.scheme:
        raise Refusal("one of its schemes is NULL")
    scheme = ffi.string(ops.scheme).decode(errors="backslashreplace")
    try:
        if not ops.filesystem_ops:
            raise Refusal("filesystem_ops is NULL")
        filesystem, reader, writer, region = (_read_table(ops, name) for name in _TABLES)
        extension = Call().run(extend, ops.scheme, _EXTENSION_VERSION) if extend else None
        tables = Tables(
            scheme, filesystem, reader, writer, region, _read_extension(extension), free
        )
        if tables.extension.begin and not filesystem.new_writable_file:
            raise Refusal("extension.begin is set, and new_writable_file is NULL")
        if reason := tables.lacks(tables.declared):
            raise Refusal(reason)
    except Refusal as refusal:
        raise Refusal(f"for {scheme}://, {refusal}") from None
    return tables


def _read_table(ops: Any, name: str) -> Any:
    required, users = _TABLES[name]
    if not (table := getattr(ops, name)):
        for slot in users:
            if getattr(ops.filesystem_ops, slot):
                raise Refusal(f"{slot} is set, and {name} is NULL")
        return None
    if (abi := getattr(ops, f"{name}_abi")) != _ABI:
        raise Refusal(f"{name}_abi is {abi}, and this modfs has ABI {_ABI}")
    slots = _copy(table, getattr(ops, f"{name}_size"), name)
    if missing := [slot for slot in required if not getattr(slots, slot)]:
        raise Refusal(f"{name} lacks the required {', '.join(missing)}")
    return slots


def _read_extension(table: Any) -> SimpleNamespace:
    if not table:
        empty = ffi.new("modfs_extension*")
        return _copy(empty, ffi.sizeof(empty[0]), "")
    slots = _copy(table, table.size, "the extension")
    for group in _TOGETHER:
        if 0 < len(missing := [slot for slot in group if not getattr(slots, slot)]) < len(group):
            raise Refusal(
                f"the extension lacks {', '.join(missing)}; {', '.join(group)} go together"
            )
    if unknown := slots.capabilities & ~sum(_BITS.values()):
        raise Refusal(f"the extension declares capabilities that this modfs lacks: {unknown:#x}")
    return slots


def _copy(table: Any, size: int, name: str) -> SimpleNamespace:
    """Return the slots that `modfs.h` knows. A longer table has others, which are never read."""
    layout = ffi.typeof(table).item
    if size < ffi.sizeof(layout):
        cut = next(n for n, field in layout.fields if field.offset + ffi.sizeof(field.type) > size)
        raise Refusal(
            f"{name} is too short: its size is {size} bytes, not {ffi.sizeof(layout)}, and it ends "
            f"before {cut}; TF_SetFilesystemVersionMetadata sets the sizes of the four tables"
        )
    return SimpleNamespace(**{slot: slot_of(table, slot) for slot, _ in layout.fields})
