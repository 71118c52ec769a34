"""The suite as part of a plugin author's own pytest run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import ClassVar

import pytest

from modfs_conformance.probes.bundled import probes_for
from modfs_conformance.probes.interface import Probes
from modfs_conformance.results import Check, Outcome, Result
from modfs_conformance.running.runner import Harness
from modfs_conformance.running.worker import list_checks
from modfs_conformance.store import CHECKS, StoreTarget

_all_checks = functools.cache(list_checks)


class Suite:
    """Subclass this and supply `root_uri`, and each check becomes one of your tests.

    The checks run in a worker process, which has the plugins, options and environment that this
    one has once `root_uri` is set up. They work in a fresh directory below that root, which is
    deleted afterwards. A check that does not apply is skipped, with its reason.

    Attributes:
        seed: Chooses the random call sequences.
        timeout: The seconds after which a check has hung, and fails. Heavy checks get a multiple.
        large: Also try files of over 4 GiB, and listings of over 10,000 entries.
        probes: How to break, restart and measure the store. If they need a fixture, such as your
            server, have `root_uri` set this.
    """

    seed: ClassVar[int] = 0
    timeout: ClassVar[float] = 60
    large: ClassVar[bool] = False
    probes: ClassVar[Probes | None] = None

    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls) -> str:
        """The directory to work below. For a read-only plugin, a tree with files in it.

        Override this with a class-scoped fixture. Otherwise every test fails in its set-up.
        """
        pytest.fail(f"{cls.__name__} must define the class-scoped fixture root_uri", pytrace=False)

    @pytest.fixture(scope="class")
    @classmethod
    def modfs_harness(cls, root_uri: str) -> Iterator[Harness]:
        """Start the worker for `root_uri`. Fail if that root cannot be prepared or cleaned up."""
        if not isinstance(cls.probes, Probes | None):
            pytest.fail(f"probes is {cls.probes!r}, not a Probes object", pytrace=False)
        target = StoreTarget(root_uri, cls.seed)
        probes = cls.probes or probes_for(target.scheme)
        with Harness(target, cls.timeout, large=cls.large, probes=probes) as harness:
            _raise_for(harness.prepare())
            yield harness
            _raise_for(harness.clean_up())

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Make one case of `test_conforms` for each check. pytest calls this hook."""
        if metafunc.function is Suite.test_conforms:
            metafunc.parametrize("check", _all_checks(CHECKS), ids=_test_id)

    def test_conforms(self, modfs_harness: Harness, check: Check) -> None:
        """Run one check in the worker. A failure gives the rule, the calls and what happened."""
        _raise_for(modfs_harness.run(check))


def _test_id(check: Check) -> str:
    return f"{check.area}-{check.name}"


def _raise_for(result: Result | None) -> None:
    if result and result.outcome is Outcome.NOT_APPLICABLE:
        pytest.skip(result.detail)
    if result and result.outcome is Outcome.FAILED:
        pytest.fail(f"Rule: {result.check.rule}\n{result.detail}", pytrace=False)
