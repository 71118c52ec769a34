"""Keeping the ABI's later members from the classes that were written without them.

Such a class may come by `CONDITIONAL_WRITE` or `CLONE` unawares: from its base, from a filesystem
that it wraps, or through `~`. Its overrides would drop the condition, an inherited `clone`,
`delete_version` or `sync_dir` would go around them, and a member of its own with such a name means
something else. `~` also brings every difference at once, which no store has.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

from modfs.abi import Capability, FileSystem
from modfs.caller import warn
from modfs.registry.capabilities import DIFFERENCES

_REVISED = {"delete_version": Capability.CONDITIONAL_WRITE, "clone": Capability.CLONE}


def is_revised(subject: FileSystem | type[FileSystem]) -> bool:
    """Whether some class says `abi_revision = 2`, and nothing below it changes how it works."""
    cls = subject if isinstance(subject, type) else type(subject)
    below = [] if subject is cls else list(vars(subject))
    for base in cls.__mro__:
        if "abi_revision" in vars(base):
            revision = vars(base)["abi_revision"]
            is_later = isinstance(revision, int) and revision >= 2
            return is_later and (base is cls or not _departs(subject, below, base))
        below += vars(base)
    return False


def usable_capabilities(subject: FileSystem | type[FileSystem]) -> Capability:
    """Return the capabilities that a class or an instance declares knowingly."""
    declared = subject.capabilities
    if DIFFERENCES in declared:
        declared &= ~DIFFERENCES
    return declared if is_revised(subject) else declared & ~reduce(or_, _REVISED.values())


def narrow(fs: FileSystem) -> None:
    """Take from an instance what it declares unawares."""
    usable = usable_capabilities(fs)
    if not (unusable := fs.capabilities & ~usable):
        return
    vars(fs)["capabilities"] = usable
    for method, capability in _REVISED.items():
        if unusable & capability and {"capabilities", method} <= vars(type(fs)).keys():
            warn(
                f"{type(fs).__name__} does not say `abi_revision = 2`, so its {method} and "
                f"{capability.name} are not used"
            )


def _departs(subject: FileSystem | type[FileSystem], names: Iterable[str], base: Any) -> bool:
    """Whether `subject`, which adds these names to `base`, may not behave as that does."""
    # Whoever takes a capability away knows of a weakness, which may well defeat a condition too.
    if base.capabilities & ~subject.capabilities & ~DIFFERENCES:
        return True
    public = {name for name in names if name[0] != "_" or name == "__getattribute__"} - {"Options"}
    return any(callable(getattr(base, name, None)) for name in public)
