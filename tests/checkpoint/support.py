import json
import struct
from argparse import Namespace
from collections import deque
from datetime import datetime, time
from types import SimpleNamespace

import numpy as np
import xxhash

import modfs
from modfs import checkpoint

INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64)


def random_array(shape, dtype="float32", seed=0):
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(seed)
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    data = rng.bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def assert_same(actual, expected):
    """Require the same types, order and bits throughout two trees."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        same_bits = actual.tobytes() == expected.tobytes()
        assert same_bits
    elif isinstance(expected, deque):
        assert_same([actual.maxlen, *actual], [expected.maxlen, *expected])
    elif isinstance(expected, Namespace | SimpleNamespace):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, datetime | time | complex):  # == ignores zones, folds and signs.
        assert repr(actual) == repr(expected)
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected


def round_trip(root, state, **options):
    checkpoint.save(root, state)
    return checkpoint.load(root, **options)


def shards(root):
    return [f"{root}/{name}" for name in modfs.listdir(root) if name.endswith(".safetensors")]


def flip(uri, position, mask=1):
    data = bytearray(modfs.read_bytes(uri))
    data[position] ^= mask
    modfs.write_bytes(uri, data)


def rewrite_index(root, edit):
    """Change an index, and give it the checksum that the format describes."""
    document = json.loads(modfs.read_bytes(f"{root}/{INDEX}"))
    edit(document)
    text = json.dumps(document, separators=(",", ":")).encode()
    sealed = text[:22] + xxhash.xxh3_64_hexdigest(text[38:]).encode() + text[38:]
    modfs.write_bytes(f"{root}/{INDEX}", sealed)


def restored(root, state, into, **options):
    checkpoint.save(root, state)
    return checkpoint.restore(root, into, **options)
