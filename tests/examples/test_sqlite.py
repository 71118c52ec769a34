import json
from pathlib import Path

from tests.conformance.heavy import LIGHT

PLUGIN = Path(__file__).parents[2] / "examples" / "modfs_sqlite.py"


def test_sqlite_plugin_conforms(run_modfs, tmp_path):
    result = run_modfs(
        *("conformance", "sqlite://scratch", "--plugin", PLUGIN),
        *("--option", f"directory={tmp_path}", "--json", tmp_path / "report.json"),
        *("--require", "ATOMIC_REPLACE", "--require", "CROSS_PROCESS", "-k", LIGHT),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (target,) = json.loads((tmp_path / "report.json").read_text())["targets"]
    assert sum(check["outcome"] == "passed" for check in target["checks"]) > 100
