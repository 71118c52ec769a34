"""What a device plugin needs beyond `modfs.runtime`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from types import MappingProxyType
from typing import Any, Protocol

from modfs.errors import InvalidArgument
from modfs.runtime import op
from modfs.runtime.devices.base import Device, cpu
from modfs.runtime.devices.capsules import capsule_dtype, capsule_of, set_capsule_dtype
from modfs.runtime.devices.subgraphs import Subgraph
from modfs.runtime.execution.buffers import Buffer
from modfs.runtime.ops.libraries import library_sources
from modfs.runtime.tensors import Tensor, Variable

__all__ = [
    "OPS",
    "Subgraph",
    "VariableKeeper",
    "capsule_dtype",
    "capsule_of",
    "cpu",
    "data_of",
    "keep_elsewhere",
    "library_sources",
    "set_capsule_dtype",
]

OPS: Mapping[str, op.Op] = MappingProxyType(op.OPS)
"""Every op by its name, with those of the libraries that are loaded. It is read-only."""


def data_of(value: Tensor | Variable) -> tuple[Device, Any]:
    """Return a value's device, and its data in the form that the device gave it.

    This waits for the value to be computed. No later op overwrites the data, and nor may you.

    Args:
        value: A tensor, or a variable, whose present value is taken.

    Raises:
        InvalidArgument: It is neither.
        Error: Whatever kept the value from being computed.
    """
    if not isinstance(value, Tensor | Variable):
        raise InvalidArgument(f"only a tensor or a variable has data, not {value!r:.60}")
    held = value._snapshot()
    return held._buffer.device, held._buffer.share()


class VariableKeeper(Protocol):
    """Holds a variable's value outside the variable, where others may change it too.

    Each use of the variable takes the lock, loads, stores if the value has changed, and lets go.
    One thread of a process does so at a time. Whatever these methods raise, that use raises.
    A forked child goes on calling the same keeper, which must raise if it cannot work there.
    """

    def lock(self) -> AbstractContextManager[object]:
        """Return a context manager that keeps every other user of the value out."""

    def load(self) -> Any:
        """Return the value, as data of the variable's device, with its dtype and shape."""

    def store(self, data: Any) -> None:
        """Replace the value.

        Args:
            data: Data of the variable's device. You may keep it: nothing will write to it.
        """


def keep_elsewhere(variable: Variable, keeper: VariableKeeper) -> None:
    """Make every read, update, save and restore of a variable go through a keeper.

    Call it once, before other threads have the variable. A pickle of the variable has its value
    and no keeper.

    Args:
        variable: From now on its value is what `keeper.load()` gives. To start from the value that
            it has, give `data_of(variable)` to the keeper first.
        keeper: What holds the value.

    Raises:
        InvalidArgument: `variable` is not an `rt.Variable`, or it has a keeper already.
    """
    if not isinstance(variable, Variable) or variable._is_kept_elsewhere:
        raise InvalidArgument(f"{variable!r:.60} must be a variable that has no keeper yet")
    variable._new_lock = functools.partial(_KeeperLock, variable, keeper)
    variable._lock = variable._new_lock()


class _KeeperLock:
    """A reentrant lock that loads a variable's value first, and stores a new one last.

    The runtime reads and changes a variable only under its lock, so it needs to know no more.
    """

    def __init__(self, variable: Variable, keeper: VariableKeeper) -> None:
        self._variable = variable
        self._keeper = keeper
        self._threads = threading.RLock()
        self._entries: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as undo:
            undo.enter_context(self._threads)
            if not self._entries:
                undo.enter_context(self._keeper.lock())
                old = self._variable._latest._buffer
                loaded = self._keeper.load()
                self._variable._latest = Tensor(Buffer(old.device, old.spec, loaded))
                undo.callback(self._store_if_changed, loaded)
            self._entries.append(undo.pop_all())

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()

    def _store_if_changed(self, loaded: Any) -> None:
        buffer = self._variable._latest._buffer
        if buffer.settle() is None and buffer.data is not loaded:
            self._keeper.store(buffer.share())
