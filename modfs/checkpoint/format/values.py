"""Plain values: the leaves of a tree that are not tensors, and the JSON that stands for each.

What is stored only picks among the classes named here. It is never imported or called.
"""

from __future__ import annotations

import base64
import functools
import json
import math
import os
import re
import struct
import sys
import zoneinfo
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

import numpy as np

from modfs.caller import warn
from modfs.dtypes import DTYPES, dtype_name

_EXACT_IN_JSON = 1 << 53
_MICROSECOND = timedelta(microseconds=1)
# A concrete class comes before the pure one from which it derives.
_PATHS = {cls.__name__: cls for cls in (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)}
_FOREIGN_PATH, _ITS_PURE_PATH = (
    (PosixPath, PurePosixPath) if os.name == "nt" else (WindowsPath, PureWindowsPath)
)
_zone_keys = functools.cache(zoneinfo.available_timezones)
_TORCH_DTYPE = re.compile(r"[a-z][a-z0-9_]{0,63}")
_TORCH_DEVICE = re.compile(r"[A-Za-z_]{1,64}(:(0|[1-9][0-9]{0,8}))?")


@dataclass(frozen=True)
class Deferred:
    """In a skeleton, a value whose class or time zone is not at hand. It is saved as it came."""

    text: str
    """Its node."""
    stand_in: Any = field(compare=False)
    reason: str = field(compare=False)
    """The warning, if `stand_in` has to do."""

    def __str__(self) -> str:
        return str(self.stand_in)

    def build(self) -> Any:
        node = json.loads(self.text)
        if "torch_dtype" in node or "torch_device" in node:
            with suppress(ImportError):
                import torch  # noqa: F401
        if type(value := decode_value(node)) is not Deferred:
            return value
        warn(value.reason)
        return value.stand_in


SCALAR = int | float | str | bytes | np.generic | None
"""The plain values that format 1 has."""
_VALUE = (SCALAR, complex, PurePath, date, time, timedelta, set, frozenset, Deferred)


def is_plain_value(value: Any) -> bool:
    """Whether this is a leaf that is not a tensor, in a skeleton or a live state.

    A set is one value: it holds no tensor, and its members have no places.
    """
    if isinstance(value, _VALUE):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.dtype | torch.device)


def is_unicode(text: str) -> bool:
    """Whether the text is free of lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def encode_value(value: Any) -> Any:
    """Return the JSON for a plain value other than a set, or raise `ValueError`."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        if is_unicode(value):
            return str.__str__(value)
        return {"str": _to_base64(value.encode(errors="surrogatepass"))}
    if isinstance(value, bytes):
        return {"bytes": _to_base64(value)}
    if isinstance(value, np.generic):  # Before float, of which NumPy's float64 is a subclass.
        dtype = dtype_name(value.dtype)
        if dtype not in DTYPES:
            raise ValueError(f"the dtype {dtype} is not supported")
        return {"scalar": np.asarray(value).tobytes().hex(), "dtype": dtype}
    if isinstance(value, int):
        return int(value) if abs(value) <= _EXACT_IN_JSON else {"int": hex(value)}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": struct.pack("<d", value).hex()}
    if isinstance(value, complex):
        return {"complex": [encode_value(value.real), encode_value(value.imag)]}
    if isinstance(value, PurePath):
        return _encode_path(value)
    if isinstance(value, date | time | timedelta):
        return _encode_time(value)
    if isinstance(value, Deferred):
        return json.loads(value.text)
    if isinstance(value, sys.modules["torch"].dtype):
        return {"torch_dtype": str(value).removeprefix("torch.")}
    return {"torch_device": str(value)}


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode_path(path: PurePath) -> Any:
    text = str(path)
    pure = PureWindowsPath if isinstance(path, PureWindowsPath) else PurePosixPath
    if "://" in text or getattr(path, "protocol", None):
        raise ValueError(f"a {type(path).__name__} is a URI, and not a local path; save its str()")
    fallback = type(Path()) if isinstance(path, Path) else pure
    cls = next((cls for cls in _PATHS.values() if isinstance(path, cls)), fallback)
    return {"path": encode_value(text), "class": cls.__name__}


def _encode_time(value: date | time | timedelta) -> Any:
    node: dict[str, Any]
    if isinstance(value, timedelta):
        node = {"timedelta": [value.days, value.seconds, value.microseconds]}
    elif isinstance(value, datetime):
        node = {"datetime": f"{date.isoformat(value)}T{datetime.time(value).isoformat()}"}
    elif isinstance(value, time):
        node = {"time": time(value.hour, value.minute, value.second, value.microsecond).isoformat()}
    else:
        node = {"date": date.isoformat(value)}
    # Such as pandas' times, which count nanoseconds.
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        raise ValueError(f"this {type(value).__name__} is not a whole number of microseconds")
    if isinstance(value, datetime | time):
        node |= {"fold": value.fold, **_encode_zone(value)}
    return node


def _encode_zone(value: datetime | time) -> dict[str, Any]:
    if (zone := value.tzinfo) is None:
        return {}
    offset = value.utcoffset()
    fields: dict[str, Any] = {} if offset is None else {"offset": offset // _MICROSECOND}
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key and _find_zone(zone.key):
        return fields | {"zone": zone.key}
    try:
        is_fixed = offset is not None and zone.utcoffset(None) == offset
    except (AttributeError, TypeError):  # It needs a date.
        is_fixed = False
    if offset is None or not is_fixed:
        raise ValueError(
            f"its time zone, a {type(zone).__name__}, is neither a fixed offset nor a ZoneInfo "
            "of the system's; convert it with astimezone()"
        )
    if (name := value.tzname()) not in (None, timezone(offset).tzname(None)):
        fields["name"] = encode_value(name)
    return fields


def _find_zone(key: str) -> zoneinfo.ZoneInfo | None:
    # `ZoneInfo` would take an unlisted key for a file to open, or a package to import.
    if key.removeprefix("posix/").removeprefix("right/") in _zone_keys():
        with suppress(zoneinfo.ZoneInfoNotFoundError):
            return zoneinfo.ZoneInfo(key)
    return None


def decode_value(node: Any) -> Any:
    """Return the plain value, other than a set, that JSON stands for, or raise `ValueError`."""
    match node:
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(digits)} if len(digits) == 16:
            return np.frombuffer(bytes.fromhex(digits), "<f8").item()
        case {"str": str(text)}:
            return base64.b64decode(text, validate=True).decode(errors="surrogatepass")
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"scalar": str(digits), "dtype": str(dtype)} if dtype in DTYPES:
            (scalar,) = np.frombuffer(bytes.fromhex(digits), DTYPES[dtype])
            return scalar
        case {"complex": [real, imaginary]}:
            return complex(_field(real, float), _field(imaginary, float))
        case {"path": text, "class": str(name)} if name in _PATHS:
            if _PATHS[name] is not _FOREIGN_PATH:
                return _PATHS[name](_field(text, str))
            reason = f"this system has no {name}, so it loads as a pure path"
            return Deferred(json.dumps(node), _ITS_PURE_PATH(_field(text, str)), reason)
        case {"timedelta": [days, seconds, microseconds]}:
            return _duration(days, seconds, microseconds)
        case {"date": str(text)}:
            return date.fromisoformat(text)
        case {"time": str(text)}:
            return _in_zone(time.fromisoformat(text), node)
        case {"datetime": str(text)}:
            return _in_zone(datetime.fromisoformat(text), node)
        case {"torch_dtype": str(name)} if _TORCH_DTYPE.fullmatch(name):
            torch = sys.modules.get("torch")
            if torch and isinstance(found := vars(torch).get(name), torch.dtype):
                return found
            return _without_torch(node, f"torch.{name}")
        case {"torch_device": str(name)} if _TORCH_DEVICE.fullmatch(name):
            if torch := sys.modules.get("torch"):
                with suppress(RuntimeError):  # The device's type is an extension's.
                    return torch.device(name)
            return _without_torch(node, name)
    raise ValueError(f"{node!r:.80} is not a node of a tree")


def _field(node: Any, cls: type) -> Any:
    value = decode_value(node) if type(node) is dict else node
    if type(value) is not cls:
        raise ValueError(f"{node!r:.80} is not of the type {cls.__name__}")
    return value


def _duration(*counts: Any) -> timedelta:
    try:
        return timedelta(*(_field(count, int) for count in counts))
    except OverflowError:
        raise ValueError("a duration is out of range") from None


def _in_zone(naive: datetime | time, node: dict[str, Any]) -> Any:
    if naive.tzinfo or (fold := _field(node.get("fold"), int)) not in (0, 1):
        raise ValueError(f"{node!r:.80} is not a time")
    value = naive.replace(fold=fold)
    if "offset" in node:
        name = [_field(node["name"], str)] if "name" in node else []
        value = value.replace(tzinfo=timezone(_duration(0, 0, node["offset"]), *name))
    if "zone" not in node:
        return value
    if zone := _find_zone(key := _field(node["zone"], str)):
        return value.replace(tzinfo=zone)
    reason = f"this system lacks the time zone {key!r:.80}, so times keep only their offsets"
    return Deferred(json.dumps(node), value, f"{reason}; pip install tzdata")


def _without_torch(node: Any, name: str) -> Deferred:
    lack = "this PyTorch does not know it" if sys.modules.get("torch") else "PyTorch is missing"
    return Deferred(json.dumps(node), name, f"{name!r} loads as a string, since {lack}")
