"""What runs on the workers."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from distributed import Worker, get_worker, secede
from distributed.worker import get_data_from_worker

from modfs import runtime as rt
from modfs.errors import Internal, Unavailable, Unimplemented
from modfs.extend import Setup
from modfs.runtime.extend import OPS, Subgraph, cpu, library_sources

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_PATIENCE_SECONDS = 0.5
_BUSY_SECONDS = 0.05
_setup_lock = threading.Lock()


@dataclass(frozen=True)
class Reference:
    """Where a value is.

    The scheduler does not see through this as it does through a future. So it remembers no chain
    of dependencies, which would grow with each step of training, and has no way to recompute.
    """

    address: str
    key: Any

    def resolve(self) -> Any:
        worker = get_worker()
        try:
            if worker.address == self.address:
                return worker.data[self.key]
            loop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
            transfer = asyncio.run_coroutine_threadsafe(self._transfer(worker), loop)
            if not futures.wait([transfer], _PATIENCE_SECONDS).done:
                # The peer may be dead, and other tasks must not queue behind the wait for it.
                with suppress(KeyError):  # This thread has left the pool already.
                    secede()  # type: ignore[no-untyped-call]
            return transfer.result()
        except (KeyError, OSError) as error:
            raise Unavailable(f"a value on the worker at {self.address} is lost") from error

    async def _transfer(self, worker: Worker) -> Any:
        while True:
            reply: Any = await get_data_from_worker(
                worker.rpc, [self.key], self.address, who=worker.address
            )
            if reply["status"] != "busy":
                return reply["data"][self.key]
            await asyncio.sleep(_BUSY_SECONDS)


class PinnedCall:
    """A function, the one process that may run it, and the set-up that it needs there."""

    def __init__(self, function: Callable[..., Any], worker_id: str) -> None:
        self.function = function
        self.worker_id = worker_id
        self.setup = Setup.capture()
        self.libraries = library_sources()

    def __call__(self, *args: Any) -> Any:
        worker = get_worker()
        if worker.id != self.worker_id:  # A nanny can start another at the same address.
            raise Unavailable(f"the worker at {worker.address} was restarted, and lost its values")
        with _setup_lock:
            self.setup.apply()
            for source in self.libraries:
                rt.load_library(source)
        return self.function(*replace(args, Reference, Reference.resolve))


def replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Change each instance of `kind`, however deep it is in plain lists, tuples and dicts."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(replace(item, kind, change) for item in value)
    if type(value) is dict:
        return {key: replace(item, kind, change) for key, item in value.items()}
    return value


def run_op(name: str, attrs: Mapping[str, Any], *inputs: Any) -> Any:
    _require_kernels([name])
    op = OPS[name]
    result = cpu(0).execute(op, inputs, attrs)
    specs = tuple(rt.Spec(array.dtype, array.shape) for array in inputs)
    given, promised = rt.Spec(result.dtype, result.shape), op.infer(specs, attrs)
    if given[:2] != promised[:2]:
        reason = f"its kernel gave {given}, and its shape rule {promised}"
        raise op.refusal(specs, attrs, reason, Internal)
    return result


def run_subgraph(subgraph: Subgraph, *inputs: Any) -> Any:
    """Return the outputs. A lone one comes bare, which saves the task that would pick it out."""
    _require_kernels(step.op for step in subgraph.steps)
    outputs = subgraph.run(inputs, cpu(0).put, cpu(0).execute)
    return outputs[0] if len(outputs) == 1 else outputs


def _require_kernels(names: Iterable[str]) -> None:
    for name in names:
        if name not in OPS or OPS[name].kernel is None:
            advice = "load its library with rt.load_library"
            raise Unimplemented(f"the worker has no op {name}; {advice}")


def run_for_checkpoint(function: Callable[..., Any], *arrays: Any) -> list[Any]:
    """Return the new arrays, which stay here, and last what the client fetches."""
    result, made = function(list(arrays))
    return [*made, (result, len(made))]


def identity(array: Any) -> Any:
    return array


def worker_id_of(dask_worker: Worker) -> str:
    return str(dask_worker.id)
