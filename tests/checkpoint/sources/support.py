"""What every reader of another tool's format must do."""

import random
import tracemalloc
import warnings

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint.sources import ReadTarget, with_source
from modfs.files.location import locate
from modfs.files.progress import Meter
from tests.checkpoint.support import assert_same

skips_quietly = pytest.mark.filterwarnings("ignore:.*skipped:RuntimeWarning")


def assert_every_call_reads(uri, expected, format, scratch):
    assert_same(checkpoint.load(uri), expected)
    summary = checkpoint.inspect(uri)
    assert summary.format == format
    assert checkpoint.verify(uri)[:2] == (len(summary.tensors), summary.nbytes)
    checkpoint.convert(uri, f"{scratch}/converted")
    assert_same(checkpoint.load(f"{scratch}/converted"), expected)


def assert_boxes_read(uri, name, expected):
    """Read seeded boxes of one tensor, as a rank reads its part, into strided memory."""
    rng = random.Random(0)

    def read(source):
        (tensor,) = [each for each in source.tensors if each.name == name]
        source.prepare([tensor])
        for _ in range(20):
            cuts = tuple(slice(*sorted(rng.sample(range(n + 1), 2))) for n in expected.shape)
            out = np.zeros_like(expected[cuts], order="F")
            with Meter(None, out.nbytes) as meter:
                source.read([ReadTarget(tensor, out, tuple(cut.start for cut in cuts))], meter)
            assert_same(out, expected[cuts])

    with_source(locate(uri), read)


def corruptions(uri, files, count):
    """Damage one of the files at a time, and yield what then loads, unless modfs refuses."""
    rng = random.Random(0)
    refusals = 0
    for _ in range(count):
        file = rng.choice(files)
        sound = modfs.read_bytes(file)
        data, at = bytearray(sound), rng.randrange(len(sound))
        match rng.randrange(4):
            case 0:
                del data[at:]
            case 1:
                data[at : at + 4] = b"\xff" * 4
            case _:
                data[at] ^= 1 << rng.randrange(8)
        modfs.write_bytes(file, data)
        try:
            with warnings.catch_warnings(action="ignore"):
                state = checkpoint.load(uri)
        except modfs.Error:
            refusals += 1
        else:
            yield state, len(data) < len(sound)
        modfs.write_bytes(file, sound)
    assert refusals


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
