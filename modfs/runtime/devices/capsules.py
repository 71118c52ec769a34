"""DLPack capsules of host memory, to and from NumPy arrays.

NumPy makes and consumes the capsules, so their deleters are its C code. It knows neither bfloat16
nor float8, so every dtype crosses as one of the same width, and the type code is rewritten.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import InvalidArgument
from modfs.runtime.specs import Array, DType

HOST = (1, 0)
HOST_KINDS = (1, 3, 11)
"""The CPU's memory, and what CUDA and ROCm have pinned of it."""
VERSION = (1, 0)
_IS_COPIED = 2

_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_CODE_OF = {
    dtype: _CODES[dtype.name if dtype.name in _CODES else dtype.name.rstrip("0123456789")]
    for dtype in RUNTIME_DTYPES.values()
}
_DTYPE_OF = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODE_OF.items()}


class DLTensor(ctypes.Structure):
    """`DLTensor`, with which a legacy capsule's contents begin."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_kind", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def is_compact(self) -> bool:
        """Whether it is row-major with no gaps. A stride that is never stepped does not count."""
        shape = self.shape[: self.ndim] if self.ndim else []
        if not self.strides or 0 in shape:
            return True
        expected = 1
        for axis in reversed(range(self.ndim)):
            if shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= shape[axis]
        return True


class _VersionedDLTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("header", DLTensor),
    )


# Prototypes of our own, since those on `ctypes.pythonapi` are shared with every other library.
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_capsule(thing: object) -> bool:
    return type(thing).__name__ == "PyCapsule"


def capsule_of(source: Any, *, copy: bool | None, stream: Any = None) -> Any:
    """Return the DLPack capsule that an import is to consume.

    Args:
        source: An object with `__dlpack__`, or a capsule, which is returned as it is.
        copy: As `rt.from_dlpack` was given it.
        stream: The stream that will read the memory, in DLPack's terms, or None for the host.

    Raises:
        InvalidArgument: The object refuses to export, the capsule is consumed or is not DLPack's,
            or `copy` is False and the layout is not compact and row-major. A capsule that was
            passed in is still of use afterwards.
    """
    capsule = source if is_capsule(source) else _export(source, stream)
    header = header_of(capsule)
    if copy is False and not header.is_compact():
        shape, strides = header.shape[: header.ndim], header.strides[: header.ndim]
        raise InvalidArgument(
            f"the shape {tuple(shape)} with strides {tuple(strides)} is not compact and "
            "row-major, so it cannot be imported with copy=False"
        )
    return capsule


def _export(source: Any, stream: Any) -> Any:
    options = {} if stream is None else {"stream": stream}
    try:
        try:
            return source.__dlpack__(**options, max_version=VERSION)
        except TypeError:  # It is older than versions.
            return source.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"this {type(source).__name__} was not exported: {error}") from error


def header_of(capsule: Any) -> DLTensor:
    """Return a capsule's description of its tensor, which is valid as long as the capsule is."""
    name = _name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(_pointer(capsule, name))
    if name == b"dltensor_versioned":
        managed = _VersionedDLTensor.from_address(_pointer(capsule, name))
        if managed.major != VERSION[0]:
            raise InvalidArgument(f"DLPack {managed.major}.{managed.minor} is not supported")
        header: DLTensor = managed.header
        return header
    if name in (b"used_dltensor", b"used_dltensor_versioned"):
        raise InvalidArgument("this DLPack capsule has been consumed already")
    raise InvalidArgument(f"a capsule named {name!r} is not DLPack's")


def capsule_dtype(capsule: Any) -> DType:
    """Return the dtype of what a DLPack capsule holds, bfloat16 and float8 too.

    Args:
        capsule: A capsule that has not been consumed.

    Raises:
        InvalidArgument: It is consumed or is not DLPack's, or the runtime lacks its dtype.
    """
    header = header_of(capsule)
    dtype = _DTYPE_OF.get((header.code, header.bits, header.lanes))
    if dtype is None:
        kind = f"code {header.code}, {header.bits} bits and {header.lanes} lanes"
        raise InvalidArgument(f"no dtype has the DLPack {kind}")
    return dtype


def set_capsule_dtype(capsule: Any, dtype: DType) -> None:
    """Make a capsule say that it holds another dtype of the same width.

    This is how bfloat16 and float8 cross a library that knows only integers of their width.

    Args:
        capsule: A DLPack capsule that has not been consumed.
        dtype: One of the runtime's NumPy dtypes.

    Raises:
        InvalidArgument: The capsule is consumed or is not DLPack's, or `dtype` is unknown or has
            another width.
    """
    if dtype not in _CODE_OF or 8 * dtype.itemsize != header_of(capsule).bits:
        raise InvalidArgument(f"a capsule of {capsule_dtype(capsule)} cannot hold {dtype}")
    header_of(capsule).code = _CODE_OF[dtype]


def unpack(capsule: Any) -> Array:
    """Consume a capsule. If this raises, the capsule is as it was."""
    header, dtype = header_of(capsule), capsule_dtype(capsule)
    code = header.code
    header.code = _CODE_OF[_carrier(dtype)]
    try:
        producer: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
        array = np.from_dlpack(producer)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgument(f"cannot import this DLPack capsule: {error}") from error
    finally:
        header.code = code
    return array.view(dtype)


def pack(array: Array, max_version: tuple[int, int] | None, copy: bool | None) -> Any:
    """Return a capsule of an array, marked read-only if it is shared and the version can say so."""
    if not array.flags.c_contiguous:  # JAX refuses gaps, and PyTorch negative strides.
        if copy is False:
            raise BufferError("this tensor is not compact and row-major, so it needs a copy")
        copy = True
    is_versioned = max_version is not None and max_version[0] >= 1
    source = np.array(array, order="C") if copy else array
    layout = {
        "data": (source.ctypes.data, is_versioned and not copy),
        "shape": source.shape,
        "typestr": _carrier(source.dtype).str,
        "version": 3,
    }
    carrier: Any = np.asarray(SimpleNamespace(__array_interface__=layout, owner=source))
    capsule = carrier.__dlpack__(max_version=max_version) if is_versioned else carrier.__dlpack__()
    header_of(capsule).code = _CODE_OF[array.dtype]
    if is_versioned and copy:
        _VersionedDLTensor.from_address(_pointer(capsule, _name(capsule))).flags |= _IS_COPIED
    return capsule


def _carrier(dtype: DType) -> DType:
    return dtype if dtype.kind == "c" else np.dtype(f"u{dtype.itemsize}")
