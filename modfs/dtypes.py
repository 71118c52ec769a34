"""The types of element that checkpoints store and the runtime computes with."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# By the name that NumPy and PyTorch share, with safetensors' code.
CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
RUNTIME_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in [*CODES, "complex128"]
}

FLOAT4 = "float4_e2m1fn"
FLOAT4_PAIRS = "float4_e2m1fn_x2"
"""PyTorch's element, and safetensors' layout: two neighbours in a byte, the first in its low half.

NumPy has no such dtype, so a record of one byte stands for it.
"""
LOOSE_4_BITS = ("int4", "uint4", FLOAT4)
"""ml_dtypes' and JAX's elements, each in the low half of a byte of its own."""

DTYPES = RUNTIME_DTYPES | {name: np.dtype(getattr(ml_dtypes, name)) for name in LOOSE_4_BITS}
"""All that a checkpoint stores."""
DTYPES[FLOAT4_PAIRS] = np.dtype([(FLOAT4_PAIRS, np.uint8)])
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Name a dtype of either byte order. The name of an unsupported one serves for the error."""
    return _NAMES.get(dtype if dtype.isnative else dtype.newbyteorder("=")) or str(dtype)


def can_pack(shape: tuple[int, ...]) -> bool:
    return bool(shape) and shape[-1] % 2 == 0


def pack(array: Array) -> Array:
    """Turn `FLOAT4` into `FLOAT4_PAIRS`, which halves the last axis."""
    bits = array.view(np.uint8)
    return ((bits[..., ::2] & 0x0F) | (bits[..., 1::2] << 4)).view(DTYPES[FLOAT4_PAIRS])


def unpacked(array: Array) -> Array:
    """Turn `FLOAT4_PAIRS` into `FLOAT4`, with which NumPy computes. Any other array stays."""
    if array.dtype.names != (FLOAT4_PAIRS,):
        return array
    bits = np.atleast_1d(array).view(np.uint8)
    halves = np.stack([bits & 0x0F, bits >> 4], axis=-1)
    return halves.reshape(*bits.shape[:-1], 2 * bits.shape[-1]).view(DTYPES[FLOAT4])
