"""The inside of a worker: a pytest session that runs the checks it is asked for, one by one."""

from __future__ import annotations

import faulthandler
import gc
import importlib.util
import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from modfs import Capability
from modfs.files.travel import Setup
from modfs_conformance import children
from modfs_conformance.probes.interface import Probes
from modfs_conformance.results import NONE, Check, Findings
from modfs_conformance.running import explain
from modfs_conformance.running.extent import Extent
from modfs_conformance.running.journal import Journal
from modfs_conformance.running.probing import HostedProbes, PackedProbes

JOURNAL, OUTPUT = "journal", "output"
DUMP_STACKS = signal.SIGUSR1
_MARKERS = "modfs_needs", "modfs_lacks", "modfs_safety", "modfs_aid", "modfs_patience"
_PHASES = {"setup": "The set-up failed.\n", "call": "", "teardown": "The clean-up failed.\n"}


class Workload(NamedTuple):
    """What a worker is to test."""

    package: str
    """The package whose modules, at any depth, are the areas."""
    keyword: str = ""
    """An expression that selects among the checks, as pytest's `-k` does."""
    fixtures: object = None
    """A pytest plugin that supplies the checks' arguments. It must pickle."""
    probes: PackedProbes | None = None
    """Those that run in the worker. Any others are asked for over its connection."""


class Reply(NamedTuple):
    value: Any = None
    failure: str = ""


def serve(connection: Connection, directory: Path, setup: Setup, workload: Workload) -> None:
    """Send the list of checks, then answer requests: a check's id, or a function to call."""
    os.setsid()  # Out of Ctrl-C's reach, and in a group that can be killed as one.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    output = os.open(directory / OUTPUT, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for descriptor in 1, 2:
        os.dup2(output, descriptor)
    faulthandler.enable(output)
    faulthandler.register(DUMP_STACKS, output)
    for name in "PYTEST_ADDOPTS", "PYTEST_PLUGINS":
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(directory / "hypothesis")

    setup.apply()
    children.start_quickly(directory)
    probes = workload.probes.unpack() if workload.probes else HostedProbes(connection)
    journal = Journal(directory / JOURNAL)
    journal.install()
    spec = importlib.util.find_spec(workload.package)
    assert spec is not None
    areas = Path(str(spec.origin)).parent
    arguments = [
        *("-c", os.devnull, "--noconftest", f"--rootdir={areas}", f"--confcutdir={areas}"),
        *("-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "no:unraisableexception"),
        *("--import-mode=importlib", "--capture=no", "--tb=line", "--color=no", "-qq"),
        *(f"--basetemp={directory / 'scratch'}", f"-k={workload.keyword}"),
        *map(str, sorted(areas.rglob("[!_]*.py"), key=lambda area: area.name)),
    ]
    plugins = [_CheckRunner(connection, journal, workload.package, probes), workload.fixtures]
    pytest.main(arguments, [plugin for plugin in plugins if plugin])


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


class _CheckRunner:
    """The pytest plugin that hands the order of the run to the other end of a connection."""

    def __init__(
        self, connection: Connection, journal: Journal, package: str, probes: Probes
    ) -> None:
        self._connection = connection
        self._journal = journal
        self._package = package
        self._probes = probes
        self._failures: list[str] = []
        self._caveats: list[str] = []
        self._extent = Extent()
        self._extent.install()

    @pytest.fixture
    def probes(self) -> Probes:
        return self._probes

    @pytest.fixture
    def caveat(self) -> Callable[[str], None]:
        """Call this with what the report should say of the store, though it breaks no rule."""
        return self._caveats.append

    def pytest_configure(self, config: pytest.Config) -> None:
        pytest.register_assert_rewrite(self._package)
        for marker in _MARKERS:
            config.addinivalue_line("markers", marker)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Directory):
            collector.name = ""  # Or `-k` would match the folders, which users never see.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._failures.append(f"{report.nodeid}: {report.longreprtext}")

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {_describe(item): item for item in session.items}
        self._connection.send(Reply(list(items), "\n".join(self._failures)))
        gc.freeze()  # Checks collect garbage often, and pytest's own objects are most of the heap.
        while True:
            request = self._connection.recv()
            self._failures.clear()
            value = None
            if isinstance(request, Check):
                value = self._run(items[request])
            else:
                try:
                    value = request()
                except Exception as error:
                    self._failures.append(explain.failure(error))
            self._connection.send(Reply(value, "".join(self._failures)))

    def _run(self, item: pytest.Item) -> Findings:
        self._caveats.clear()
        self._extent.reset()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        extent = self._extent
        return Findings(extent.largest_file, extent.largest_listing, tuple(self._caveats))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        pid = os.getpid()
        self._journal.recording = True
        try:
            return (yield)
        finally:
            self._journal.recording = False
            if os.getpid() != pid:
                os._exit(1)  # A forked child that left its check must not answer for the parent.

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        # Whatever was raised is a failure, a skip included.
        if call.excinfo:
            self._failures.append(_PHASES[call.when] + explain.failure(call.excinfo.value))

    @pytest.hookimpl(tryfirst=True)
    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> list[str] | None:
        return explain.inequality(left, right) if op == "==" else None

    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        """Print nothing, so that the output holds only what the plugin wrote."""
        return "", "", ""


def _describe(item: pytest.Item) -> Check:
    assert isinstance(item, pytest.Function)
    area = item.path.stem
    rule = " ".join((inspect.getdoc(item.function) or "").partition("\n\n")[0].split())
    needs = Capability.WRITE if "root" in item.fixturenames else NONE
    for marker in item.iter_markers("modfs_needs"):
        needs |= marker.args[0]
    lacks = tuple(marker.args[0] for marker in item.iter_markers("modfs_lacks"))
    safety = area == "checkpoints" or item.get_closest_marker("modfs_safety") is not None
    aid = next((marker.args[0] for marker in item.iter_markers("modfs_aid")), "")
    patience = next((marker.args[0] for marker in item.iter_markers("modfs_patience")), 1)
    return Check(area, item.name, rule, needs, lacks, safety, aid, patience)
