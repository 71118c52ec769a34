import json
from pathlib import Path

import pytest

from tests.conformance.heavy import LIGHT

PLUGIN = Path(__file__).parents[2] / "examples" / "modfs_sqlite.py"


@pytest.mark.servers
def test_sqlite_plugin_conforms(run_modfs, tmp_path):
    result = run_modfs(
        *("conformance", "sqlite://scratch", "--plugin", PLUGIN),
        *("--option", f"directory={tmp_path}", "--json", tmp_path / "report.json"),
        *("--require", "ATOMIC_REPLACE", "--require", "CROSS_PROCESS", "-k", LIGHT),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (target,) = json.loads((tmp_path / "report.json").read_text())["targets"]
    assert sum(check["outcome"] == "passed" for check in target["checks"]) > 100


def test_a_killed_writer_shows_nothing_and_a_sweep_takes_its_parts(run_python, tmp_path):
    program = """
import os, signal, sqlite3, sys, modfs
from modfs.files.location import locate

if os.fork() == 0:
    modfs.load_plugin(sys.argv[1])
    file = modfs.open("sqlite://db/run/a", "wb")
    for _ in range(30):
        file.write(bytes(1 << 20))
    os.kill(os.getpid(), signal.SIGKILL)
os.wait()
modfs.load_plugin(sys.argv[1])
has_parts = lambda: bool(sqlite3.connect("db.sqlite").execute("SELECT 1 FROM chunks").fetchall())
fs = locate("sqlite://db/").fs
print(modfs.listdir("sqlite://db/"), fs.sweep("/run", 3600, False), fs.sweep("/", 0, False))
print(has_parts(), [entry.name for entry in fs.sweep("/run", 0, False)], has_parts())
"""
    assert run_python(program, PLUGIN, cwd=tmp_path) == "[] [] []\nTrue ['upload-1'] False\n"
