"""A filesystem as the thing under test: its working directory, its fixtures and its verdict.

The methods that reach the plugin are called in the worker.
"""

from __future__ import annotations

import contextlib
import random
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs import uri as uris
from modfs.errors import FailedPrecondition, NotADirectory
from modfs.registry import options
from modfs_conformance.probes.interface import Probes
from modfs_conformance.results import Outcome, Report, Scope, counted
from modfs_conformance.scope import scope_of

CHECKS = "modfs_conformance.checks.stores"

_TREE = {
    "empty.txt": 0,
    "small.txt": 100,
    "data/large.bin": 300_000,
    "data/with space.bin": 1000,
    "data/nested/deep.bin": 1,
}
_SHORTFALLS = {
    Capability.WRITE: "cannot be saved: the store is read-only",
    Capability.CROSS_PROCESS: "not safe: without CROSS_PROCESS, they end with the process",
    Capability.ATOMIC_REPLACE: (
        "not safe to overwrite: without ATOMIC_REPLACE, each must go to a new directory"
    ),
}


class StoreTarget:
    """The filesystem at one root. It is also the pytest plugin that supplies the fixtures."""

    checks = CHECKS
    subject = "Checkpoints"

    def __init__(self, root: uris.URILike, seed: int) -> None:
        text = uris.as_text(root)
        self.scheme, _, path = uris.parse(text)
        bare = not uris.split(text)[0]
        self.uri = path if bare else text
        self.label = "bare path" if bare else f"{self.scheme}://"
        self.workspace = uris.join(self.uri, f"modfs-conformance-{uuid.uuid4().hex[:12]}")
        self._seed = seed

    def prepare(self) -> Capability:
        """Make sure that the root can be tested, and return what it declares."""
        declared = modfs.capabilities(self.uri)
        if Capability.WRITE not in declared:
            if not modfs.listdir(self.uri):
                raise FailedPrecondition(
                    "a read-only store is tested against the tree at its root, which is empty",
                    self.uri,
                )
            return declared
        # On a flat store, a prefix with nothing below it is as good as an empty directory.
        if Capability.IMPLICIT_DIRECTORIES not in declared and not modfs.stat(self.uri).is_dir:
            raise NotADirectory("the root must be a directory", self.uri)
        modfs.makedirs(self.workspace)
        return declared

    def clean_up(self) -> None:
        if Capability.WRITE in modfs.capabilities(self.uri) and modfs.exists(self.workspace):
            modfs.rmtree(self.workspace)

    def verdict(self, report: Report, complete: bool) -> str:
        """Say in words whether checkpoints are safe here."""
        failed = [result.check for result in report.having(Outcome.FAILED)]
        if vital := [check for check in failed if check.safety]:
            return f"NOT SAFE: {counted(len(vital), 'check')} that they rest on failed"
        if not complete:
            return "not judged: only part of the suite ran"
        for capability, shortfall in _SHORTFALLS.items():
            if capability not in report.capabilities:
                return shortfall
        if failed:
            return f"not proven: {counted(len(failed), 'other check')} failed"
        safe = "safe: an interrupted save leaves the old state or the new, whole"
        if "power_cut" not in report.aids:
            return f"{safe}; power loss was not tested"
        return f"{safe}, and a finished one outlasts the probe's power cut"

    def scope(self, report: Report, complete: bool) -> Scope:
        return scope_of(report, complete)

    @pytest.fixture
    def root(self) -> Iterator[str]:
        with self._fresh_directory() as uri:
            yield uri

    @pytest.fixture
    def tree(self) -> Iterator[str]:
        if Capability.WRITE not in modfs.capabilities(self.uri):
            yield self.uri
            return
        with self._fresh_directory() as uri:
            for name, size in _TREE.items():
                data = random.Random(name).randbytes(size)
                modfs.write_bytes(uris.join(uri, name), data, parents=True)
            yield uri

    @pytest.fixture
    def scratch(self, tmp_path: Path) -> Path:
        return tmp_path

    @pytest.fixture
    def disk(self, root: str, probes: Probes) -> Path:
        return Path(probes.local_path(root))

    @pytest.fixture
    def seed(self) -> int:
        return self._seed

    @pytest.fixture(autouse=True)
    def _restore_options(self) -> Iterator[None]:
        before = dict(options.configured)
        yield
        for (scheme, authority), now in list(options.configured.items()):
            if now != (then := before.get((scheme, authority), {})):
                modfs.configure(f"{scheme}://{authority}", **{**dict.fromkeys(now), **then})

    @contextlib.contextmanager
    def _fresh_directory(self) -> Iterator[str]:
        uri = uris.join(self.workspace, uuid.uuid4().hex[:8])
        modfs.makedirs(uri)
        yield uri
        # A faulty delete has checks of its own to fail, and the last clean-up reports what stays.
        with contextlib.suppress(modfs.Error):
            modfs.rmtree(uri)
