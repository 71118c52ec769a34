import pytest

from modfs import Capability
from modfs_conformance.results import Check, Outcome, Report, Result
from modfs_conformance.running.runner import RunOptions, examine
from modfs_conformance.running.worker import list_checks
from modfs_conformance.store import CHECKS, StoreTarget


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def results(directory):
    store = StoreTarget(directory, seed=7)
    store.checks = "tests.conformance.sample_checks"
    report = examine(store, RunOptions(timeout=3), lambda *_: None)
    return {result.check.name.removeprefix("test_"): result for result in report.results}


def test_a_hang_a_crash_and_a_skip_each_fail_that_check_alone(results, directory):
    failed = {name for name, result in results.items() if result.outcome is Outcome.FAILED}
    assert failed == {"wrong_content", "hang", "crash", "skip"}
    assert results["starts_clean"].outcome is results["tree"].outcome is Outcome.PASSED
    assert list(directory.iterdir()) == []


def test_a_failure_shows_the_rule_the_calls_and_both_values(results):
    result = results["wrong_content"]
    assert result.check.rule == "What was written is read back."
    for line in [
        "modfs.open('ROOT/file', 'wb')",
        "<wb 'file'>.write(b'abcdef') -> 6",
        "<rb 'file'>.read() -> b'abcdef'",
        "expected: b'abcxyz'",
        "seen:     b'abcdef'",
        "they differ from byte 3 on",
    ]:
        assert f"\n  {line}" in result.detail


def test_a_hang_and_a_crash_keep_their_calls(results):
    assert "did not return" in results["hang"].detail
    assert "timed out after 3 s" in results["hang"].detail
    assert "in test_hang" in results["hang"].detail
    assert "modfs.write_bytes('ROOT/file', b'data')" in results["crash"].detail
    assert "crashed" in results["crash"].detail


def test_a_check_that_does_not_apply_names_the_capability(results):
    assert results["flat"][1:3] == (Outcome.NOT_APPLICABLE, "needs IMPLICIT_DIRECTORIES")
    assert results["without_append"].detail == "needs a store without APPEND"


ALL = ~Capability(0)


@pytest.mark.parametrize(
    ("declared", "failed", "complete", "verdict"),
    [
        (ALL, None, True, "safe"),
        (ALL, None, False, "not judged"),
        (ALL, Check("a", "b", "c", safety=True), False, "NOT SAFE"),
        (ALL, Check("a", "b", "c"), True, "not proven"),
        (ALL & ~Capability.CROSS_PROCESS, None, True, "not safe"),
        (ALL & ~Capability.ATOMIC_REPLACE, None, True, "not safe to overwrite"),
        (Capability(0), None, True, "cannot be saved"),
    ],
)
def test_checkpoints_are_safe_only_when_declared_and_proven(declared, failed, complete, verdict):
    report = Report("/", "file", "", declared, [Result(failed, Outcome.FAILED)] if failed else [])
    assert StoreTarget("/", 0).verdict(report, complete).partition(":")[0] == verdict


def test_the_folders_of_the_checks_do_not_show_in_their_order_or_selection():
    areas = [check.area for check in list_checks(CHECKS)]
    assert areas == sorted(areas)
    selected = list_checks(CHECKS, "training or rules or concurrency or stores")
    assert {check.area for check in selected} == {"training"}
