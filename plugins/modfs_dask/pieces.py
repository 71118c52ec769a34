"""A piece of a function, as one task."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from modfs.errors import Unimplemented
from modfs.runtime.devices.base import cpu
from modfs.runtime.devices.pieces import Piece
from modfs.runtime.op import OPS

if TYPE_CHECKING:
    from modfs_dask.device import RemoteData, RemoteDevice


def send(device: RemoteDevice, piece: Piece, inputs: Sequence[RemoteData]) -> list[RemoteData]:
    """Run a piece on a worker, and wait for it."""
    # Dask looks inside tuples for futures and tasks, which is slow, but not inside an object.
    whole = device.submit(_Runner(piece), *inputs).wait()
    if len(piece.outputs) == 1:
        return [whole]
    # Each output gets a future of its own, so that it is freed by itself.
    parts = [device.submit(operator.getitem, whole, index) for index in range(len(piece.outputs))]
    return [part.wait() for part in parts]


class _Runner:
    def __init__(self, piece: Piece) -> None:
        self._piece = piece

    def __call__(self, *inputs: Any) -> Any:
        if missing := sorted({step.op for step in self._piece.steps} - OPS.keys()):
            raise Unimplemented(
                f"the worker has no op {missing[0]}; load its library with rt.load_library"
            )
        outputs = self._piece.run(inputs, cpu(0).put, cpu(0).execute)
        return outputs[0] if len(outputs) == 1 else outputs
