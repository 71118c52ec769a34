"""One worker as a device, and the handles to what it holds."""

from __future__ import annotations

import asyncio
import functools
import operator
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self, TypeVar

from distributed import Client, Future, KilledWorker

from modfs import runtime as rt
from modfs.errors import Error, Internal, Unavailable
from modfs.runtime.extend import Subgraph
from modfs_dask import tasks
from modfs_dask.tasks import Array

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.25
# The scheduler keeps a task's arguments for as long as its result lives.
_MOST_BYTES_IN_A_TASK = 16 * 1024


class RemoteData:
    """The result of a task, which stays on its worker until this handle goes."""

    def __init__(
        self, device: RemoteDevice, future: Future[Any], inputs: Sequence[RemoteData] | None = None
    ) -> None:
        self.device = device
        self.future = future
        self._inputs = inputs
        """What the task reads, and so must outlive it. None once it has finished."""

    def wait(self) -> RemoteData:
        """Wait for the task, and raise what it raised, or `Unavailable` if a worker is lost."""
        if (inputs := self._inputs) is not None:
            involved = {self.device, *(data.device for data in inputs)}
            if error := self.device.watch(self._exception, involved):
                raise error
            self._inputs = None
        return self

    def fetch(self) -> Any:
        """Wait for the task, and bring its result to this process."""
        self.wait()
        device, key = self.device, self.future.key
        # `Client.gather` batches its callers, so one silent worker would hold up all the others.
        reply = device.watch(lambda: device.client.scheduler.gather(keys=[key]))
        if reply["status"] != "OK":
            raise device._unavailable("its worker has died, or has lost the value")
        return reply["data"][key]

    async def _exception(self) -> Any:
        error = await self.future.exception()  # type: ignore[no-untyped-call]
        if isinstance(error, KilledWorker | CancelledError):
            raise error
        return error


class RemoteDevice(rt.Device):
    """The CPU of one worker process. Each call waits for the worker, so errors are in order."""

    def __init__(
        self, name: str, client: Client, address: str, worker_id: str, timeout: float
    ) -> None:
        self.name = name
        self.client: Any = client
        self.address = address
        self.worker_id = worker_id
        self.timeout = timeout
        self.lost: str | None = None
        """Why it can never be used again."""
        self._pid = os.getpid()

    def submit(self, function: Callable[..., Any], *args: Any) -> RemoteData:
        """Start `function(*args)` on this worker, with this process's options, plugins and ops.

        A `RemoteData` among the arguments, or in their lists, tuples and dicts, arrives as its
        value, straight from the worker that has it. Keep the result until you have waited for it.
        """
        inputs: list[RemoteData] = []

        def refer(data: RemoteData) -> tasks.Reference:
            data.device.check()
            inputs.append(data.wait())
            return tasks.Reference(data.device.address, data.future.key)

        self.check()
        future = self.client.submit(
            tasks.PinnedCall(function, self.worker_id),
            *tasks.replace(args, RemoteData, refer),
            key=f"modfs-{uuid.uuid4().hex}",
            pure=False,
            retries=0,
            workers=[self.address],
            allow_other_workers=False,
        )
        return RemoteData(self, future, inputs)

    def put(self, array: Array) -> RemoteData:
        if array.nbytes <= _MOST_BYTES_IN_A_TASK:
            return self.submit(tasks.identity, array).wait()
        (sent,) = self.watch(
            lambda: self.client.scatter([array], workers=[self.address], hash=False)
        )
        # Only a task can tell that the worker is still the same process.
        return self.submit(tasks.identity, RemoteData(self, sent)).wait()

    def get(self, data: RemoteData) -> Array:
        array: Array = data.fetch()
        return array

    def execute(self, op: rt.Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> RemoteData:
        return self.submit(tasks.run_op, op.name, dict(attrs), *inputs).wait()

    def execute_piece(
        self, piece: Subgraph, inputs: Sequence[tuple[rt.Device, Any]]
    ) -> list[RemoteData]:
        reached = [data if self._reaches(at) else self.receive(at, data) for at, data in inputs]
        # Dask looks inside its arguments' tuples, which is slow, but not inside the function.
        whole = self.submit(functools.partial(tasks.run_subgraph, piece), *reached).wait()
        return [whole] if len(piece.outputs) == 1 else self._items(whole, range(len(piece.outputs)))

    def _items(self, whole: RemoteData, indices: Iterable[int]) -> list[RemoteData]:
        """Give items of a sequence a future each, so that each is freed by itself."""
        items = [self.submit(operator.getitem, whole, index) for index in indices]
        return [item.wait() for item in items]

    def _reaches(self, source: rt.Device) -> bool:
        """Whether a task on this worker can read that device's data for itself."""
        return isinstance(source, RemoteDevice) and _scheduler(source) == _scheduler(self)

    def receive(self, source: rt.Device, data: Any) -> Any:
        if self._reaches(source):
            return self.submit(tasks.identity, data).wait()
        return super().receive(source, data)

    def host(self) -> Self:
        return self

    def run(
        self, function: Callable[[list[Array]], tuple[_Result, list[Array]]], handles: Sequence[Any]
    ) -> tuple[_Result, list[RemoteData]]:
        """Do as a `checkpoint.Host` does, so that the worker writes and reads its own shards."""
        whole = self.submit(functools.partial(tasks.run_for_checkpoint, function), *handles).wait()
        result, count = self.submit(operator.getitem, whole, -1).fetch()
        return result, self._items(whole, range(count))

    def check(self) -> None:
        """Raise `Unavailable` if the worker is already known to be lost."""
        if os.getpid() != self._pid:  # The client's thread is not here, so a call would never end.
            self.lost = "a forked child cannot use its parent's connection"
        if self.lost is None and self.client.status != "running":
            self.lost = "its connection to the cluster is closed"
        if self.lost is not None:
            raise self._unavailable(self.lost)

    def watch(
        self, start: Callable[[], Awaitable[Any]], involved: Iterable[RemoteDevice] = ()
    ) -> Any:
        """Make a call of the client's, on its loop, for as long as the workers are alive.

        Left alone, Dask waits for ever for the worker of a pinned task to come back.
        """

        async def race() -> Any:
            work = asyncio.ensure_future(start())
            guards = [asyncio.ensure_future(device._guard()) for device in {self, *involved}]
            try:
                done, _ = await asyncio.wait([work, *guards], return_when=asyncio.FIRST_COMPLETED)
                return (work if work in done else done.pop()).result()
            except asyncio.CancelledError as error:
                raise CancelledError from error
            finally:
                for task in (work, *guards):
                    if not task.cancel() and not task.cancelled():
                        task.exception()  # Or asyncio would log it.

        self.check()
        try:
            return self.client.sync(race)
        except Error:
            raise
        except (CancelledError, KilledWorker, OSError) as error:
            raise self._unavailable(f"the cluster lost it ({error!r})") from error
        except Exception as error:
            self.check()
            raise Internal(f"{self.name}: Dask failed ({error!r})") from error

    async def _guard(self) -> None:
        """Raise once the worker has left the cluster, or has been silent for too long."""
        heartbeat, heard = None, time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self.check()
            cluster = await asyncio.wait_for(
                self.client.scheduler.identity(n_workers=-1), self.timeout
            )
            worker = cluster["workers"].get(self.address)
            if worker is None:
                self.lost = "its worker has died or left the cluster"
                self.check()
            elif worker["last_seen"] != heartbeat:
                heartbeat, heard = worker["last_seen"], time.monotonic()
            elif time.monotonic() - heard > self.timeout:
                raise self._unavailable(f"its worker has been silent for {self.timeout:g} s")

    def _unavailable(self, reason: str) -> Unavailable:
        return Unavailable(f"{self.name}, at {self.address}, is unavailable: {reason}")


def _scheduler(device: RemoteDevice) -> str:
    device.check()
    return str(device.client.scheduler.address)
