"""A source of random numbers, whose whole state is one variable."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.graphs.inference import infer
from modfs.runtime.op import Op
from modfs.runtime.ops import random, rules
from modfs.runtime.ops.shapes import as_vector
from modfs.runtime.specs import as_dtype
from modfs.runtime.tensors import Variable

_ONE_DRAW = np.array([0, 1], random.STATE.dtype)


class Generator:
    """Draws random numbers that depend only on a seed and on how many draws came before.

    A draw is two ops, one of which updates the variable `state`. So a function or a graph draws
    afresh each time that it runs, and a checkpoint of the generator resumes exactly. The variable
    lives on the chosen device, or else on the CPU.

    Args:
        seed: An integer from 0 to 2**64 - 1.

    Raises:
        InvalidArgument: The seed is anything else.
    """

    def __init__(self, seed: int) -> None:
        if type(rules.plain(seed)) is not int or not 0 <= int(seed) < 1 << 64:
            raise InvalidArgument(f"a seed is an integer from 0 to 2**64 - 1, not {seed!r:.60}")
        self._state = Variable([int(seed), 0], random.STATE.dtype, name="random_state")

    @property
    def state(self) -> Variable:
        """Two uint64s: the seed, and the number of draws so far."""
        return self._state

    def uniform(self, shape: Any = (), dtype: Any = "float32") -> Any:
        """Draw numbers that are at least 0 and less than 1.

        Args:
            shape: The sizes, as integers, scalar values or a vector of integers.
            dtype: A floating dtype of 16 bits or more.

        Raises:
            InvalidArgument: The shape or the dtype is not valid.
        """
        return self._draw(random.UNIFORM, shape, dtype=as_dtype(dtype))

    def normal(self, shape: Any = (), dtype: Any = "float32") -> Any:
        """Draw from the normal distribution with a mean of 0 and a variance of 1.

        Args:
            shape: The sizes, as integers, scalar values or a vector of integers.
            dtype: A floating dtype of 16 bits or more. Even float64 gets only float32's digits.

        Raises:
            InvalidArgument: The shape or the dtype is not valid.
        """
        return self._draw(random.NORMAL, shape, dtype=as_dtype(dtype))

    def integers(self, low: int, high: int, shape: Any = ()) -> Any:
        """Draw int64s that are at least `low` and less than `high`.

        Args:
            low: A Python integer.
            high: Another, which exceeds `low` by at most 2**32.
            shape: The sizes, as integers, scalar values or a vector of integers.

        Raises:
            InvalidArgument: The range or the shape is not valid.
        """
        return self._draw(random.INTEGERS, shape, low=rules.plain(low), high=rules.plain(high))

    def state_dict(self) -> dict[str, Any]:
        """Return the state as it is now, which is what a checkpoint stores."""
        return {"state": self._state.read()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. The variable stays the same, so traced functions follow.

        Args:
            state_dict: What `state_dict` returned, or a checkpoint's copy of that.

        Raises:
            InvalidArgument: It is not the state of a generator.
        """
        if not isinstance(state_dict, Mapping) or set(state_dict) != {"state"}:
            raise InvalidArgument(f"{state_dict!r:.60} is not the state of a generator")
        self._state.assign(state_dict["state"])

    def _draw(self, op: Op, shape: Any, **attrs: Any) -> Any:
        sizes = as_vector(shape)
        infer(op, random.STATE, sizes, **attrs)  # So that a refused draw leaves the state alone.
        return op(self._state.assign_add(_ONE_DRAW), sizes, **attrs)
