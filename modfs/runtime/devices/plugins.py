"""The owners of kinds of device: found by entry point or by path, and loaded all or nothing."""

from __future__ import annotations

import os
import re
import threading
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import pluggy

from modfs.errors import AlreadyExists, Error, InvalidArgument, NotFound
from modfs.registry import hooks
from modfs.registry.installed import entry_points
from modfs.registry.validation import find_abi_defect
from modfs.runtime.devices.base import Device, full_name, local_kind

GROUP = "modfs.devices"
_KIND = re.compile(r"[A-Z][A-Z0-9_]*")


class DeviceHooks:
    @hooks.hookspec
    def modfs_devices(self) -> Mapping[str, type[Device]] | None:
        """Return the kinds of device that this plugin owns, such as `GPU`."""


class _Owner(NamedTuple):
    cls: type[Device]
    plugin: object
    origin: str


_owners: dict[str, _Owner] = {}
_discovered: dict[str, list[Device]] = {}
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def load_device_plugin(plugin: str | os.PathLike[str] | ModuleType) -> list[str]:
    """Load a plugin from a path, a module or a module's name, and return its kinds of device.

    If any of them is refused, none is added. Loading a plugin again changes nothing.
    """
    if isinstance(plugin, ModuleType):
        return _register(plugin, plugin.__name__)
    if not isinstance(plugin, str | os.PathLike):
        raise InvalidArgument(f"{plugin!r} is not a module, a module's name or a path")
    source = hooks.plugin_source(plugin)
    return _register(hooks.import_plugin(source), source)


def available_devices() -> list[Device]:
    """Return the devices of every plugin that has any. A broken plugin costs only a warning."""
    devices = []
    for kind in sorted({*map(str.upper, entry_points(GROUP)), *_owners}):
        try:
            devices += devices_of(kind)
        except NotFound:
            pass
        except Error as error:
            if not isinstance(error.__cause__, ModuleNotFoundError):
                warnings.warn(str(error), stacklevel=3)
    return devices


def devices_of(kind: str) -> list[Device]:
    """Return a kind's devices, or raise why there are none. Every context gets the same ones."""
    if kind not in _owners:
        _load_installed(kind)
    with _lock:
        if kind not in _discovered:
            _discovered[kind] = _discover(kind, _owners[kind])
        return _discovered[kind]


def _load_installed(kind: str) -> None:
    rivals = entry_points(GROUP).get(kind.lower())
    if not rivals:
        raise NotFound(
            f"no plugin serves {kind} devices; install one, or load one with rt.load_device_plugin"
        )
    _register(hooks.import_entry_point(rivals[0]), rivals[0].value, kind)
    for rival in rivals[1:]:
        warnings.warn(str(_taken(rival.value, kind, rivals[0].value)), stacklevel=2)


def _discover(kind: str, owner: _Owner) -> list[Device]:
    nothing = f"plugin {owner.origin} found no {kind} device"
    try:
        devices = list(owner.cls.discover())
    except Exception as error:
        reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise NotFound(f"{nothing} ({reason})") from error
    if not devices:
        raise NotFound(nothing)
    names = set()
    for device in devices:
        if not (isinstance(device, Device) and local_kind(getattr(device, "name", "")) == kind):
            reason = f"discover gave {device!r:.60}, not a device named like /{kind.lower()}:0"
            raise hooks.refusal(owner.origin, reason)
        device.name = full_name(device.name)
        if device.name in names:
            raise hooks.refusal(owner.origin, f"discover gave {device.name} twice")
        names.add(device.name)
    return devices


def _register(plugin: object, origin: str, promised: str | None = None) -> list[str]:
    offered = _ask(plugin, origin)
    with _lock:
        for kind, cls in offered.items():
            _check(plugin, origin, kind, cls)
        if promised is not None and promised not in offered:
            raise hooks.refusal(origin, f"it is installed for {promised} and does not offer that")
        for kind, cls in offered.items():
            _owners.setdefault(kind, _Owner(cls, plugin, origin))
    return sorted(offered)


def _ask(plugin: object, origin: str) -> Mapping[str, type[Device]]:
    manager = pluggy.PluginManager("modfs")
    manager.add_hookspecs(DeviceHooks)
    try:
        manager.register(plugin)
        answers = manager.hook.modfs_devices()
    except Exception as error:
        raise hooks.hook_failure(origin, error) from error
    offered = answers[0] if answers else {}
    if not isinstance(offered, Mapping):
        given = type(offered).__name__
        reason = f"modfs_devices returned {given}, not a mapping of kinds to classes"
        raise hooks.refusal(origin, reason)
    if not offered:
        reason = "it offers no device; define modfs_devices and decorate it with @modfs.hookimpl"
        raise hooks.refusal(origin, reason)
    return offered


def _check(plugin: object, origin: str, kind: object, cls: object) -> None:
    if not (isinstance(kind, str) and _KIND.fullmatch(kind)):
        reason = f"{kind!r} is not a kind; use a capital letter, then capitals, digits or '_'"
        raise hooks.refusal(origin, reason, InvalidArgument)
    if not (isinstance(cls, type) and issubclass(cls, Device)):
        raise hooks.refusal(origin, f"{cls!r} is not a subclass of modfs.runtime.Device")
    if defect := find_abi_defect(cls):
        raise hooks.refusal(origin, defect)
    if getattr(cls.discover, "__func__", None) is vars(Device)["discover"].__func__:
        raise hooks.refusal(origin, f"{cls.__name__} lacks the required discover")
    if kind == "CPU":
        raise _taken(origin, kind, "modfs.runtime")
    if kind in _owners:
        if _owners[kind].plugin is not plugin:
            raise _taken(origin, kind, _owners[kind].origin)
    elif rivals := entry_points(GROUP).get(kind.lower()):
        holder = rivals[0].value
        if holder not in (origin, getattr(plugin, "__name__", None)):
            raise _taken(origin, kind, holder)


def _taken(origin: str, kind: str, holder: str) -> Error:
    return hooks.refusal(origin, f"the kind {kind} is taken by {holder}", AlreadyExists)
