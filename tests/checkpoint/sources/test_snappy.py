"""Snappy in TensorFlow's indexes. Arrow's copy of the Snappy library compresses the data here."""

import random
from pathlib import Path

import numpy as np
import pyarrow
import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint.sources.tensorflow import leveldb, snappy
from modfs.errors import DataLoss
from tests.checkpoint.sources.support import assert_every_call_reads, corruptions
from tests.checkpoint.support import assert_same

DATA = Path(__file__).parents[1] / "data" / "tensorflow" / "snappy"
STATE = {f"layer{n:02}/kernel": np.full(2, n, "float32") for n in range(40)}


def test_an_index_with_compressed_blocks_reads_on_every_scheme(root):
    modfs.copytree(DATA, f"{root}/saved")
    assert_every_call_reads(f"{root}/saved/ckpt", STATE, "tensorflow", root)


@pytest.mark.parametrize("size", [1, 61, 300, 70_000])
@pytest.mark.parametrize("alphabet", [1, 3, 256])
def test_whatever_snappy_writes_is_read(size, alphabet):
    data = bytes(random.Random(size).choices(range(alphabet), k=size)) * 2
    packed = pyarrow.compress(data, "snappy", asbytes=True)
    assert snappy.decompress(packed[-(-len(data).bit_length() // 7) :], len(data)) == data


def test_a_copy_may_give_its_distance_in_four_bytes():
    assert snappy.decompress(b"\x04ab\x13\x02\0\0\0", 7) == b"abababa"


@pytest.mark.parametrize("data", [b"\x0cab", b"\0a\x01\x02", b"\0a\x01\0", b"\0a\xfe\1\0", b"\0a"])
def test_a_malformed_block_is_refused(data):
    with pytest.raises(ValueError, match="compressed block"):
        snappy.decompress(data, 5)


def test_an_index_that_expands_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(leveldb, "MAX_EXPANDED_INDEX", 100)
    with pytest.raises(DataLoss, match="limit of 100"):
        checkpoint.load(DATA / "ckpt")


def test_a_corrupted_index_gives_the_right_values_or_an_error(memory_root):
    modfs.copytree(DATA, uri := f"{memory_root}/saved")
    for state, _ in corruptions(f"{uri}/ckpt", [f"{uri}/ckpt.index"], 200):
        assert_same(state, STATE)
