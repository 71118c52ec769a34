"""How a check, in the worker, reaches the probes, wherever they run."""

from __future__ import annotations

import importlib.util
import inspect
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from modfs.errors import InvalidArgument
from modfs_conformance.probes.interface import Probes

_LONGEST_TIMER = 1e8


class ProbeCall(NamedTuple):
    """A worker's request: a method of `Probes`, or `end` for the block that it last started."""

    method: str
    directory: str = ""


class ProbeFailed(Exception):
    """A probe raised or hung. That is no fault of the plugin, but the check cannot pass."""


class ProbeHost:
    """Answers a worker's calls, in the process that started it."""

    def __init__(self, probes: Probes | None) -> None:
        self._probes = probes
        self._block = ExitStack()

    def answer(self, call: ProbeCall, timeout: float) -> object:
        """Return what the probe does, or a `ProbeFailed` if it raises or takes too long."""
        try:
            with _time_limit(timeout):
                return self._call(call)
        except _Hung as hang:
            stack = "".join(traceback.format_tb(hang.__traceback__)[:-1])
            probe = "a probe's end" if call.method == "end" else f"the {call.method} probe"
            return ProbeFailed(f"{probe} hung, and timed out after {timeout:g} s\n{stack}")
        except Exception as error:
            return ProbeFailed("".join(traceback.format_exception(error)))

    def end(self, timeout: float) -> str:
        """End the open block, so that a worker that dies in an outage leaves none behind.

        Returns why that failed, or nothing.
        """
        failure = self.answer(ProbeCall("end"), timeout)
        return f"A probe could not end, so the store may be down: {failure}" if failure else ""

    def _call(self, call: ProbeCall) -> object:
        if call.method == "end":
            self._block.close()
            return None
        result = getattr(self._probes, call.method)(call.directory)
        if call.method == "usage":
            return int(result)
        if call.method in ("spare_store", "local_path"):
            return str(result)
        self._block.enter_context(result)
        return None


class _Hung(BaseException):
    """Not an `Exception`, so that a probe which retries whatever fails is stopped too."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_Hung` in a block that takes longer. Only the main thread can be interrupted."""

    def expire(number: int, frame: object) -> None:
        raise _Hung

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, expire))
            earlier = signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER))
            stack.callback(signal.setitimer, signal.ITIMER_REAL, *earlier)
        yield


class HostedProbes(Probes):
    """The worker's stand-in for probes that a `ProbeHost` runs."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def outage(self, directory: str) -> AbstractContextManager[object]:
        return self._block("outage", directory)

    def power_cut(self, directory: str) -> AbstractContextManager[object]:
        return self._block("power_cut", directory)

    def usage(self, directory: str) -> int:
        return int(self._ask(ProbeCall("usage", directory)))

    def spare_store(self, directory: str) -> str:
        return str(self._ask(ProbeCall("spare_store", directory)))

    def local_path(self, directory: str) -> str:
        return str(self._ask(ProbeCall("local_path", directory)))

    @contextmanager
    def _block(self, method: str, directory: str) -> Iterator[None]:
        self._ask(ProbeCall(method, directory))
        try:
            yield
        finally:
            self._ask(ProbeCall("end"))

    def _ask(self, call: ProbeCall) -> Any:
        self._connection.send(call)
        if isinstance(answer := self._connection.recv(), ProbeFailed):
            raise answer
        return answer


class PackedProbes(NamedTuple):
    """Probes on their way to the worker, which may be unable to import their module by name."""

    module: str
    file: str
    pickled: bytes

    @classmethod
    def of(cls, probes: Probes) -> PackedProbes:
        try:
            return cls(type(probes).__module__, inspect.getfile(type(probes)), pickle.dumps(probes))
        except Exception as error:
            raise InvalidArgument(f"probes with in_worker set must pickle: {error}") from error

    def unpack(self) -> Probes:
        try:
            importlib.import_module(self.module)
        except ModuleNotFoundError:
            spec = importlib.util.spec_from_file_location(self.module, self.file)
            if spec is None or spec.loader is None:
                raise
            module = sys.modules[self.module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        probes: Probes = pickle.loads(self.pickled)
        return probes
