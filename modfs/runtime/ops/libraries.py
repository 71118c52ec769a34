"""Op libraries: plugins that add rows to the table."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from types import ModuleType

import pluggy

from modfs.errors import AlreadyExists, FailedPrecondition, InvalidArgument
from modfs.registry.hooks import hookspec, import_plugin, plugin_source
from modfs.runtime.op import OPS, Op

_lock = threading.RLock()
_loaded: dict[ModuleType, list[Op]] = {}
_sources: list[str] = []


class OpHooks:
    @hookspec
    def modfs_ops(self) -> Iterable[Op] | None:
        """Return the ops that this library adds."""


def load_library(library: str | os.PathLike[str] | ModuleType) -> list[Op]:
    """Add all of a library's ops, or none, and return them. Loading it again returns the same.

    `library` is a module, its name, or the path of a Python file or package.
    """
    if isinstance(library, ModuleType):
        module, source = library, _source_of(library)
    elif isinstance(library, str | os.PathLike):
        source = plugin_source(library)
        module = import_plugin(source)
    else:
        raise InvalidArgument(f"{library!r} is not a module, a module's name or a path")
    with _lock:
        if module not in _loaded:
            origin = f"op library {source or module.__name__}"
            _loaded[module] = _add(_offered(module, origin), origin)
            if source:
                _sources.append(source)
        return list(_loaded[module])


def library_sources() -> list[str]:
    """Return what another process must pass to `load_library`, in order, to have the same ops."""
    with _lock:
        return list(_sources)


def _source_of(module: ModuleType) -> str | None:
    """Return None for a module that has no file, which no other process can load."""
    file: str | None = getattr(module, "__file__", None)
    if file is None:
        return None
    if "." in module.__name__:  # Only by name does it get its package.
        return module.__name__
    return os.path.realpath(os.path.dirname(file) if hasattr(module, "__path__") else file)


def _offered(module: ModuleType, origin: str) -> list[object]:
    manager = pluggy.PluginManager("modfs")
    manager.add_hookspecs(OpHooks)
    try:
        manager.register(module)
        offered = [op for ops in manager.hook.modfs_ops() for op in ops]
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise FailedPrecondition(f"{origin} failed to list its ops ({reason})") from error
    if not offered:
        raise InvalidArgument(f"{origin} has no ops; return them from a @hookimpl named modfs_ops")
    return offered


def _add(offered: Iterable[object], origin: str) -> list[Op]:
    ops: dict[str, Op] = {}
    for op in offered:
        if not isinstance(op, Op):
            raise InvalidArgument(f"{origin} gave {op!r:.60}, which is not an rt.Op")
        if fault := _fault(op):
            raise InvalidArgument(f"{origin}: {op!r} {fault}")
        if op.name in OPS or op.name in ops:
            raise AlreadyExists(f"{origin}: there is an op named {op.name} already")
        ops[op.name] = op
    OPS.update(ops)
    return list(ops.values())


def _fault(op: Op) -> str | None:
    if not (isinstance(op.name, str) and op.name.isidentifier()):
        return "needs a name of letters, digits and underscores"
    if not callable(op.kernel or op.expand):
        return "needs a function for its kernel"
    if not callable(op.shape_rule):
        return "needs a function for its shape rule"
    if not (op.gradient is None or callable(op.gradient)):
        return "needs a function, or None, for its gradient"
    return None
