"""Streaming between files and the standard streams."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import modfs
from modfs.cli.common import progress_bar
from modfs.cli.operands import Failures, expand
from modfs.errors import InvalidArgument
from modfs.files.location import Location

STANDARD_STREAM = "-"
_BLOCK_SIZE = 1024 * 1024


def send_to_stdout(words: Iterable[str], no_glob: bool) -> None:
    failures = Failures()
    for word in words:
        if word == STANDARD_STREAM:
            _send(sys.stdin.buffer)
            continue
        for operand in expand([word], no_glob, failures):
            with failures.reported():
                _refuse_own_output(operand.location)
                with modfs.open(operand.location.address, "rb") as file:
                    _send(file)
    failures.exit()


def receive_from_stdin(uri: str) -> None:
    """Publish standard input as a file once it ends."""
    with (
        modfs.open(uri, "wb") as file,
        progress_bar("Copying", hidden=sys.stdin.isatty()) as report,
    ):
        for block in _blocks(sys.stdin.buffer):
            file.write(block)
            report(file.tell(), 0)


def _refuse_own_output(source: Location) -> None:
    if source.mount.key[0] != "file":
        return
    try:
        output = os.fstat(sys.stdout.fileno())
        is_output = output.st_size and os.path.samestat(output, os.stat(source.path))
    except OSError:
        return
    if is_output:
        raise InvalidArgument("the input file is the output file", source.uri)


def _send(file: BinaryIO) -> None:
    for block in _blocks(file):
        rest = memoryview(block)
        try:
            while rest:  # Under `python -u` the stream is raw, and may take only a part.
                rest = rest[sys.stdout.buffer.write(rest) :]
            sys.stdout.buffer.flush()
        except OSError as error:
            error.filename = "standard output"
            raise


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)
    while block := read(_BLOCK_SIZE):
        yield block
