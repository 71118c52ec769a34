"""Tensors and variables in checkpoints, and the ops that save and restore them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from modfs import checkpoint
from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import CPU, Device, cpu
from modfs.runtime.execution.buffers import Buffer
from modfs.runtime.execution.context import scopes
from modfs.runtime.op import define
from modfs.runtime.specs import Array, Spec
from modfs.runtime.tensors import Tensor, Variable, adopt, tensor_on
from modfs.runtime.values import Value
from modfs.uri import URILike, as_text


class RuntimeKind(checkpoint.ArrayKind):
    """Both load as tensors. `restore` fills a variable, and replaces a tensor."""

    name = "modfs"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, Value)

    def describe(self, array: Value) -> tuple[str, tuple[int, ...]]:
        if not isinstance(array, Tensor | Variable):
            raise ValueError("a symbol has no value yet; in a graph, use rt.save and rt.restore")
        return array.dtype.name, tuple(size or 0 for size in array.shape or ())

    def identity(self, array: Tensor | Variable) -> Hashable:
        # Variables that start from one tensor share its buffer, and yet are not tied.
        return array._buffer if isinstance(array, Tensor) else array

    def to_numpy(self, array: Tensor | Variable) -> Array:
        return array.numpy()  # As an export, this keeps any op from reusing the buffer.

    def from_numpy(self, array: Array, device: Any) -> Tensor:
        return _take(array, cpu(0) if device is None else scopes.context._find(device))

    def is_mutable(self, array: Tensor | Variable) -> bool:
        return isinstance(array, Variable)

    def memory(self, array: Variable) -> Array | None:
        buffer = array._tensor._buffer
        if array._is_kept_elsewhere or buffer.settle() or not isinstance(buffer.device, CPU):
            return None
        data: Array = buffer.data
        return data if buffer.owned and buffer.holds == 1 and data.flags.writeable else None

    def assign(self, array: Tensor | Variable, values: Array) -> Tensor | Variable:
        return _replaced(array, _take(values, _device_of(array)))

    def host(self, array: Tensor | Variable) -> checkpoint.Host | None:
        return _device_of(array).host()

    def to_handle(self, array: Tensor | Variable) -> Any:
        held = array._snapshot()
        return held._buffer.share()

    def assign_handle(self, array: Tensor | Variable, handle: Any) -> Tensor | Variable:
        return _replaced(array, Tensor(Buffer(_device_of(array), array.spec, handle)))


def _device_of(array: Tensor | Variable) -> Device:
    return (array if isinstance(array, Tensor) else array._latest)._buffer.device


def _replaced(old: Tensor | Variable, new: Tensor) -> Tensor | Variable:
    if isinstance(old, Tensor):
        return new
    with old._lock:
        old._latest = new
    return old


def _take(array: Array, device: Device) -> Tensor:
    return adopt(array, device, owned=array.base is None)  # A view may be of a mapped file.


def save(uri: URILike | Value, values: Mapping[str, Any]) -> Any:
    """The op that saves named values as a checkpoint. It gives their count.

    Args:
        uri: The checkpoint's directory. It may be a vector of UTF-8 bytes, so that a graph can be
            fed it.
        values: Tensors, variables or symbols, by name.

    Raises:
        InvalidArgument: A name is not a string, or `uri` is neither a URI nor a vector of uint8.
        Error: Whatever `modfs.checkpoint.save` raises, when the op runs.
    """
    return _SAVE(_encoded(uri), *values.values(), names=tuple(values))[0]


def restore(uri: URILike | Value, variables: Mapping[str, Variable]) -> Any:
    """The op that fills named variables from a checkpoint. It gives their count.

    Args:
        uri: The checkpoint's directory. It may be a vector of UTF-8 bytes, so that a graph can be
            fed it.
        variables: The variables, by the names that they were saved under.

    Raises:
        InvalidArgument: One is not a variable, a name is not a string, or `uri` is neither a URI
            nor a vector of uint8.
        Error: Whatever `modfs.checkpoint.restore` raises, when the op runs.
    """
    for name, variable in variables.items():
        if not isinstance(variable, Variable):
            raise InvalidArgument(f"Restore fills variables, and {name!r} is {variable!r:.80}")
    return _RESTORE(_encoded(uri), *variables.values(), names=tuple(variables))[0]


def _encoded(uri: URILike | Value) -> Any:
    if isinstance(uri, Value):
        return uri
    return np.frombuffer(as_text(uri).encode(errors="surrogateescape"), np.uint8)


def _decoded(uri: Tensor) -> str:
    return uri.numpy().tobytes().decode(errors="surrogateescape")


def _count_spec(uri: Spec, *values: Spec, names: tuple[str, ...]) -> tuple[Spec]:
    if not uri.admits(Spec(np.dtype(np.uint8), (None,))):
        raise ValueError("the URI must be a string, or a vector of uint8")
    if len(set(names)) != len(values) or not all(isinstance(name, str) for name in names):
        raise ValueError("each value needs a name of its own, which is a string")
    return (Spec(np.dtype(np.int64), ()),)


def _save(uri: Tensor, *values: Value, names: tuple[str, ...]) -> tuple[Tensor]:
    checkpoint.save(_decoded(uri), dict(zip(names, values, strict=True)))
    return (tensor_on(cpu(0), len(values), np.int64),)


def _restore(uri: Tensor, *variables: Variable, names: tuple[str, ...]) -> tuple[Tensor]:
    checkpoint.restore(_decoded(uri), dict(zip(names, variables, strict=True)))
    return (tensor_on(cpu(0), len(variables), np.int64),)


_SAVE = define("Save", None, _count_spec, expand=_save)
_RESTORE = define("Restore", None, _count_spec, expand=_restore)
