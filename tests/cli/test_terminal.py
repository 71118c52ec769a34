"""Real processes, on real terminals and pipes."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys

import pytest

import modfs

# A store whose files take minutes to read, so that a signal always finds transfers under way.
SLOW_MODFS = """
import time, modfs.cli, modfs_posix.filesystem as posix
from modfs import abi
from modfs.files.location import locate
cls = type(locate("/").fs)
locate("/").fs.concurrency = 4
cls.copy_from = abi.FileSystem.copy_from
read_into = posix.Reader.read_into
posix.Reader.read_into = lambda *args: time.sleep(0.1) or read_into(*args)
modfs.cli.main()
"""
TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


@pytest.fixture
def terminal():
    master, slave = pty.openpty()
    processes = []

    def start(*command, **keywords):
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PATH": path}
        command = [sys.executable, "-c", TAKE_TERMINAL, *command]
        processes.append(subprocess.Popen(command, stdin=slave, env=env, **keywords))
        return processes[-1], master

    yield start
    for process in processes:
        process.kill()
        process.wait()
    os.close(master)
    os.close(slave)


def expect(master, pattern):
    seen = b""
    while not re.search(pattern, re.sub(rb"\x1b\[[\d;?]*\w", b"", seen)):
        assert select.select([master], [], [], 20)[0], seen
        seen += os.read(master, 65536)
    return seen


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_every_transfer_and_leaves_nothing(terminal, tmp_path, number):
    (tmp_path / "out").mkdir()
    for name in "abcd":
        with open(tmp_path / name, "wb") as file:
            file.truncate(10**8)
    process, master = terminal(sys.executable, "-c", SLOW_MODFS, "cp", *"abcd", "out", cwd=tmp_path)
    expect(master, rb"Copying .*/400.0 MB .*B/s \d+:\d\d:\d\d")
    assert len(os.listdir(tmp_path / "out")) > 1
    if number == signal.SIGINT:
        os.write(master, b"\x03")
    else:
        process.send_signal(number)
    assert b"Traceback" not in expect(master, rb"modfs: (interrupted|terminated)")
    assert process.wait(20) == 128 + number
    assert os.listdir(tmp_path / "out") == []


def test_cat_streams_and_a_closed_pipe_is_quiet(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**38)
    command = [sys.executable, "-m", "modfs", "cat", tmp_path / "huge"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3) == bytes(3)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_full_output_is_one_line():
    command = [sys.executable, "-E", "-m", "modfs", "cat", __file__]
    with open("/dev/full", "wb") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "modfs: standard output: no space left on device\n"


@pytest.mark.parametrize("argument", ["ls", "--help"])
def test_quick_commands_import_nothing_heavy(run_modfs, argument):
    result = run_modfs(argument, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"rich", "numpy", "fsspec", "pytest"})


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", 'eval "$(modfs completion bash)"'),
        ("zsh -f", 'autoload compinit; compinit -uD; eval "$(modfs completion zsh)"'),
    ],
)
def test_tab_completes_commands_uris_and_paths(terminal, gs_root, tmp_path, shell, setup):
    if not shutil.which(shell.split()[0]):
        pytest.skip("the shell is not installed")
    modfs.write_bytes(f"{gs_root}/dir/a b", b"remote+", parents=True)
    (tmp_path / "local.txt").write_text("nearby")
    _, master = terminal(*shell.split(), cwd=tmp_path)
    os.write(master, f"unset HISTFILE; {setup}; echo $((6*7))ready\n".encode())
    expect(master, rb"42ready")
    os.write(master, f"modfs ca\t{gs_root}/d\t\tlo\t\n".encode())
    expect(master, rb"remote\+nearby")


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_completes_uris_and_paths(terminal, gs_root, tmp_path):
    modfs.write_bytes(f"{gs_root}/remote", b"")
    (tmp_path / "local.txt").touch()
    asks = f"complete -C 'modfs cat {gs_root}/r'; complete -C 'modfs cat lo'"
    _, master = terminal("fish", "-Nc", f"modfs completion fish | source; {asks}", cwd=tmp_path)
    expect(master, rb"/remote\s+local.txt")


def test_ctrl_c_is_ignored_by_a_command_that_was_started_in_the_background():
    command = [
        "sh",
        "-c",
        'trap "" INT; exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "modfs",
        "cat",
        "-",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"a")
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        assert (process.communicate(b"b", timeout=20)[0], process.returncode) == (b"b", 0)
