"""The calls by which a pickle would rebuild a tensor or a NumPy value, read as views."""

from __future__ import annotations

import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from modfs.checkpoint.sources.torch.file import Storage
from modfs.checkpoint.sources.torch.pickles import Call, Global, count, fields, integers
from modfs.checkpoint.sources.torch.records import ZipRecord
from modfs.checkpoint.sources.torch.views import View, row_major
from modfs.dtypes import DTYPES, dtype_name

_REBUILD = "torch._utils._rebuild_"
_SUBCLASS = re.compile(r"torch\._?tensor\._rebuild_from_type(_v2)?")
_PLAIN_CLASSES = {"torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"}
_WITHOUT_PLAIN_VALUES = {
    "qtensor": "a quantized tensor",
    "sparse_tensor": "a sparse tensor",
    "nested_tensor": "a nested tensor",
    "meta_tensor_no_storage": "a meta tensor, which has no values",
}
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|_frombuffer|scalar)")
_NUMPY_CODE = re.compile(r"[biufc](1|2|4|8|16)|[SU]\d{1,9}")
_MAX_WRAPPERS = 8


class Skip(Exception):
    """A value is sound, and cannot be rebuilt safely. The message says what it is."""


class Found(NamedTuple):
    kind: str
    dtype: str
    """What it loads as. XLA's tensors can be stored as another."""
    view: View
    origin: ZipRecord | Call
    """Equal views with one origin are tied."""


class Arrays:
    """Each method raises `Skip`, or `ValueError` if the call is malformed."""

    def __init__(self) -> None:
        self._encoded: dict[tuple[str, str], bytes] = {}

    def find(self, call: Any, wrappers: int = 0) -> Found | None:
        """Return the array that a call would make, or None if it makes something else."""
        if type(call) is not Call or wrappers > _MAX_WRAPPERS:
            return None
        if _SUBCLASS.fullmatch(call.name):
            return self._subclass(call, wrappers)
        if numpy := _NUMPY.fullmatch(call.name):
            return None if numpy[1] == "scalar" else self._numpy_array(call)
        if not call.name.startswith(_REBUILD):
            return None
        what = call.name.removeprefix(_REBUILD)
        match what, call.args:
            case "tensor" | "tensor_v2", (Storage() as storage, offset, shape, strides, *rest):
                return _tensor(storage, storage.dtype, offset, shape, strides, *rest[2:3])
            case "tensor_v3", (Storage() as storage, offset, shape, strides, _, _, dtype, *rest):
                return _tensor(storage, torch_dtype(dtype), offset, shape, strides, *rest[:1])
            case "parameter" | "parameter_with_state" | "parameter_v2", (data, *_):
                return self.find(data, wrappers + 1)
            case "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy", (data, dtype, *_):
                found = self.find(data, wrappers + 1)
                return found and found._replace(kind="torch", dtype=torch_dtype(dtype))
            case "tensor" | "tensor_v2" | "tensor_v3", _:
                raise ValueError("a tensor lacks its storage")
        raise Skip(_WITHOUT_PLAIN_VALUES.get(what, f"a tensor that needs {call.name}"))

    def scalar(self, call: Call) -> Any:
        """Return the NumPy scalar that a call would make, or None if it makes something else."""
        if not _NUMPY.fullmatch(call.name):
            return None
        dtype, is_swapped = _numpy_dtype(call.args[0])
        data = self.bytes_of(call.args[1])
        if dtype.kind == "U":
            is_little = (sys.byteorder == "little") != is_swapped
            return data.decode("utf-32-le" if is_little else "utf-32-be", "surrogatepass")
        if dtype.kind == "S":
            return data
        if len(data) != dtype.itemsize:
            raise ValueError("a NumPy scalar is not of its dtype's size")
        out = np.empty((), dtype)
        View(data, _supported(dtype_name(dtype)), 0, (), (), is_swapped).scatter(
            memoryview(data), 0, out
        )
        return out[()]

    def bytes_of(self, value: Any) -> bytes:
        """Return bytes in any of the forms that pickles give them."""
        if type(value) is Call and value.name == "builtins.bytearray":
            value = value.args[0] if value.args else b""
            if type(value) is str:
                value = Call("_codecs.encode", (value, "latin1"))
        match value:
            case bytes():
                return value
            case Call(name="builtins.bytes", args=()):
                return b""
            case Call(name="_codecs.encode", args=(str(text), "latin1" | "latin-1")):
                return self._encode(text, "latin-1")
            case str():  # Python 2's, which happened to be UTF-8.
                return self._encode(value, "utf-8")
        raise Skip("bytes in a form that needs code")

    def _encode(self, text: str, encoding: str) -> bytes:
        if (text, encoding) not in self._encoded:  # Many calls may name one long text.
            self._encoded[text, encoding] = text.encode(encoding)
        return self._encoded[text, encoding]

    def _subclass(self, call: Call, wrappers: int) -> Found | None:
        match call.args:
            case (Global(name=function), Global(name=name), tuple(args), _):
                if name.endswith(".DTensor"):
                    raise Skip("one rank's part of a DTensor")
                # Another class may give the stored numbers another meaning.
                if name not in _PLAIN_CLASSES and trusted_class(name) is None:
                    raise Skip(f"a {name}")
                if function.endswith("wrapper_subclass"):
                    raise Skip(f"a {name}, which is not a plain tensor")
                return self.find(Call(function, args), wrappers + 1)
        return None

    def _numpy_array(self, call: Call) -> Found:
        axes = None
        match call.args, call.state:
            case (Global(name="numpy.ndarray"), *_), (*_, shape, dtype, is_fortran, data):
                pass
            case (Global(name=name), *_), _:
                raise Skip(f"a {name}")
            case (data, dtype, shape, "C" | "F" as order), _:
                is_fortran = order == "F"
            case (data, dtype, shape, "K", order), _:
                is_fortran, axes = False, integers(order)
            case _:
                raise Skip("a NumPy array in an unknown form")
        dtype, is_swapped = _numpy_dtype(dtype)
        name, shape, data = _supported(dtype_name(dtype)), integers(shape), self.bytes_of(data)
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise ValueError("a NumPy array is not of its shape's size")
        step = -1 if is_fortran else 1
        strides = row_major(shape[::step], dtype.itemsize)[::step]
        if axes is not None:
            if sorted(axes) != list(range(len(shape))):
                raise ValueError("a NumPy array's axes are not those of its shape")
            shape, strides = tuple(shape[n] for n in axes), tuple(strides[n] for n in axes)
        return Found("numpy", name, View(data, name, 0, shape, strides, is_swapped), call)


def torch_dtype(value: Any) -> str:
    if type(value) is not Global or not value.name.startswith("torch."):
        raise ValueError("a dtype was expected")
    return _supported(value.name.removeprefix("torch."))


def trusted_class(name: str) -> type | None:
    """Return the class that the program gave to `add_safe_globals` under a name, to look at."""
    if serialization := sys.modules.get("torch.serialization"):
        for entry in getattr(serialization, "get_safe_globals", list)():
            cls, alias = entry if isinstance(entry, tuple) else (entry, None)
            if isinstance(cls, type) and name == (alias or f"{cls.__module__}.{cls.__qualname__}"):
                return cls
    return None


def _tensor(
    storage: Storage, dtype: str, offset: Any, shape: Any, strides: Any, marks: Any = None
) -> Found:
    itemsize = DTYPES[_supported(dtype)].itemsize
    shape, strides = integers(shape), integers(strides)
    marks = {} if marks is None else fields(marks)
    view = View(
        storage.record,
        dtype,
        storage.offset + count(offset) * itemsize,
        shape,
        tuple(step * itemsize * (n > 1) for n, step in zip(shape, strides, strict=True)),
        storage.is_swapped,
        marks.get("conj") is True and dtype.startswith("complex"),
        marks.get("neg") is True and dtype != "bool",
    )
    if 0 not in shape and (view.stop > storage.record.size or view.offset % itemsize):
        raise ValueError("a tensor reaches outside its storage")
    return Found("torch", dtype, view, storage.record)


def _numpy_dtype(call: Any) -> tuple[np.dtype[Any], bool]:
    """Return a dtype in this machine's byte order, and whether the file has the other."""
    match call:
        case Call(name="numpy.dtype", args=(code, *_), state=(_, str(order), *_)):
            is_swapped = order == (">" if sys.byteorder == "little" else "<")
            if type(code) is str and _NUMPY_CODE.fullmatch(code):
                try:
                    return np.dtype(code), is_swapped
                except TypeError:
                    pass
            if type(code) is Global and code.name.startswith("ml_dtypes."):
                return DTYPES[_supported(code.name.rpartition(".")[2])], is_swapped
            if type(code) is str:
                raise Skip(f"a NumPy value of the dtype {code:.20}")
    raise Skip("a NumPy value of an unknown dtype")


def _supported(dtype: str) -> str:
    if dtype not in DTYPES:
        raise Skip(f"the dtype {dtype} is not supported")
    return dtype
