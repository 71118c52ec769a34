import json

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.saving.commit import Transaction
from modfs.checkpoint.saving.pipeline import collect, write_part
from modfs.checkpoint.saving.shards import array_chunks
from modfs.errors import FailedPrecondition, InvalidArgument
from modfs.files.location import locate
from tests.checkpoint.support import assert_same, shards

STATE = {"a": np.arange(3), "b": np.ones((2, 2))}


def save_by_two_writers(root, mishap=lambda reports: None):
    directory, flat = locate(root), flatten(STATE)
    with Transaction(directory, overwrite=True) as transaction:
        reports = [
            json.loads(json.dumps(write_part(directory, {shard.name: [piece]}, array_chunks, 1)))
            for shard, piece in zip(transaction.name_shards(2), flat.tensors, strict=True)
        ]
        mishap(reports)
        specs = [piece.spec for piece in flat.tensors]
        transaction.commit(collect(transaction, flat.tree, specs, {}, reports))


def test_a_leader_that_writes_no_shard_commits_from_json_reports(root):
    save_by_two_writers(root)
    assert_same(checkpoint.load(root), STATE)


def test_a_missing_report_commits_nothing(memory_root):
    with pytest.raises(InvalidArgument, match="no pieces"):
        save_by_two_writers(memory_root, list.pop)
    assert modfs.listdir(memory_root) == []


def test_a_short_shard_commits_nothing(memory_root):
    with pytest.raises(FailedPrecondition, match="finds 1 bytes"):
        save_by_two_writers(memory_root, lambda _: modfs.write_bytes(shards(memory_root)[1], b"x"))
    assert modfs.listdir(memory_root) == []
