"""A piece: kernels that one device is given whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from modfs.errors import Error
from modfs.runtime.op import OPS, Op, error_class
from modfs.runtime.specs import Array, Spec


class Step(NamedTuple):
    """One kernel, whose inputs have been checked."""

    op: str
    inputs: tuple[int, ...]
    attrs: Mapping[str, Any]


class Piece(NamedTuple):
    """Steps, in order. It can be pickled.

    Its values are numbered: first the inputs, then the constants, then each step's result.
    """

    constants: tuple[Array, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    specs: tuple[Spec, ...]
    """The spec of each value."""

    def run(
        self,
        inputs: Sequence[Any],
        put: Callable[[Array], Any],
        execute: Callable[[Op, Sequence[Any], Mapping[str, Any]], Any],
    ) -> list[Any]:
        """Return the outputs, by a device's `put` and `execute`. Values go at their last use."""
        values = dict(enumerate([*inputs, *map(put, self.constants)]))
        steps = list(enumerate(self.steps, len(values)))
        last_use = {value: number for number, step in steps for value in (*step.inputs, number)}
        for number, step in steps:
            op = OPS[step.op]
            try:
                values[number] = execute(op, [values[i] for i in step.inputs], step.attrs)
            except Error:
                raise
            except Exception as error:
                specs = [self.specs[value] for value in step.inputs]
                raise op.refusal(specs, step.attrs, error, error_class(error)) from error
            for value in {*step.inputs, number}:
                if last_use[value] == number and value not in self.outputs:
                    del values[value]
        return [values[output] for output in self.outputs]
