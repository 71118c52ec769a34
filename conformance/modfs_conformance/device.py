"""A device as the thing under test: its fixtures and its verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pytest

import modfs.runtime as rt
from modfs import Capability
from modfs.runtime.extend import OPS
from modfs_conformance.results import NONE, Outcome, Report, counted


class DeviceTarget:
    """One device, and the plugins that it needs. It also supplies pytest with the fixtures."""

    checks = "modfs_conformance.checks.devices"
    subject = "Device"
    scheme = ""

    def __init__(self, name: str, plugins: Sequence[str] = ()) -> None:
        self.uri, self._plugins = name, tuple(plugins)
        device = self._find()
        self.uri = self.workspace = device.name
        self.label = self.uri.removeprefix("/job:localhost/task:0/device:")
        self._declined = [op.name for op in OPS.values() if op.kernel and not device.supports(op)]

    def prepare(self) -> Capability:
        self._find()
        return NONE

    def clean_up(self) -> None:
        """What a device holds ends with the worker."""

    def verdict(self, report: Report, complete: bool) -> str:
        """Say whether it conforms, and what it declines, since that is an easy way to pass."""
        if failed := report.having(Outcome.FAILED):
            return f"DOES NOT CONFORM: {counted(len(failed), 'check')} failed"
        if not complete:
            return "not judged: only part of the suite ran"
        if self._declined:
            return f"conforms, but has no kernel for {', '.join(sorted(self._declined))}"
        return "conforms, with a kernel for every op"

    def scope(self, report: Report, complete: bool) -> None:
        """The verdict says all that there is to say."""

    @pytest.fixture
    def device(self) -> Iterator[rt.Device]:
        device = self._find()
        with rt.Context():
            yield device

    def _find(self) -> rt.Device:
        for source in self._plugins:
            rt.load_device_plugin(source)
        return rt.Context()._find(self.uri)
