"""Where and when ops run, and the scopes that one thread is inside."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Protocol, Self, get_args

from modfs.errors import AlreadyExists, Error, InvalidArgument, NotFound, Unavailable
from modfs.runtime.devices.base import Device, cpu, full_name, local_kind
from modfs.runtime.devices.plugins import available_devices, devices_of
from modfs.runtime.execution.pending import OpQueue, PendingOp, QueuedRun
from modfs.runtime.op import Op

Placement = Literal["explicit", "warn", "silent"]


class Context:
    """A set of devices, and a way to run ops on them.

    It applies to the thread that is inside its `with` block. Leaving the block calls `synchronize`.

    Args:
        asynchronous: An op returns at once and runs later, in order. Its failure is raised where
            its result is used, or else by `synchronize`.
        cpu_devices: How many CPU devices it has, from `/cpu:0` up.
        placement: What becomes of an input that is not on its op's device: `explicit` refuses it,
            and `warn` and `silent` copy it.
        soft_placement: An op that has no kernel on its device runs on the CPU.

    Raises:
        InvalidArgument: `cpu_devices` is not 1 or more, or `placement` is none of the three.
    """

    def __init__(
        self,
        *,
        asynchronous: bool = False,
        cpu_devices: int = 1,
        placement: Placement = "silent",
        soft_placement: bool = False,
    ) -> None:
        if not (isinstance(cpu_devices, int) and cpu_devices >= 1):
            raise InvalidArgument(f"cpu_devices must be 1 or more, not {cpu_devices!r}")
        if placement not in get_args(Placement):
            raise InvalidArgument(f"placement must be explicit, warn or silent, not {placement!r}")
        self._placement = placement
        self._soft_placement = soft_placement
        self._queue = OpQueue() if asynchronous else None
        self._is_plain = not asynchronous and placement == "silent"
        self._devices: dict[str, Device] = {d.name: d for d in map(cpu, range(cpu_devices))}
        self._removed: set[str] = set()

    def devices(self) -> list[str]:
        """Return the full names of the devices.

        This imports the installed device plugins. A broken one costs only a warning.
        """
        self._adopt(available_devices())
        return list(self._devices)

    def add_device(self, device: Device) -> str:
        """Make a device available in this context, and return its full name.

        Args:
            device: Its `name` is spelt out in full.

        Raises:
            InvalidArgument: Its `name` is not the name of a device.
            AlreadyExists: The context has another device of that name.
        """
        name = device.name = full_name(device.name)
        if self._devices.setdefault(name, device) is not device:
            raise AlreadyExists(f"the context has a device named {name} already")
        return name

    def remove_device(self, name: str) -> None:
        """Take away a device that was added. Naming it afterwards raises `Unavailable`.

        Args:
            name: The device's name, short or full.

        Raises:
            InvalidArgument: That is not the name of a device.
            NotFound: The context has no such device.
            Unavailable: The device was removed from the context.
        """
        name = self._find(name).name
        self._removed.add(name)
        del self._devices[name]

    def synchronize(self) -> None:
        """Wait for every op, on every device of the context.

        Raises:
            Error: The first failure of an op that no use of a result has raised.
        """
        if self._queue:
            self._queue.drain()
        for device in list(self._devices.values()):
            device.synchronize()

    def _find(self, name: str) -> Device:
        if device := self._devices.get(full_name(name)):
            return device
        if full_name(name) in self._removed:
            raise Unavailable(f"{full_name(name)} is unavailable: it was removed from the context")
        kind, why = local_kind(name), ""
        if kind and kind != "CPU":
            try:
                self._adopt(devices_of(kind))
            except NotFound as error:
                why = f": {error.message}"
            if device := self._devices.get(full_name(name)):
                return device
        present = ", ".join(self._devices)
        raise NotFound(f"there is no device {name}{why}; the context has {present}")

    def _adopt(self, devices: list[Device]) -> None:
        for device in devices:
            self._devices.setdefault(device.name, device)

    def _gradient_route(self) -> Any:
        """Return `route_gradient` of a device that has one, or None."""
        return next(filter(None, (d.route_gradient for d in self._devices.values())), None)

    def __enter__(self) -> Self:
        scopes.outer_contexts.append(scopes.context)
        scopes.context = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scopes.context = scopes.outer_contexts.pop()
        try:
            self.synchronize()
        except Error as failure:
            if error is None:
                raise
            error.add_note(f"An asynchronous op failed too: {failure}")


_DEFAULT = Context()


class GraphBuilder(Protocol):
    """What takes the ops in a graph's `with` block."""

    _is_trace: bool
    """Its nodes are replayed in place of the Python that adds them."""

    def _add(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Add a node, and return what stands for its result."""


class Deferrer(Protocol):
    """What holds back the kernels of a function's call."""

    @property
    def has_begun(self) -> bool:
        """Once one kernel is held back, all that follows must be, to keep its order."""

    def takes(self, op: Op, device: Device) -> bool:
        """Whether this kernel is to be held back."""

    def submit(self, pending: PendingOp) -> None:
        """Hold back an op that has taken its holds."""

    def finish(self) -> None:
        """Run what has been held back, and raise its failure."""


class Scopes(threading.local):
    """The `with` blocks that this thread is in."""

    def __init__(self) -> None:
        self.context = _DEFAULT
        self.outer_contexts: list[Context] = []
        self.device: str | None = None
        self.graph: GraphBuilder | None = None
        self.partitioner: Deferrer | None = None
        self.queued_run: QueuedRun | None = None
        self.variables_made = 0  # Tracing watches this.
        self.tapes: list[Any] = []

    def chosen_device(self) -> Device | None:
        """None in a graph too, which may name devices that only its session will have."""
        if self.device is None or self.graph is not None:
            return None
        return self.context._find(self.device)

    def is_tracing(self) -> bool:
        return self.graph is not None and self.graph._is_trace

    @contextmanager
    def overridden(self, **values: Any) -> Iterator[None]:
        """Give some of these attributes other values for the length of a block."""
        outer = {name: getattr(self, name) for name in values}
        self.__dict__.update(values)
        try:
            yield
        finally:
            self.__dict__.update(outer)


scopes = Scopes()


@contextmanager
def device(name: str | None) -> Iterator[None]:
    """Run ops, and make tensors, on one device for the length of a `with` block.

    In a graph's block, the device need not exist until the graph runs.

    Args:
        name: Such as `/cpu:1` or `/job:worker/task:0/device:CPU:0`. With None, an op runs where its
            first input is, or on the parallel device that any input is on.

    Raises:
        InvalidArgument: That is not the name of a device.
        NotFound: The context has no such device.
        Unavailable: The device was removed from the context.
    """
    outer, scopes.device = scopes.device, None if name is None else full_name(name)
    try:
        scopes.chosen_device()
        yield
    finally:
        scopes.device = outer
