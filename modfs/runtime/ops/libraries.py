"""Op libraries: plugins that add rows to the table."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import chain
from types import ModuleType

import pluggy

from modfs.errors import AlreadyExists, InvalidArgument
from modfs.registry.loader import Defect, HookLoader, hookspec
from modfs.runtime.op import OPS, Op


class OpHooks:
    @hookspec
    def modfs_ops(self) -> Iterable[Op] | None:
        """Return the ops that this library adds."""


def _ask(hooks: pluggy.HookRelay) -> dict[str, Op]:
    ops: dict[str, Op] = {}
    for op in chain(*hooks.modfs_ops()):
        if not isinstance(op, Op):
            raise Defect(f"it gave {op!r:.60}, which is not an rt.Op", InvalidArgument)
        if defect := _find_defect(op):
            raise Defect(f"{op!r} {defect}", InvalidArgument)
        if op.name in OPS or op.name in ops:
            raise Defect(f"there is an op named {op.name} already", AlreadyExists)
        ops[op.name] = op
    if not ops:
        raise Defect("it has no ops; return them from a @hookimpl named modfs_ops", InvalidArgument)
    return ops


_loader = HookLoader(OpHooks, _ask, label="the op {}")


def load_library(library: str | os.PathLike[str] | ModuleType) -> list[Op]:
    """Add all of a library's ops, or none, and return them. Loading it again returns the same.

    Args:
        library: The path of a Python file or package, a module's name, or a module. A string is a
            path if it has a slash or ends in `.py`. Its hook `modfs_ops` gives the ops.

    Raises:
        NotFound: There is no such file, package or module.
        FailedPrecondition: Its import or its hook failed.
        InvalidArgument: It gives no ops, or a malformed one, or `library` is none of the things
            above.
        AlreadyExists: There is an op with one of its names already.
    """
    ops = _loader.load(library)
    OPS.update(ops)
    return list(ops.values())


def library_sources() -> list[str]:
    """Return what another process must pass to `load_library`, in order, to have the same ops."""
    return list(_loader.by_hand)


def _find_defect(op: Op) -> str | None:
    if not (isinstance(op.name, str) and op.name.isidentifier()):
        return "needs a name of letters, digits and underscores"
    if not callable(op.kernel or op.expand):
        return "needs a function for its kernel"
    if not callable(op.shape_rule):
        return "needs a function for its shape rule"
    if not (op.gradient is None or callable(op.gradient)):
        return "needs a function, or None, for its gradient"
    if op.composite and not op.expand:
        return "is composite, and so needs an expand"
    if op.stops_gradient and op.expand:
        return "cannot stop a gradient, since a tape sees only the ops of its expand"
    return None
