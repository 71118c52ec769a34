"""Every way to copy or delete a run keeps one order."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner

import modfs
from modfs import checkpoint
from modfs.cli.app import cli
from modfs.errors import Changed
from modfs_conformance import faults
from tests.checkpoint.manager.support import before, meanwhile

KINDS = {"modfs-step.json": "record", ".safetensors": "shard", ".index.json": "index"}


def command(*words):
    def run(source, target):
        arguments = [word.format(source=source, target=target) for word in words]
        result = CliRunner().invoke(cli, arguments)
        assert result.exit_code == 0, result.output

    return run


def order_of(calls, methods):
    paths = [call.path for call in calls if call.method in methods]
    kinds = [next((k for end, k in KINDS.items() if path.endswith(end)), "mark") for path in paths]
    return [kind for kind, _ in itertools.groupby(kinds)]


@pytest.fixture
def step(file_root):
    checkpoint.Manager(file_root).save(1, {"w": np.ones(3)})
    return f"{file_root}/step-1"


@pytest.mark.parametrize(
    "copy",
    [
        modfs.copytree,
        modfs.move,
        command("sync", "{source}", "{target}"),
        command("cp", "-r", "{source}", "{target}"),
        command("cp", "{source}/*", "{target}"),
    ],
    ids=["copytree", "move", "sync", "cp -r", "cp"],
)
def test_a_step_arrives_record_first_and_mark_last(step, memory_root, copy):
    with faults.inject(memory_root) as calls:
        copy(step, memory_root)
    assert order_of(calls, {"commit", "copy_from"}) == ["record", "shard", "index", "mark"]


@pytest.mark.parametrize(
    "delete",
    [
        modfs.move,
        lambda step, empty: command("sync", "--delete", "--allow-empty", empty, step)("", ""),
        lambda step, _: checkpoint.Manager(step.removesuffix("/step-1"), keep_last=1).save(2, 0),
    ],
    ids=["move", "sync", "manager"],
)
def test_a_step_leaves_index_first_and_record_last(step, memory_root, delete):
    with faults.inject(step) as calls:
        delete(step, memory_root)
    assert order_of(calls, {"delete_file", "delete_version"}) == [
        "index",
        "shard",
        "mark",
        "record",
    ]


def test_another_tools_index_whose_shards_were_never_downloaded_copies_twice(
    file_root, memory_root
):
    index = b'{"weight_map": {"w": "pytorch_model-00001-of-00002.bin"}}'
    modfs.write_bytes(f"{file_root}/pytorch_model.bin.index.json", index)
    for _ in range(2):
        modfs.copytree(file_root, memory_root)
    assert modfs.read_bytes(f"{memory_root}/pytorch_model.bin.index.json") == index


def test_the_index_of_a_variant_is_copied_last(file_root, memory_root):
    modfs.write_bytes(f"{file_root}/a.safetensors.index.fp16.json", b'{"weight_map": {"w": "z"}}')
    modfs.write_bytes(f"{file_root}/z", b"weights")
    with faults.inject(memory_root) as calls:
        modfs.copytree(file_root, memory_root)
    assert [call.path[-1] for call in calls if call.method == "commit"] == ["z", "n"]


@pytest.mark.parametrize("copy", [modfs.sync, modfs.copytree])
def test_a_copy_whose_shards_gc_takes_commits_nothing_until_they_come_again(
    step, memory_root, copy
):
    def collect():
        assert checkpoint.gc(memory_root, min_age=0)

    with meanwhile(memory_root, before("commit", ".index.json"), collect) as met, suppress(Changed):
        copy(step, memory_root)
    assert met
    if copy is modfs.copytree:
        assert modfs.glob(f"{memory_root}/model*") == []
        copy(step, memory_root)
    assert checkpoint.verify(memory_root).tensors == 1
