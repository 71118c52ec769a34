"""What it costs that a plugin is in C: the example, beside the system call and beside `file`."""

import os
import shutil
import subprocess
from functools import partial
from typing import BinaryIO

import modfs
from benchmarks.harness import CHECKOUT, MIB, Bench
from benchmarks.models import gpt2, size_of
from modfs import checkpoint

FILE_SIZE = 64 * MIB
OFFSETS = range(0, FILE_SIZE, MIB)


def run(bench: Bench) -> None:
    if not shutil.which("cc"):
        bench.heading("Plugins in C: skipped, since there is no C compiler")
        return
    # The library outlasts this group, since a later one's workers load this process's plugins.
    source, library = CHECKOUT / "examples/modfs_cposix.c", CHECKOUT / "build/libcposix.so"
    include = f"-I{CHECKOUT}/modfs/include"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", include, source, "-o", library], check=True)
    modfs.load_plugin(library)
    _read(bench)
    _save(bench)


def _read(bench: Bench) -> None:
    path = bench.scratch / "data"
    path.write_bytes(os.urandom(FILE_SIZE))
    os.sync()
    with (
        open(path, "rb") as bare,
        modfs.open(f"cposix://{path}", "rb") as plugin,
        modfs.open(path, "rb") as local,
    ):
        if plugin.read(MIB) != os.pread(bare.fileno(), MIB, 0):
            raise RuntimeError("the readers disagree")
        bench.compare(
            "Read 1 MiB of an open file through the C plugin, warm cache",
            {
                "os.pread": partial(_pread, bare.fileno()),
                "modfs": partial(_seek_and_read, plugin),
                "modfs, on file": partial(_seek_and_read, local),
            },
            at_most={"os.pread": 1.2},
            rounds=200,  # Many short ones, so that a busy moment falls on every contender.
            calls=len(OFFSETS),
            nbytes=FILE_SIZE,
        )


def _pread(descriptor: int) -> None:
    for offset in OFFSETS:
        os.pread(descriptor, MIB, offset)


def _seek_and_read(file: BinaryIO) -> None:
    for offset in OFFSETS:
        file.seek(offset)
        file.read(MIB)


def _save(bench: Bench) -> None:
    state, target = gpt2(), bench.scratch / "saved"
    bench.compare(
        "Durable save of gpt2 through the C plugin",
        {
            "file": partial(checkpoint.save, target, state),
            "modfs": partial(checkpoint.save, f"cposix://{target}", state),
        },
        at_most={"file": 1.15},
        rounds=40,  # A disk is uneven, and the target is close.
        nbytes=size_of(state),
        set_up=os.sync,  # Or the next fsync would pay for deleting the last contender's files.
        tear_down=partial(shutil.rmtree, target),
    )
