"""Keras's variables, and the objects that hold them. Keras itself is never imported."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from modfs.checkpoint.format.tensors import Shape
from modfs.checkpoint.frameworks.objects import Parts
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.dtypes import Array

_NUMBERED = re.compile(r"([^./]+?)(?:_([0-9]{1,9}))?(?=[./]|$)")


def _keras() -> Any:
    keras = sys.modules.get("keras")
    return keras if hasattr(keras, "Variable") else None  # Keras 2 has none of its own.


class _KerasKind(ArrayKind):
    name = "numpy"  # What a variable loads as, so that no reader needs Keras.

    def owns(self, cls: type) -> bool:
        return bool(keras := _keras()) and issubclass(cls, keras.Variable)

    def describe(self, array: Any) -> tuple[str, Shape]:
        return array.dtype, tuple(array.shape)

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.numpy())

    def from_numpy(self, array: Array, device: Any) -> Array:
        return array

    def is_mutable(self, array: Any) -> bool:
        return True

    def assign(self, array: Any, values: Array) -> Any:
        array.assign(values)
        return array


KERAS = _KerasKind()


def keras_parts(value: Any) -> Parts | None:
    """Take apart a layer, model, optimizer or metric by position, since Keras's names drift."""
    if not (keras := _keras()):
        return None
    if not isinstance(value, keras.Layer | keras.Optimizer | keras.Metric):
        return None
    return Parts({"variables": list(value.variables)}, lambda _: value)


def renumbering(layer: Any, saved: Collection[Any], live: Collection[Any]) -> dict[Any, Any] | None:
    """Map the saved names of a layer that is a PyTorch module to its own.

    Keras numbers layers across the process, so one model's `dense` is the next one's `dense_2`.
    """
    if not ((keras := _keras()) and isinstance(layer, keras.Layer)):
        return None
    was, now = _by_rank(saved), _by_rank(live)
    is_alike = was.keys() == now.keys() and len(was) == len(saved) == len(live)
    return {old: now[ranked] for ranked, old in was.items()} if is_alike else None


def _by_rank(names: Collection[Any]) -> dict[str, Any]:
    numbers = defaultdict(set)
    for name in names:
        for stem, number in _NUMBERED.findall(str(name)):
            numbers[stem].add(int(number or 0))
    ranks = {stem: {n: rank for rank, n in enumerate(sorted(ns))} for stem, ns in numbers.items()}

    def ranked(step: re.Match[str]) -> str:
        return f"{step[1]}_{ranks[step[1]][int(step[2] or 0)]}"

    return {_NUMBERED.sub(ranked, str(name)): name for name in names}
