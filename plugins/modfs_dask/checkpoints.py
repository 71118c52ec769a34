"""A worker as the host of a checkpoint's arrays, which it writes and reads itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from modfs.runtime.specs import Array

if TYPE_CHECKING:
    from modfs_dask.device import RemoteData, RemoteDevice

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class WorkerHost:
    device: RemoteDevice

    def run(
        self,
        function: Callable[[list[Array]], tuple[_Result, list[Array]]],
        handles: Sequence[RemoteData],
    ) -> tuple[_Result, list[RemoteData]]:
        submit = self.device.submit
        outcome = submit(function, list(handles)).wait()
        result, count = submit(_summary, outcome).fetch()
        arrays = [submit(_array, outcome, number) for number in range(count)]
        return result, [array.wait() for array in arrays]


def _summary(outcome: tuple[Any, list[Array]]) -> tuple[Any, int]:
    result, arrays = outcome
    return result, len(arrays)


def _array(outcome: tuple[Any, list[Array]], number: int) -> Array:
    return outcome[1][number]
