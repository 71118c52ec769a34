"""One GPU. All its work goes on CUDA's legacy default stream, so it is ordered across threads."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modfs.runtime import Device, Op, Spec, extend

_log = logging.getLogger(__name__)

_DLPACK_CUDA, _DLPACK_LEGACY_STREAM = 2, 1
_STAGING_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class _Bits:
    """bfloat16 or float8 data, held as unsigned integers of the same width."""

    array: Any
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Any:
        return self.array.shape

    @property
    def base(self) -> Any:
        return self.array.base


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which CuPy holds this one."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")


def _wrapped(array: Any, dtype: np.dtype[Any]) -> Any:
    return array if array.dtype == dtype else _Bits(array, dtype)


def _bare(data: Any) -> Any:
    return data.array if isinstance(data, _Bits) else data


class GPU(Device):
    """A CUDA device, whose kernels are the op table's with CuPy in place of NumPy.

    A context finds these by itself, as `/gpu:0` and so on. The methods are those of `rt.Device`.

    Args:
        index: CUDA's number for the device.

    Raises:
        ImportError: CuPy is not installed.
    """

    abi_version = 1
    holds_arrays = True

    def __init__(self, index: int) -> None:
        import cupy
        import cupyx

        self.name = f"/job:localhost/task:0/device:GPU:{index}"
        self.dlpack_device = _DLPACK_CUDA, index
        self._index = index
        self._cupy = cupy
        self._empty_pinned = cupyx.empty_pinned

    @classmethod
    def discover(cls) -> list[GPU]:
        """Return the GPUs, of which there are none without CuPy or a driver."""
        try:
            import cupy

            count = cupy.cuda.runtime.getDeviceCount()
        except (ImportError, RuntimeError) as error:
            _log.debug("no GPU can be used: %s", error)
            return []
        return [cls(index) for index in range(count)]

    def put(self, array: NDArray[Any]) -> Any:
        carrier = _carrier(array.dtype)
        source = np.ascontiguousarray(array).reshape(-1).view(carrier)
        step = _STAGING_BYTES // carrier.itemsize
        with self._current() as stream:
            result = self._cupy.empty(array.shape, carrier)
            for start in range(0, source.size, step):
                block = source[start : start + step]
                staged = self._empty_pinned(block.shape, carrier)
                staged[...] = block
                result.reshape(-1)[start : start + step].set(staged)
                stream.synchronize()  # The pinned block is about to return to its pool.
        return _wrapped(result, array.dtype)

    def get(self, data: Any) -> NDArray[Any]:
        array = _bare(data)
        if not array.size:
            return np.empty(data.shape, data.dtype)
        with self._current():
            host: NDArray[Any] = array.get(out=self._empty_pinned(array.shape, array.dtype))
        dtype: np.dtype[Any] = data.dtype
        return host.view(dtype)

    def execute(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        assert op.kernel is not None
        if op.returns_input:
            return inputs[-1]
        plain_attrs = {name: value for name, value in attrs.items() if name != "out"}
        if _needs_host(op, inputs, plain_attrs):
            return self.put(extend.cpu(0).execute(op, list(map(self.get, inputs)), plain_attrs))
        with self._current():
            return self._cupy.asarray(op.kernel(self._cupy, *inputs, **attrs))

    def synchronize(self) -> None:
        with self._current() as stream:
            stream.synchronize()

    def to_dlpack(
        self, data: Any, *, stream: Any, max_version: tuple[int, int] | None, copy: bool | None
    ) -> Any:
        array = _bare(data)
        if copy is False and not array.flags.c_contiguous:
            raise BufferError("this tensor is not compact and row-major, so it needs a copy")
        with self._current():
            lent = array.copy() if copy or not array.flags.c_contiguous else array.view()
            # CuPy has the consumer's stream wait for the current one, which is ours.
            capsule = lent.__dlpack__(stream=stream, max_version=max_version)
        extend.set_capsule_dtype(capsule, data.dtype)
        self._drain_on_release(lent)
        return capsule

    def from_dlpack(self, source: Any, *, copy: bool | None) -> tuple[Any, Spec]:
        with self._current():
            # The producer makes our stream wait for its own.
            capsule = extend.capsule_of(source, copy=copy, stream=_DLPACK_LEGACY_STREAM)
            if capsule is source:
                self._drain()  # A bare capsule does not say which stream fills it.
            dtype = extend.capsule_dtype(capsule)
            extend.set_capsule_dtype(capsule, _carrier(dtype))
            borrowed = self._cupy.from_dlpack(capsule)
            self._drain_on_release(borrowed)
            array = borrowed.copy() if copy or not borrowed.flags.c_contiguous else borrowed
        return _wrapped(array, dtype), Spec(dtype, array.shape)

    @contextlib.contextmanager
    def _current(self) -> Iterator[Any]:
        """Choose this GPU and its stream, whatever the caller's own CuPy code has chosen."""
        with self._cupy.cuda.Device(self._index), self._cupy.cuda.Stream.null as stream:
            yield stream

    def _drain(self) -> None:
        """Wait for every stream, other libraries' too."""
        self._cupy.cuda.Device(self._index).synchronize()

    def _drain_on_release(self, shared: Any) -> None:
        """Keep shared memory from its allocator while the other side's stream may be reading it."""
        weakref.finalize(shared, self._drain).atexit = False


def _needs_host(op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
    """Whether CuPy lacks the kernel for these dtypes."""
    result = op.infer(tuple(Spec(data.dtype, data.shape) for data in inputs), attrs)
    if op.scatters and result.dtype.kind != "f":
        return True
    return any(_carrier(each.dtype) != each.dtype for each in (*inputs, result))
