"""A subgraph: kernels that one device is given whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from modfs.errors import Error
from modfs.runtime.op import OPS, Op, error_class
from modfs.runtime.specs import Array, Spec


class Instruction(NamedTuple):
    """One kernel, whose inputs have been checked.

    Args:
        op: The op's name, which is a key of `extend.OPS`.
        inputs: The numbers of the values that it reads.
        attrs: Its attributes.
    """

    op: str
    inputs: tuple[int, ...]
    attrs: Mapping[str, Any]


class Subgraph(NamedTuple):
    """The kernels that `Device.execute_piece` is given. It can be pickled.

    Its values are numbered: first the inputs, then the constants, then each instruction's result.

    Args:
        constants: Small arrays that travel with it.
        steps: The instructions, in order. Each has an `op` by name, the numbers of its `inputs`,
            and `attrs`.
        outputs: The numbers of the values to return.
        specs: The spec of each value.
    """

    constants: tuple[Array, ...]
    steps: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    specs: tuple[Spec, ...]

    def run(
        self,
        inputs: Sequence[Any],
        put: Callable[[Array], Any],
        execute: Callable[[Op, Sequence[Any], Mapping[str, Any]], Any],
    ) -> list[Any]:
        """Run the instructions one by one, and return the outputs. Values go at their last use.

        Args:
            inputs: The data of each input, on the device that is to run it.
            put: That device's `put`, for the constants.
            execute: That device's `execute`.

        Raises:
            Error: A kernel failed. Any other exception becomes one that names the op, as in a call
                of the op.
        """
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
