"""Device plugins: which class serves a kind of device, and which devices it finds."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from types import ModuleType

import pluggy

from modfs.caller import warn
from modfs.errors import AlreadyExists, Error, InvalidArgument, NotFound
from modfs.registry.loader import Defect, HookLoader, Plugin, classes_from, hookspec, refusal
from modfs.registry.validation import find_abi_defect
from modfs.runtime.devices.base import Device, full_name, local_kind

_KIND = re.compile(r"[A-Z][A-Z0-9_]*")


class DeviceHooks:
    @hookspec
    def modfs_devices(self) -> Mapping[str, type[Device]] | None:
        """Return the kinds of device that this plugin owns, such as `GPU`."""


def _ask(hooks: pluggy.HookRelay) -> dict[str, type[Device]]:
    offered = classes_from(hooks.modfs_devices)
    if not offered:
        raise Defect(
            "it offers no device; define modfs_devices and decorate it with @modfs.hookimpl"
        )
    for kind, cls in offered.items():
        if not (isinstance(kind, str) and _KIND.fullmatch(kind)):
            rule = "use a capital letter, then capitals, digits or '_'"
            raise Defect(f"{kind!r} is not a kind; {rule}", InvalidArgument)
        if defect := find_abi_defect(cls, Device, "modfs.runtime"):
            raise Defect(defect)
        if getattr(cls.discover, "__func__", None) is vars(Device)["discover"].__func__:
            raise Defect(f"{cls.__name__} lacks the required discover")
        if kind == "CPU":
            raise Defect("the kind CPU is taken by modfs.runtime", AlreadyExists)
    return offered


_loader = HookLoader(DeviceHooks, _ask, "modfs.devices", "the kind {}", str.upper)
_discovered: dict[str, list[Device]] = {}


def load_device_plugin(plugin: str | os.PathLike[str] | ModuleType) -> list[str]:
    """Load a device plugin that is not installed, and return its kinds of device, sorted.

    If any of them is refused, none is added. Loading a plugin again changes nothing. It looks for
    its hardware only when one of its devices is named, or the devices are listed.

    Args:
        plugin: The path of a Python file or package, a module's name, or a module. A string is a
            path if it has a slash or ends in `.py`.

    Raises:
        NotFound: There is no such file, package or module.
        FailedPrecondition: Its import or its hook failed, it offers nothing, or one of its
            classes does not implement this version of the ABI.
        InvalidArgument: A kind is malformed, or `plugin` is none of the things above.
        AlreadyExists: A kind is `CPU`, or belongs to another plugin, loaded or installed.
    """
    return sorted(_loader.load(plugin))


def available_devices() -> list[Device]:
    """Return the devices of every plugin that has any. A broken plugin costs only a warning."""
    devices = []
    for kind in _loader.names():
        try:
            devices += devices_of(kind)
        except NotFound:
            pass
        except Error as error:
            if not isinstance(error.__cause__, ModuleNotFoundError):
                warn(str(error), UserWarning)
    return devices


def devices_of(kind: str) -> list[Device]:
    """Return a kind's devices, or raise why there are none. Every context gets the same ones."""
    if not (plugin := _loader.find(kind)):
        raise NotFound(
            f"no plugin serves {kind} devices; install one, or load one with rt.load_device_plugin"
        )
    with _loader.lock:
        if kind not in _discovered:
            _discovered[kind] = _discover(kind, plugin)
        return _discovered[kind]


def _discover(kind: str, plugin: Plugin) -> list[Device]:
    nothing = f"plugin {plugin.origin} found no {kind} device"
    try:
        devices = list(plugin.offers[kind].discover())
    except Exception as error:
        reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise NotFound(f"{nothing} ({reason})") from error
    if not devices:
        raise NotFound(nothing)
    names = set()
    for device in devices:
        if not (isinstance(device, Device) and local_kind(getattr(device, "name", "")) == kind):
            reason = f"discover gave {device!r:.60}, not a device named like /{kind.lower()}:0"
            raise refusal(plugin.origin, reason)
        device.name = full_name(device.name)
        if device.name in names:
            raise refusal(plugin.origin, f"discover gave {device.name} twice")
        names.add(device.name)
    return devices
