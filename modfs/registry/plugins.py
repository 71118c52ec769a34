"""The owners of schemes: found by entry point, imported on first use, loaded all or nothing."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import pluggy

from modfs.abi import FileSystem
from modfs.errors import AlreadyExists, Error, FailedPrecondition, InvalidArgument, Unimplemented
from modfs.registry import hooks
from modfs.registry.installed import EntryPoint, entry_points
from modfs.registry.validation import find_defect
from modfs.uri import SCHEME

FILESYSTEMS_GROUP = "modfs.filesystems"
FALLBACKS_GROUP = "modfs.fallbacks"


class Owner(NamedTuple):
    """The class that serves a scheme, and the plugin that offered it."""

    cls: type[FileSystem]
    plugin: object
    origin: str


_manager = pluggy.PluginManager("modfs")
_manager.add_hookspecs(hooks.FileSystemHooks)
_owners: dict[str, Owner] = {}
_lock = threading.RLock()
loaded_by_hand: list[str] = []


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def schemes() -> list[str]:
    """Return the schemes that plugins own, sorted. This imports no plugin."""
    return sorted({*entry_points(FILESYSTEMS_GROUP), *_owners})


def load_plugin(plugin: str | os.PathLike[str]) -> list[str]:
    """Load a plugin from a path or a module name, and return its schemes.

    If any of them is refused, none is added. Loading a plugin again changes nothing.
    """
    source = hooks.plugin_source(plugin)
    added = _register(hooks.import_plugin(source), source)
    if source not in loaded_by_hand:
        loaded_by_hand.append(source)
    return added


def owner_of(scheme: str) -> Owner:
    """Return what serves `scheme`, importing its plugin if need be."""
    for name in dict.fromkeys((scheme, scheme.partition("+")[0])):
        if name not in _owners and (rivals := entry_points(FILESYSTEMS_GROUP).get(name)):
            _load_entry_point(rivals[0], name)
            for rival in rivals[1:]:
                warnings.warn(str(taken(rival.value, name, rivals[0].value)), stacklevel=2)
        if name in _owners:
            return _owners[name]
    return _fallback_for(scheme)


def taken(origin: str, scheme: str, holder: str) -> Error:
    """Return the error for a plugin that offers another's scheme."""
    return hooks.refusal(origin, f"{scheme}:// is taken by plugin {holder}", AlreadyExists)


def _load_entry_point(entry: EntryPoint, scheme: str | None) -> None:
    _register(hooks.import_entry_point(entry), entry.value, scheme)


def _fallback_for(scheme: str) -> Owner:
    failures = []
    for rivals in entry_points(FALLBACKS_GROUP).values():
        try:
            _load_entry_point(rivals[0], None)
        except Error as error:
            failures.append(f"; {error.message}")
    try:
        cls = _manager.hook.modfs_fallback_filesystem(scheme=scheme)
    except Error:
        raise
    except Exception as error:
        cls = None
        failures.append(f"; a fallback plugin raised {type(error).__name__}: {error}")
    if cls is None:
        raise Unimplemented(_unknown(scheme) + "".join(failures))
    if defect := find_defect(cls):
        raise FailedPrecondition(f"the fallback plugin for {scheme}:// is refused: {defect}")
    return Owner(cls, None, cls.__module__)


def _unknown(scheme: str) -> str:
    import difflib

    installed = schemes()
    nearest = difflib.get_close_matches(scheme, installed, n=1, cutoff=0.5)
    guess = f" (did you mean {nearest[0]}://?)" if nearest else ""
    return (
        f"no plugin serves {scheme}://{guess}; the installed schemes are {', '.join(installed)}; "
        "install a plugin for it, or load one with modfs.load_plugin"
    )


def _register(plugin: object, origin: str, promised: str | None = None) -> list[str]:
    with _lock:
        fresh = not _manager.is_registered(plugin)
        try:
            offered = _ask(plugin, origin, fresh)
            if promised is not None and promised not in offered:
                raise FailedPrecondition(
                    f"plugin {origin} is refused: it is installed for {promised}:// "
                    "and does not offer that scheme"
                )
            for scheme, cls in offered.items():
                _check(plugin, origin, scheme, cls)
        except BaseException:
            if fresh and _manager.is_registered(plugin):
                _manager.unregister(plugin)
            raise
        for scheme, cls in offered.items():
            _owners.setdefault(scheme, Owner(cls, plugin, origin))
    # Importing logging would slow every start, and until someone has, no one is listening.
    if fresh and "logging" in sys.modules:
        import logging

        logging.getLogger("modfs.registry").debug("loaded %s for %s", origin, sorted(offered))
    return sorted(offered)


def _ask(plugin: object, origin: str, fresh: bool) -> Mapping[str, type[FileSystem]]:
    """Register a plugin with pluggy, and return the filesystems that it offers."""
    try:
        if fresh:
            _manager.register(plugin, name=origin)
        others = _manager.get_plugins() - {plugin}
        answers = _manager.subset_hook_caller("modfs_filesystems", others)()
    except Exception as error:
        raise hooks.hook_failure(origin, error) from error
    impls = _manager.hook.modfs_fallback_filesystem.get_hookimpls()
    offered = answers[0] if answers else {}
    if not isinstance(offered, Mapping):
        raise FailedPrecondition(
            f"plugin {origin} is refused: modfs_filesystems returned "
            f"{type(offered).__name__}, not a mapping of schemes to classes"
        )
    if not offered and not any(impl.plugin is plugin for impl in impls):
        raise FailedPrecondition(
            f"plugin {origin} is refused: it offers no scheme; "
            "define modfs_filesystems and decorate it with @modfs.hookimpl"
        )
    return offered


def _check(plugin: object, origin: str, scheme: object, cls: object) -> None:
    if not (isinstance(scheme, str) and SCHEME.fullmatch(scheme) and scheme.islower()):
        raise InvalidArgument(
            f"plugin {origin} is refused: {scheme!r} is not a scheme; "
            "use a lower-case letter, then such letters, digits, '+', '-' or '.'"
        )
    if defect := find_defect(cls):
        raise hooks.refusal(origin, defect)
    if scheme in _owners:
        if _owners[scheme].plugin is not plugin:
            raise taken(origin, scheme, _owners[scheme].origin)
    elif rivals := entry_points(FILESYSTEMS_GROUP).get(scheme):
        holder = rivals[0].value
        if holder not in (origin, getattr(plugin, "__name__", None)):
            raise taken(origin, scheme, holder)
