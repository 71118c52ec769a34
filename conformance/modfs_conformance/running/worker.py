"""A process to run checks in, so that a hang or a crash costs one check and no more."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from modfs.caller import warn
from modfs.errors import FailedPrecondition, InvalidArgument
from modfs.files.travel import Setup
from modfs_conformance.probes.interface import Probes
from modfs_conformance.results import Check
from modfs_conformance.running import session
from modfs_conformance.running.explain import section
from modfs_conformance.running.journal import last_calls
from modfs_conformance.running.probing import PackedProbes, ProbeCall, ProbeFailed, ProbeHost
from modfs_conformance.running.session import Reply, Workload

_SECONDS_TO_START = 120
_SECONDS_TO_DUMP_STACKS = 0.3
_POLL_SECONDS = 0.05
_OUTPUT_LINES_SHOWN = 20
_HARNESS_FRAME = re.compile(
    r'^(  File "(<string>|.*/(_pytest|pluggy|multiprocessing)/.*|.*/(threading|selectors)\.py'
    r'|.*/modfs_conformance/running/(session|journal)\.py)"|Extension modules:).*\n',
    re.MULTILINE,
)
_IDLE_THREAD = re.compile(r"^Thread 0x.*\n(?!  File)", re.MULTILINE)


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Starts its process when first asked, and again after each one that it loses."""

    def __init__(self, workload: Workload, probes: Probes | None = None) -> None:
        if probes and probes.in_worker:
            workload = workload._replace(probes=PackedProbes.of(probes))
        self._workload = workload
        self._probe_host = ProbeHost(probes)
        self._temporary = tempfile.TemporaryDirectory(
            prefix="modfs-worker-", ignore_cleanup_errors=True
        )
        self._directory = Path(self._temporary.name)
        self._process: BaseProcess | None = None
        self._connection: Connection
        self._checks: list[Check] = []
        self.probe_failed = False
        """Whether a probe in this process failed during the last request."""

    def checks(self) -> list[Check]:
        """Return the checks that the workload selects."""
        self.start()
        return self._checks

    def start(self) -> None:
        if self._process:
            return
        self._clear_records()
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = theirs, self._directory, Setup.capture(), self._workload
        process = context.Process(target=session.serve, args=arguments)
        process.start()
        self._process = process
        theirs.close()
        reply = self._await_reply(_SECONDS_TO_START)
        if reply.failure:
            self._kill()
            output = self._output()
            if complaint := next((line for line in output if "passed to '-k'" in line), None):
                raise InvalidArgument(complaint.removeprefix("ERROR: "))
            cause = " ".join(" ".join([reply.failure, *output]).split())
            raise FailedPrecondition(f"the checks could not be loaded: {cause}")
        self._checks = reply.value

    def ask(self, request: Check | Callable[[], object], timeout: float) -> Reply:
        """Run a check or call a function. A failure comes with the calls and the output."""
        self.start()
        self._clear_records()
        self.probe_failed = False
        with contextlib.suppress(ConnectionError):  # Waiting will tell how it died.
            self._connection.send(request)
        reply = self._await_reply(timeout)
        if not reply.failure:
            return reply
        calls = section("Calls", last_calls(self._directory / session.JOURNAL))
        return Reply(failure=calls + reply.failure + section("Output", self._output()))

    def __exit__(self, *exception: object) -> None:
        self._kill()
        self._temporary.cleanup()

    def _await_reply(self, timeout: float) -> Reply:
        process = self._process
        assert process is not None
        assert process.pid is not None
        deadline = time.monotonic() + timeout
        try:
            # A forked child may hold the pipe open, so its end is no sure sign of a death.
            while process.is_alive() and time.monotonic() < deadline:
                if self._connection.poll(_POLL_SECONDS):
                    message: Reply | ProbeCall = self._connection.recv()
                    if isinstance(message, Reply):
                        return message
                    asked = time.monotonic()
                    answer = self._probe_host.answer(message, timeout)
                    self.probe_failed |= isinstance(answer, ProbeFailed)
                    self._connection.send(answer)
                    deadline += time.monotonic() - asked  # A slow restart is not the plugin's hang.
        except (EOFError, ConnectionError):
            process.join(timeout)
        except BaseException:
            self._kill()  # Ctrl-C: nothing may still be writing when the clean-up starts.
            if failure := self._probe_host.end(timeout):
                warn(failure, RuntimeWarning)
            raise
        if process.exitcode is None:
            os.kill(process.pid, session.DUMP_STACKS)
            time.sleep(_SECONDS_TO_DUMP_STACKS)
            fate = f"It hung, and timed out after {timeout:g} s."
        elif process.exitcode < 0:
            fate = f"The process crashed: {signal.strsignal(-process.exitcode)}."
        else:
            fate = f"The process crashed: it exited with status {process.exitcode}."
        self._kill()
        lines = [fate, *self._probe_host.end(timeout).splitlines()]
        return Reply(failure=section("What happened", lines))

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process and process.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # It may not have had its own group yet.
            process.join()
            self._connection.close()

    def _clear_records(self) -> None:
        for name in session.JOURNAL, session.OUTPUT:
            (self._directory / name).write_bytes(b"")

    def _output(self) -> list[str]:
        """Return the last lines that the process printed, without the harness's own frames."""
        text = (self._directory / session.OUTPUT).read_text("utf-8", "replace")
        text = _IDLE_THREAD.sub("", _HARNESS_FRAME.sub("", text))
        lines = [line for line in text.splitlines() if line]
        return lines[-_OUTPUT_LINES_SHOWN:]


def list_checks(package: str, keyword: str = "") -> list[Check]:
    with Worker(Workload(package, keyword)) as worker:
        return worker.checks()
