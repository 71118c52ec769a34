import pytest

import modfs


def test_help_lists_commands_from_plugins_too(run_modfs):
    assert "gcs-server" in run_modfs("--help").stdout
    assert run_modfs("--version").stdout == f"modfs {modfs.__version__}\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nonsense"], "No such command"),
        (["checkpoint", "inspect"], "Missing argument"),
        (["checkpoint", "inspect", "gz://b/x"], "did you mean gs://"),
        (["checkpoint", "inspect", "/no/such\x1b[2J\nfile"], r"/no/such\x1b[2J\nfile"),
        (["checkpoint", "inspect", "gs://test/x", "--option", "nope=1"], "stat_cache_max_age"),
    ],
)
def test_failure_is_one_clean_line(run_modfs, args, cause):
    result = run_modfs(*args)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert line.isprintable()
