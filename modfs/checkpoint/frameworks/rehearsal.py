"""Trying an object's own `load_state_dict` on a twin of it, whose large arrays have no values.

Only that code knows what the object takes. `copy.deepcopy` will not do for the twin: it would copy
every weight, leave hooks bound to the original, and run code that joins process groups.
"""

from __future__ import annotations

import copy
import functools
import logging
import random
import re
import sys
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any, NoReturn, TypeVar

import numpy as np

from modfs.checkpoint.format.tensors import SMALL, StoredTensor
from modfs.checkpoint.format.tree import fill
from modfs.checkpoint.format.values import is_plain_value
from modfs.checkpoint.frameworks.objects import random_state
from modfs.dtypes import DTYPES

_T = TypeVar("_T")

_MAX_OBJECTS = 2_000_000
_SHARED = (
    type,
    Enum,
    types.ModuleType,
    np.dtype,
    np.ufunc,
    logging.Logger,
    re.Pattern,
    range,
    slice,
)
_NEEDS_VALUES = re.compile(r"\bmeta\b", re.IGNORECASE)


class Inconclusive(Exception):
    """The rehearsal needed what a twin lacks: an array's values, or such a thing as a file."""


def rehearse(target: Any, act: Callable[[Any], _T]) -> _T:
    """Call `act` with a twin of the target. The global random generators keep their states."""
    modules = [random, np.random, getattr(sys.modules.get("torch"), "random", None)]
    states = [(each, each.get()) for each in map(random_state, modules) if each]
    try:
        with warnings.catch_warnings(action="ignore"):  # They would be about the placeholders.
            return act(_Twins().of(target))
    except Exception as error:
        needs_values = isinstance(error, RuntimeError | TypeError) and _NEEDS_VALUES.search(
            str(error)
        )
        if needs_values or isinstance(error, RecursionError) or "_Untouchable" in str(error):
            raise Inconclusive from error
        raise
    finally:
        for generator, state in states:
            generator.set(state)


def placeholders(skeleton: Any, kind: str | None = None) -> Any:
    """Return a saved state with arrays that take no memory, and hold no values of its own."""

    def placeholder(tensor: StoredTensor) -> Any:
        spec, torch = tensor.spec, sys.modules.get("torch")
        if torch and (kind or spec.kind) == "torch":
            return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
        try:
            return np.zeros(spec.shape, DTYPES[spec.dtype])
        except MemoryError:
            raise Inconclusive from None

    return fill(skeleton, placeholder)


class _Untouchable:
    """Stands for what cannot be copied, and must not be shared."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Inconclusive

    __getattr__ = __setattr__ = __call__ = __iter__ = __getitem__ = __setitem__ = _refuse
    __enter__ = __exit__ = __next__ = __len__ = _refuse


class _Twins:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}
        self._torch: Any = sys.modules.get("torch")

    def of(self, value: Any) -> Any:
        if isinstance(value, _SHARED) or (is_plain_value(value) and not isinstance(value, set)):
            return value
        if id(value) not in self._made:
            if len(self._made) > _MAX_OBJECTS:
                raise Inconclusive
            self._remember(value, self._make(value))
        return self._made[id(value)][1]

    def _remember(self, value: Any, twin: _T) -> _T:
        self._made[id(value)] = value, twin
        return twin

    def _make(self, value: Any) -> Any:
        cls: Any = type(value)
        if self._torch and issubclass(cls, self._torch.Tensor):
            return self._tensor(value)
        if cls is np.ndarray:
            return value.copy() if value.nbytes < SMALL else np.zeros(value.shape, value.dtype)
        if issubclass(cls, dict | list | deque | set):
            return self._container(value)
        if issubclass(cls, tuple):
            return getattr(cls, "_make", cls)([self.of(item) for item in value])
        if cls is types.FunctionType:
            return self._function(value)
        if cls is types.MethodType:
            return types.MethodType(value.__func__, self.of(value.__self__))
        if cls is types.BuiltinFunctionType and isinstance(
            value.__self__, (*_SHARED, types.NoneType)
        ):
            return value
        if cls is functools.partial:
            return cls(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if cls is weakref.ref and value() is not None:
            return weakref.ref(self.of(value()))
        if cls is bytearray or random_state(value):
            return copy.deepcopy(value)
        if cls.__module__.partition(".")[0] == "jaxlib" or cls.__module__ == "torch":
            return value  # JAX's arrays, and constants such as `torch.strided`.
        return self._instance(value)

    def _tensor(self, tensor: Any) -> Any:
        torch = self._torch
        if torch.nn.parameter.is_lazy(tensor):
            return type(tensor)(tensor.requires_grad, device="meta", dtype=tensor.dtype)
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin

    def _container(self, value: Any) -> Any:
        if hasattr(value, "__dict__") and type(value).__module__ != "collections":
            return _Untouchable()  # Such a subclass may pass changes on to its owner.
        twin = self._remember(value, copy.copy(value))
        if isinstance(value, dict):
            for key, child in value.items():
                twin[key] = self.of(child)
        elif not isinstance(value, set):
            twin.clear()
            twin.extend([self.of(item) for item in value])
        return twin

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """A hook may reach its object through a closure or a global."""
        code, cells = function.__code__, function.__closure__ or ()
        scope, closure = dict(function.__globals__), tuple(types.CellType() for _ in cells)
        twin = self._remember(function, types.FunctionType(code, scope, None, None, closure))
        twin.__defaults__, twin.__kwdefaults__ = self.of(
            (function.__defaults__, function.__kwdefaults__)
        )
        for name in code.co_names:
            if hasattr(type(scope.get(name)), "load_state_dict"):
                scope[name] = self.of(scope[name])
        for new, old in zip(closure, cells, strict=True):
            if old != types.CellType():
                new.cell_contents = self.of(old.cell_contents)
        return twin

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        is_module = self._torch and issubclass(cls, self._torch.nn.Module)
        is_collective = cls.__module__.startswith("torch.distributed") and not is_module
        if is_collective or hasattr(cls, "__del__"):
            return _Untouchable()
        try:
            twin = self._remember(value, object.__new__(cls))
        except TypeError:  # Its state is not in attributes.
            return _Untouchable()
        state: Any = object.__getstate__(value)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, child in list((attributes or {}).items()):
            vars(twin)[name] = self.of(child)
        for name, child in slots.items():
            object.__setattr__(twin, name, self.of(child))
        return twin
