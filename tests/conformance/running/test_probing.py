"""Probes across the worker process, and what a report says of its own reach."""

import json
import os
import time
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from modfs import Capability
from modfs.errors import InvalidArgument
from modfs_conformance import DiskProbes, Probes
from modfs_conformance.reports import files, terminal
from modfs_conformance.results import Check, Findings, Outcome, Report, Result
from modfs_conformance.running.runner import Harness, RunOptions, examine
from modfs_conformance.store import StoreTarget


class Recording(Probes):
    untested = ("a flood",)

    def __init__(self):
        self.events = []

    @contextmanager
    def outage(self, directory):
        self.events.append("down")
        yield
        self.events.append("up")

    def usage(self, directory):
        if directory == "nowhere":
            raise RuntimeError("the meter is broken")
        return os.getpid()


@pytest.fixture(scope="module")
def probes():
    return Recording()


@pytest.fixture(scope="module")
def report(tmp_path_factory, probes):
    store = StoreTarget(tmp_path_factory.mktemp("root"), seed=0)
    store.checks = "tests.conformance.probed_checks"
    return examine(store, RunOptions(timeout=60, probes=probes), lambda *_: None)


@pytest.fixture
def results(report):
    return {result.check.name.removeprefix("test_"): result for result in report.results}


def test_probes_run_in_the_process_that_made_them(results):
    assert results["usage_is_the_parents"].outcome is Outcome.PASSED


def test_outage_ends_though_the_worker_dies_in_it(results, probes):
    assert "crashed" in results["crash_in_an_outage"].detail
    assert probes.events == ["down", "up"]


def test_probe_that_raises_fails_its_check_and_says_why(results):
    assert results["broken_probe"].outcome is Outcome.FAILED
    assert "ProbeFailed" in results["broken_probe"].detail
    assert "the meter is broken" in results["broken_probe"].detail


def test_probe_that_raises_neither_condemns_the_store_nor_clears_it(report):
    assert report.verdict.startswith("not proven")


class Unruly(Probes):
    @contextmanager
    def outage(self, directory):
        yield
        raise RuntimeError("the server stays down")

    def usage(self, directory):
        time.sleep(20)
        return 0


def test_probe_that_hangs_or_cannot_end_fails_that_check_alone(tmp_path):
    store = StoreTarget(tmp_path, seed=0)
    store.checks = "tests.conformance.probed_checks"
    options = RunOptions(timeout=2, keyword="broken_probe or crash", probes=Unruly())
    hung, crashed = examine(store, options, lambda *_: None).results
    assert "the usage probe hung, and timed out after 2 s" in hung.detail
    assert "crashed" in crashed.detail
    assert "the server stays down" in crashed.detail
    assert list(tmp_path.iterdir()) == []


def test_untested_may_be_one_sentence(tmp_path):
    store, probes = StoreTarget(tmp_path, seed=0), Recording()
    store.checks, probes.untested = "tests.conformance.probed_checks", "a flood"
    options = RunOptions(timeout=60, keyword="usage_is", probes=probes)
    assert "a flood" in examine(store, options, lambda *_: None).scope.not_tested


def test_aid_that_no_check_used_tested_nothing():
    report = Report("/", "file", "", ~Capability(0), aids=frozenset({"power_cut", "large"}))
    untested = " ".join(StoreTarget("/", 0).scope(report, False).not_tested)
    assert all(words in untested for words in ("power loss", "4 GiB"))
    assert "no --large" not in untested


def test_check_without_its_aid_names_it(results):
    assert results["power"][1:3] == (Outcome.NOT_APPLICABLE, "needs the power_cut probe")
    assert results["gigabytes"][1:3] == (Outcome.NOT_APPLICABLE, "needs --large")


def test_every_report_has_what_was_tried_and_what_was_not(report, capsys):
    (target,) = json.loads(files.as_json([report]))["targets"]
    assert (target["largest_file"], target["largest_listing"]) == (12_345, 3)
    assert target["caveats"] == ["it is slow"]
    untested = " ".join(target["not_tested"])
    assert all(words in untested for words in ("power loss", "4 GiB", "a flood"))
    assert "outage" not in untested

    xml = ElementTree.fromstring(files.as_junit_xml([report]))
    properties = [(one.get("name"), one.get("value")) for one in xml.iter("property")]
    assert {("largest_file", "12345"), ("not_tested", "a flood")} <= set(properties)

    terminal.show([report], 0, 0)
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("12,345 bytes", "it is slow", "power loss"))


def test_size_that_failed_is_not_claimed():
    check = Check("a", "b", "c")
    results = [
        Result(check, Outcome.PASSED, findings=Findings(10, 1)),
        Result(check, Outcome.FAILED, findings=Findings(99, 9)),
    ]
    scope = StoreTarget("/", 0).scope(Report("/", "file", "", ~Capability(0), results), True)
    assert (scope.largest_file, scope.largest_listing) == (10, 1)


@pytest.mark.parametrize("aids", [set(), {"power_cut"}])
def test_safe_says_whether_power_loss_was_tested(aids):
    report = Report("/", "file", "", ~Capability(0), aids=frozenset(aids))
    verdict = StoreTarget("/", 0).verdict(report, True)
    assert verdict.startswith("safe")
    assert verdict.endswith("power loss was not tested") == (not aids)


def test_probes_for_the_worker_must_pickle():
    probes = DiskProbes()
    probes.hook = lambda: None
    with pytest.raises(InvalidArgument, match="must pickle"):
        Harness(StoreTarget("/", 0), 60, probes=probes)


def test_modelled_power_cut_keeps_only_what_was_synced(tmp_path):
    def sync(path):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    with DiskProbes().power_cut(str(tmp_path)):
        for name in "whole", "empty", "deleted":
            (tmp_path / name).write_text(name)
        sync(tmp_path / "whole")
        sync(tmp_path / "deleted")
        sync(tmp_path)
        (tmp_path / "deleted").unlink()
        (tmp_path / "nameless").write_text("lost")
        sync(tmp_path / "nameless")
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"whole": "whole", "empty": "", "deleted": "deleted"}
