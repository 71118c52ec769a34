"""Which workers are a context's tasks."""

from __future__ import annotations

import atexit
import itertools
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from modfs import runtime as rt
from modfs.errors import InvalidArgument, Unavailable, Unimplemented

try:
    from distributed import Client, LocalCluster
except ImportError as error:
    raise Unimplemented("remote devices need Dask: pip install 'modfs[dask]'") from error

from modfs_dask import tasks
from modfs_dask.device import RemoteDevice

_DEFAULT_WORKERS = 2


class Connection:
    """A client, and whatever was opened to get it. A caller's own client is never closed."""

    def __init__(self, target: Client | str | None, workers: int, timeout: float) -> None:
        self.target = target
        self.cluster: Any = None
        self.client: Any = target
        with ExitStack() as opened:
            if target is None:
                self.cluster = opened.enter_context(local_cluster(workers))
            if not isinstance(target, Client):
                self.client = _client(target or self.cluster, timeout)
                opened.callback(self.client.close)
            self._opened = opened.pop_all()
        if self.client is not target:
            atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._opened.close()

    def find_workers(self, wanted: int | Sequence[str] | None, timeout: float) -> dict[str, str]:
        """Return the identity of each worker's process, by its address."""
        if self.client.status != "running" or self.client.asynchronous:
            raise Unavailable("the Dask client must be open, and not asynchronous")
        try:
            if isinstance(wanted, int) and self.cluster is not None:
                self.cluster.scale(wanted)
                self.cluster.sync(lambda: self.cluster)  # Awaiting it finishes the scaling.
            if wanted is None or isinstance(wanted, int):
                self.client.wait_for_workers(wanted or 1, timeout)
            known = sorted(self.client.nthreads())
            addresses = known if wanted is None or isinstance(wanted, int) else list(wanted)
            answers = self.client.sync(
                self.client.run,
                tasks.worker_id_of,
                workers=[address for address in addresses if address in known],
                on_error="return",
                callback_timeout=timeout,
            )
        except OSError as error:
            raise Unavailable(f"the cluster's workers did not answer: {error}") from error
        found = {a: answers[a] for a in addresses if isinstance(answers.get(a), str)}
        missing = [address for address in addresses if address not in found]
        is_short = len(found) < wanted if isinstance(wanted, int) else wanted and missing
        if is_short or not found:
            reasons = [f"{a} ({answers.get(a, 'it is not in the cluster')})" for a in missing]
            raise Unavailable(f"cannot use the workers at {', '.join(reasons)}")
        return found


class Job:
    """A context's tasks. No number is used twice, so a name always means the same process."""

    def __init__(self) -> None:
        self.connection: Connection | None = None
        self.devices: dict[str, RemoteDevice] = {}
        """By the identities of their workers."""
        self._numbers = itertools.count()

    def update(
        self, context: rt.Context, to: Connection | None, workers: dict[str, str], timeout: float
    ) -> None:
        for worker_id in self.devices.keys() - workers.values():
            device = self.devices.pop(worker_id)
            device.lost = device.lost or "its task was removed"
            context.remove_device(device.name)
        if to is not None:
            for address, worker_id in workers.items():
                if worker_id not in self.devices:
                    name = f"/job:worker/task:{next(self._numbers)}/device:CPU:0"
                    device = RemoteDevice(name, to.client, address, worker_id, timeout)
                    context.add_device(device)
                    self.devices[worker_id] = device
                self.devices[worker_id].timeout = timeout
        previous, self.connection = self.connection, to
        if previous is not None and previous is not to:
            previous.close()


_lock = threading.Lock()
_jobs: weakref.WeakKeyDictionary[rt.Context, Job] = weakref.WeakKeyDictionary()


def connect(
    context: rt.Context,
    client: Client | str | None = None,
    *,
    workers: int | Sequence[str] | None = None,
    timeout: float = 60.0,
) -> list[str]:
    """Give a context a device for each worker of a cluster, and return their names.

    Call it again to update the tasks: those that stay keep their names and their values. If it
    fails, the tasks are as they were.

    Args:
        context: The context that gets the devices, from `/job:worker/task:0/device:CPU:0` up.
        client: A Dask client or a scheduler's address. Without one, this uses the context's present
            cluster, or starts one on loopback.
        workers: How many workers to wait for and use, or a list of their addresses. By default all,
            or two in a new cluster. A cluster that this started is resized to a number.
        timeout: Seconds to wait for the scheduler, for workers to arrive, and later for a worker
            that has gone silent.

    Raises:
        InvalidArgument: An argument is of the wrong type or out of range, or the address is
            malformed.
        Unavailable: The scheduler or the workers do not answer in time, or the client is closed or
            asynchronous.
    """
    _check(context, client, workers, timeout)
    with _lock:
        job = _jobs.setdefault(context, Job())
        connection = job.connection
        if connection is None or not _is_same(connection, client):
            count = workers if isinstance(workers, int) else _DEFAULT_WORKERS
            connection = Connection(client, count, timeout)
        try:
            found = connection.find_workers(workers, timeout)
        except BaseException:
            if connection is not job.connection:
                connection.close()
            raise
        if isinstance(workers, int):
            survivors_first = sorted(found.items(), key=lambda item: item[1] not in job.devices)
            found = dict(survivors_first[:workers])
        job.update(context, connection, found, timeout)
        return [device.name for device in job.devices.values()]


def disconnect(context: rt.Context) -> None:
    """Remove a context's tasks, and close the client and the cluster if `connect` opened them.

    Using a value on those tasks then raises `Unavailable`.

    Args:
        context: A context. If it is not connected, nothing happens.
    """
    with _lock:
        if job := _jobs.get(context):
            job.update(context, None, {}, 0)


def local_cluster(workers: int) -> Any:
    """Start worker processes that listen on loopback only."""
    return LocalCluster(  # type: ignore[no-untyped-call]
        n_workers=workers,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        # Even with no dashboard there is an HTTP server, which would compete for port 8787.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def _client(target: Any, timeout: float) -> Any:
    try:
        return Client(target, timeout=timeout, set_as_default=False)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise Unavailable(f"cannot reach a Dask scheduler at {target}: {error}") from error
    except ValueError as error:
        raise InvalidArgument(f"{target!r} is not a scheduler's address: {error}") from error


def _is_same(connection: Connection, client: Client | str | None) -> bool:
    """Whether `client` leads to the cluster that is connected already."""
    if client is None or client == connection.target:
        return True
    if connection.client.status != "running":
        return False
    address = client if isinstance(client, str) else getattr(client.scheduler, "address", None)
    return bool(address == connection.client.scheduler.address)


def _check(context: object, client: object, workers: object, timeout: object) -> None:
    if not isinstance(context, rt.Context):
        raise InvalidArgument(f"connect takes an rt.Context first, not {context!r}")
    if not (client is None or (isinstance(client, Client | str) and client)):
        raise InvalidArgument(f"client must be a Client or a scheduler's address, not {client!r}")
    is_count = type(workers) is int and workers > 0
    is_list = isinstance(workers, list | tuple) and {type(item) for item in workers} == {str}
    if not (workers is None or is_count or is_list):
        raise InvalidArgument(f"workers must be 1 or more, or a list of addresses, not {workers!r}")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
