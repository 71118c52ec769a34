"""PyTorch's tensors. Imported only once they are met or asked for."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from modfs.checkpoint.kinds import ArrayKind, dtype_name
from modfs.checkpoint.tensors import DTYPES, Array, Shape
from modfs.errors import InvalidArgument

_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
# PyTorch exchanges with NumPy only NumPy's own dtypes, so the others cross as integers.
_CARRIERS = {
    name: "int16" if name == "bfloat16" else "uint8"
    for name in DTYPES
    if name.startswith(("bfloat", "float8"))
}


class TorchKind(ArrayKind):
    name = "torch"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def describe(self, array: torch.Tensor) -> tuple[str, Shape]:
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ValueError(f"a {type(array).__name__} is not a plain tensor")
        if array.is_meta or torch.nn.parameter.is_lazy(array):
            raise ValueError("a meta or uninitialized tensor has no values")
        if array.layout is not torch.strided or array.is_nested:
            raise ValueError("a sparse or nested tensor is not supported; make it dense")
        return _NAMES.get(array.dtype) or str(array.dtype), tuple(array.shape)

    def to_numpy(self, array: torch.Tensor) -> Array:
        name = _NAMES[array.dtype]
        if name not in _CARRIERS:
            return array.numpy(force=True)
        carrier = array.detach().resolve_neg().view(getattr(torch, _CARRIERS[name]))
        return carrier.numpy(force=True).view(DTYPES[name])

    def from_numpy(self, array: Array, device: Any) -> torch.Tensor:
        name = dtype_name(array.dtype)
        if name in _CARRIERS:
            tensor = torch.from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))
        else:
            tensor = torch.from_numpy(array)
        if device is None:
            return tensor
        try:
            return tensor.to(torch.device(device))
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        except (AssertionError, RuntimeError, TypeError) as error:
            raise InvalidArgument(f"PyTorch cannot use the device {device!r}: {error}") from error

    def identity(self, array: torch.Tensor) -> Hashable:
        return array.device, array.data_ptr(), array.stride(), array.is_conj(), array.is_neg()
