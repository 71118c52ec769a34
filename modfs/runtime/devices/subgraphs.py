"""A subgraph: kernels that one device is given whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from modfs.errors import Error
from modfs.runtime.op import OPS, Op, error_class
from modfs.runtime.specs import Array, Spec


class Instruction(NamedTuple):
    """One kernel, whose inputs have been checked."""

    op: str
    inputs: tuple[int, ...]
    attrs: Mapping[str, Any]


class Subgraph(NamedTuple):
    """Instructions, in order. It can be pickled.

    Its values are numbered: first the inputs, then the constants, then each instruction's result.
    """

    constants: tuple[Array, ...]
    steps: tuple[Instruction, ...]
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
        numbered = list(enumerate(self.steps, len(values)))
        last_use = {value: number for number, each in numbered for value in (*each.inputs, number)}
        for number, (name, reads, attrs) in numbered:
            op = OPS[name]
            try:
                values[number] = execute(op, [values[i] for i in reads], attrs)
            except Error:
                raise
            except Exception as error:
                specs = [self.specs[value] for value in reads]
                raise op.refusal(specs, attrs, error, error_class(error)) from error
            for value in {*reads, number}:
                if last_use[value] == number and value not in self.outputs:
                    del values[value]
        return [values[output] for output in self.outputs]
