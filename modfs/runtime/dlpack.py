"""Importing other libraries' tensors. `Tensor.__dlpack__` is the way back."""

from __future__ import annotations

from typing import Any

from modfs.errors import InvalidArgument, Unimplemented
from modfs.runtime.devices import capsules
from modfs.runtime.execution.buffers import Buffer
from modfs.runtime.execution.context import scopes
from modfs.runtime.foreign import from_host, host_device
from modfs.runtime.tensors import Tensor


def from_dlpack(source: Any, *, copy: bool | None = None) -> Tensor:
    """Return a tensor that shares the memory of an object with `__dlpack__`, or of a capsule.

    A layout that is not compact and row-major is copied, or refused if `copy` is False. With
    `copy=True` nothing is shared. The runtime never writes to the source's memory.
    """
    place = _place(source)
    if place[0] not in capsules.HOST_KINDS:
        return _from_device(source, place, copy)
    capsule = source if capsules.is_capsule(source) else _export(source)
    header = capsules.header_of(capsule)
    if copy is False:  # Refuse while the capsule is still of use to the caller.
        host_device(copy=False)
        if not header.is_compact():
            shape, strides = header.shape[: header.ndim], header.strides[: header.ndim]
            raise InvalidArgument(
                f"the shape {tuple(shape)} with strides {tuple(strides)} is not compact and "
                "row-major, so it cannot be imported with copy=False"
            )
    return from_host(capsules.unpack(capsule), copy=copy)


def _place(source: Any) -> tuple[int, int]:
    if capsules.is_capsule(source):
        header = capsules.header_of(source)
        return header.device_kind, header.device_index
    if not (hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__")):
        raise InvalidArgument(f"a {type(source).__name__} does not support DLPack; see rt.tensor")
    kind, index = source.__dlpack_device__()
    return int(kind), int(index)


def _export(source: Any) -> Any:
    try:
        try:
            return source.__dlpack__(max_version=capsules.VERSION)
        except TypeError:  # It is older than versions.
            return source.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"this {type(source).__name__} was not exported: {error}") from error


def _from_device(source: Any, place: tuple[int, int], copy: bool | None) -> Tensor:
    context = scopes.context
    for device in map(context._find, context.devices()):
        if device.dlpack_device == place:
            data, spec = device.from_dlpack(source, copy=copy)
            return Tensor(Buffer(device, spec, data))
    raise Unimplemented(f"the context has no device for DLPack's device {place}")
