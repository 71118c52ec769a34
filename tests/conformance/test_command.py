import json
import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

ONE_CHECK = "test_replacing_leaves_no_old_tail"

PLUGIN = """
import dataclasses, time
import modfs
from modfs import Capability
from modfs_conformance import DiskProbes
from modfs_posix import PosixFileSystem

class Mine(PosixFileSystem):
    @dataclasses.dataclass
    class Options:
        flaw: str = ""

    def __init__(self, scheme, authority, options):
        super().__init__(scheme, authority, options)
        self.flaw = options.flaw
        if self.flaw == "read-only":
            self.capabilities = Capability.CROSS_PROCESS | Capability.FORK_SAFE

    def create_dirs(self, path, durable=False):
        if self.flaw == "no-set-up" and "modfs-conformance-" in path.rpartition("/")[0]:
            raise RuntimeError("no directories today")
        super().create_dirs(path, durable)

    def open_append(self, path):
        if self.flaw == "late-import":
            import bulky
        return super().open_append(path)

    def read_bytes(self, *args):
        if self.flaw == "hang":
            time.sleep(600)
        return super().read_bytes(*args)

class MyProbes(DiskProbes):
    untested = ["a flood"]

@modfs.hookimpl
def modfs_filesystems():
    return {"mine": Mine}
"""


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "keep").write_text("precious")
    (tmp_path / "mine.py").write_text(PLUGIN)
    yield tmp_path / "root"
    assert {p.name: p.read_text() for p in (tmp_path / "root").iterdir()} == {"keep": "precious"}


@pytest.fixture
def conformance(run_modfs, tmp_path):
    def run(*args, **keywords):
        result = run_modfs("conformance", "--json", "out/r.json", *args, cwd=tmp_path, **keywords)
        report = tmp_path / "out" / "r.json"
        if report.exists() and report.read_text():
            result.targets = json.loads(report.read_text())["targets"]
        return result

    return run


def mine(directory, flaw):
    return "--plugin", "mine.py", f"mine://{directory}", "--option", f"flaw={flaw}"


def outcomes(target):
    return {check["outcome"] for check in target["checks"]}


def test_no_argument_tests_every_bundled_scheme_whatever_the_directory_holds(conformance, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('conftest was read')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    hostile = {"PYTEST_ADDOPTS": "--no-such-flag", "PYTEST_PLUGINS": "no_such_plugin"}
    result = conformance("-k", ONE_CHECK, env={**os.environ, **hostile})
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.split()[:6] == ["area", "bare", "path", "file://", "memory://", "gs://"]
    schemes = [target["scheme"] for target in result.targets]
    assert schemes == ["file", "file", "memory", "gs", "fsspec+file", "fsspec+memory"]
    for target in result.targets:
        assert outcomes(target) == {"passed"}
        assert target["checkpoints"].startswith("not judged")
    assert {path.name for path in tmp_path.iterdir()} == {"conftest.py", "pytest.ini", "out"}


def test_a_failed_set_up_is_a_failure_in_every_report(conformance, directory, tmp_path):
    result = conformance(*mine(directory, "no-set-up"), "-k", ONE_CHECK, "-x", "--junit-xml", "j")
    assert result.returncode == 1
    (check,) = result.targets[0]["checks"]
    assert check["outcome"] == "failed"
    assert check["id"].startswith(f"writing::{ONE_CHECK}[")
    for text in check["rule"], "The set-up failed", "no directories today", "mine.py:":
        assert text in result.stdout
    (failure,) = ElementTree.parse(tmp_path / "j").iter("failure")
    assert failure.text == check["detail"]


def test_a_read_only_plugin_is_tested_against_its_tree(conformance, directory):
    keyword = f"{ONE_CHECK} or test_what_is_listed_is_found"
    result = conformance(*mine(directory, "read-only"), "-k", keyword, "--require", "append")
    found = {(c["area"], c["outcome"], c["detail"][:22]) for c in result.targets[0]["checks"]}
    assert found == {
        ("read_only", "passed", ""),
        ("writing", "not applicable", "needs WRITE"),
        ("run", "failed", "APPEND is not declared"),
    }
    assert result.returncode == 1


def test_probes_reach_the_worker_and_a_pipe_gets_progress(conformance, directory):
    keyword = "test_saved_checkpoint_survives"
    result = conformance(*mine(directory, ""), "--probes", "mine.py:MyProbes", "-k", keyword)
    assert outcomes(result.targets[0]) == {"passed"}
    assert "a flood" in result.targets[0]["not_tested"]
    assert result.stderr == f"mine:// 0/1 power_loss::{keyword}\n"


def test_a_root_that_cannot_be_used_fails_and_is_not_created(conformance, directory):
    roots = directory / "missing", "gs://no-such-bucket/x", "memroy://x"
    result = conformance(*roots, "-k", ONE_CHECK)
    assert result.returncode == 1
    causes = "NotFound", "no-such-bucket", "did you mean memory"
    for target, cause in zip(result.targets, causes, strict=True):
        (check,) = target["checks"]
        assert (check["id"], check["outcome"]) == ("run::root", "failed")
        assert cause in check["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["root", "-k", "no_such_check"], "matches no area and no check"),
        (["root", "-k", "glob and"], "Wrong expression passed to '-k'"),
        (["root", "--require", "magic"], "atomic_replace"),
        (["root", "--probes", "mine.py"], "takes PATH:CLASS"),
        (["root", "--probes", "mine.py:Mine"], "no subclass of Probes"),
        (["root", "--probes", "modfs_conformance:Probes"], "overrides none of"),
        (["--probes", "mine.py:MyProbes"], "exactly one root"),
        (["--plugin", "mine.py"], "Name a root to test, such as mine://"),
    ],
)
def test_bad_arguments_fail_in_one_line(conformance, directory, arguments, message):
    result = conformance(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_roots_after_the_first_failure_are_reported_as_not_judged(conformance, directory):
    result = conformance(directory / "missing", directory, "-x")
    assert [target["checkpoints"] for target in result.targets] == [
        "not judged: the root could not be tested",
        "not judged: the run stopped before this one",
    ]


def test_no_earlier_report_outlives_a_plugin_that_cannot_be_loaded(conformance, tmp_path):
    (tmp_path / "mine.py").write_text("import no_such_library")
    (tmp_path / "out").mkdir()
    for name in "r.json", "r.xml":
        (tmp_path / "out" / name).write_text('{"targets": "safe"}')
    assert conformance("--plugin", "mine.py", "mine://", "--junit-xml", "out/r.xml").returncode
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["", ""]


def test_full_disk_spoils_no_module_that_a_plugin_imports(conformance, directory, tmp_path):
    (tmp_path / "bulky.py").write_text(f"TABLE = {'x' * 1_000_000!r}")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    result = conformance(*mine(directory, "late-import"), "-k", "full_disk", env=environment)
    assert outcomes(result.targets[0]) == {"passed"}
    subprocess.run([sys.executable, "-c", "import bulky"], cwd=tmp_path, check=True)


def test_ctrl_c_cleans_up(directory):
    command = [sys.executable, "-m", "modfs", "conformance", *mine(directory, "hang")]
    with subprocess.Popen(
        [*command, "-k", ONE_CHECK], cwd=directory.parent, start_new_session=True
    ) as process:
        while process.poll() is None and not list(directory.glob("modfs-conformance-*/*/*")):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    assert os.listdir(directory) == ["keep"]


def test_without_pytest_help_works_and_a_run_names_the_extra():
    program = "import sys; sys.modules['pytest'] = None; from modfs.cli import main; main()"
    helped, run = (
        subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True)
        for args in (["conformance", "--help"], ["conformance"])
    )
    assert (helped.returncode, run.returncode) == (0, 1)
    assert "pip install 'modfs[conformance]'" in run.stderr


def test_suite_fails_with_details_in_an_authors_own_run(directory):
    (directory.parent / "test_mine.py").write_text(f"""
import modfs, modfs_conformance, pytest

class TestMine(modfs_conformance.Suite):
    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls):
        modfs.load_plugin("mine.py")
        modfs.configure("mine://", flaw="no-set-up")
        return "mine://{directory}"
""")
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-Werror", "-xk", ONE_CHECK]
    result = subprocess.run(command, cwd=directory.parent, capture_output=True, text=True)
    for text in "1 failed", "Rule: ", "no directories today":
        assert text in result.stdout
