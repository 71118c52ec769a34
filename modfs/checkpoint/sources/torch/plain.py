"""The calls by which a pickle would rebuild a plain value, such as a path or a date."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from modfs.checkpoint.format.values import decode_value
from modfs.checkpoint.sources.torch.arrays import Arrays, Skip
from modfs.checkpoint.sources.torch.pickles import Call, Global

_DTYPE = re.compile(r"torch\.(bool|(b?float|complex|q?u?int|bits)\d[a-z0-9_]{0,20})")
_PATH = re.compile(r"pathlib\.(?:_local\.)?((?:Pure)?(?:Posix|Windows)Path)")
_BYTES = {"_codecs.encode", "builtins.bytes", "builtins.bytearray"}
_TIMES = {f"datetime.{cls.__name__}": cls for cls in (date, datetime, time)}


def rebuild(value: Any, arrays: Arrays, spend: Callable[[int], None]) -> Any:
    """Return a leaf of a skeleton, or raise `Skip`. `spend` hears of text before it is made."""
    if type(value) is Global:
        if dtype := _DTYPE.fullmatch(value.name):
            return decode_value({"torch_dtype": dtype[1]})
        raise Skip(f"the class, function or constant {value.name}")
    if type(value) is not Call:
        raise Skip("a storage")
    if value.name in _BYTES:
        return arrays.bytes_of(value)
    if (scalar := arrays.scalar(value)) is not None:
        spend(len(scalar) if type(scalar) is str else 0)
        return scalar
    try:
        return _rebuild(value, arrays, spend)
    except (OverflowError, TypeError, ValueError):
        raise Skip(f"a {value.name} in an unknown form") from None


def _rebuild(call: Call, arrays: Arrays, spend: Callable[[int], None]) -> Any:
    match call.name, call.args:
        case "builtins.complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "torch.device", (str(kind),) if len(kind) < 64:
            return decode_value({"torch_device": kind})
        case "torch.device", (str(kind), int(index)) if len(kind) < 64:
            return decode_value({"torch_device": f"{kind}:{index}"})
        case "datetime.timedelta", _:
            return _duration(call)
        case name, (packed, *zone) if name in _TIMES:
            cls: Any = _TIMES[name]
            naive = cls(arrays.bytes_of(packed))  # Unchecked, until it is read back from its text.
            node = {cls.__name__: naive.isoformat(), "fold": getattr(naive, "fold", 0)}
            return decode_value(node | (_zone(zone[0]) if zone else {}))
        case name, parts if path := _PATH.fullmatch(name):
            spend(sum(len(part) + 1 for part in parts))
            pure = PureWindowsPath if "Windows" in name else PurePosixPath
            return decode_value({"path": str(pure(*parts)), "class": path[1]})
    raise Skip(f"a {call.name}")


def _duration(call: Any) -> timedelta:
    match call:
        case Call(name="datetime.timedelta", args=(int(days), int(seconds), int(microseconds))):
            return timedelta(days, seconds, microseconds)
    raise ValueError


def _zone(call: Any) -> dict[str, Any]:
    match call:
        case Call(name="zoneinfo.ZoneInfo._unpickle", args=(str(key), _)):
            if type(decode_value({"time": "00:00", "fold": 0, "zone": key[:200]})) is time:
                return {"zone": key}
        case Call(name="datetime.timezone", args=(offset,)):
            return {"offset": _duration(offset) // timedelta(microseconds=1)}
        case Call(name="datetime.timezone", args=(offset, str(name))):
            return {"offset": _duration(offset) // timedelta(microseconds=1), "name": name}
    raise Skip("a time in a zone that is neither a fixed offset nor the system's")
