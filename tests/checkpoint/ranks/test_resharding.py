import json
import random
from argparse import Namespace
from collections import deque

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from modfs import checkpoint
from modfs.checkpoint import PerRank
from modfs.errors import InvalidArgument
from modfs.files.location import GuardedReader
from tests.checkpoint.ranks.launch import gathered, launch, mesh, sharded_training, train, world
from tests.checkpoint.support import assert_same, shards


def train_and_save(rank, root):
    state = sharded_training(0)
    train(state, range(2))
    checkpoint.save(root, state | {"step": 2, "seed": PerRank(10 + rank)}, group=world())
    saved = gathered(state)
    train(state, range(2, 4))
    return saved, gathered(state)


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    """A checkpoint from four ranks, the state in it, and the state two steps later."""
    root = str(tmp_path_factory.mktemp("fsdp"))
    return root, *launch(4, train_and_save, root)[0]


def resume(rank, root):
    state = sharded_training(1) | {"step": 0, "seed": PerRank(0)}
    state = checkpoint.restore(root, state, group=world())
    assert (state["step"], state["seed"].value) == (2, 10 + rank)
    train(state, range(2, 4))
    return gathered(state)


def test_fsdp_training_resumes_bit_for_bit(fsdp):
    root, _, later = fsdp
    assert_same(launch(4, resume, root), [later] * 4)


def resume_on_three(rank, root):
    state = sharded_training(1) | {"step": 0, "seed": PerRank(-1)}
    with pytest.raises(InvalidArgument, match=r"seed.*4 ranks, not 3"):
        checkpoint.restore(root, state, group=world())
    with pytest.raises(InvalidArgument, match=r"seed.*4 ranks, not 3"):
        checkpoint.load(root, group=world())
    assert checkpoint.load(root, keys="step", group=world()) == {"step": 2}
    with pytest.warns(RuntimeWarning, match=r"seed.*4 ranks, not 3"):
        assert checkpoint.restore(root, state, strict=False, group=world())["seed"].value == -1
    state = sharded_training(2) | {"step": 0, "seed": [None] * 4}
    state = checkpoint.restore(root, state, group=world())
    assert state["seed"] == [10, 11, 12, 13]
    restored = gathered(state)
    train(state, [2])
    return restored


def test_three_ranks_resume_from_four_and_are_told_of_values_that_have_no_rank(fsdp):
    root, saved, _ = fsdp
    assert_same(launch(3, resume_on_three, root), [saved] * 3)


def test_one_process_with_numpy_alone_loads_the_whole_tensors(fsdp, run_python):
    root, saved, _ = fsdp
    program = """if True:
        import json, sys
        sys.modules["torch"] = None
        from modfs import checkpoint
        state = checkpoint.load(sys.argv[1], framework="numpy")
        tensors = dict(state["model"])
        for number, moments in state["optimizer"]["state"].items():
            tensors |= {f"{number}/{name}": moments[name] for name in ("exp_avg", "exp_avg_sq")}
        print(json.dumps({name: array.tolist() for name, array in tensors.items()}))
    """
    assert json.loads(run_python(program, root)) == {k: v.tolist() for k, v in saved.items()}


def test_tied_dtensors_are_stored_once(fsdp):
    assert checkpoint.inspect(fsdp[0]).tensors["model/1.weight"].tied == ("model/2.weight",)


def test_convert_merges_the_pieces(fsdp, file_root):
    root, saved, _ = fsdp
    checkpoint.convert(root, file_root)
    (shard,) = shards(file_root)
    merged = safetensors.numpy.load_file(shard)
    for name in "0.weight", "3.weight", "3.bias":
        assert_same(merged[f"model/{name}"], saved[name])
    assert checkpoint.load(file_root)["seed"] == [10, 11, 12, 13]


def cross_layouts(rank, root):
    grid, line = mesh(2, 2), mesh()
    whole = torch.arange(35).reshape(5, 7).bfloat16()
    layouts = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(1), Shard(1)]),
        (grid, [Replicate(), Shard(0)]),
        (grid, [Replicate(), Replicate()]),
        (line, [Shard(0)]),
        (DeviceMesh("cpu", [1, 3]), [Shard(1)]),
    ]
    state = [distribute_tensor(whole, *layout, src_data_rank=None) for layout in layouts]
    state += [distribute_tensor(torch.tensor(2.5), line), distribute_tensor(whole[:0], line)]
    checkpoint.save(root, state, group=world())
    expected = [whole] * len(layouts) + [torch.tensor(2.5), whole[:0]]
    torch.testing.assert_close(checkpoint.load(root), expected, rtol=0, atol=0)

    blanks = [distribute_tensor(whole * 0, *layout, src_data_rank=None) for layout in layouts]
    checkpoint.restore(root, [*blanks[::-1], None, None], group=world())
    for blank, original in zip(blanks, state, strict=False):
        assert torch.equal(blank.to_local(), original.to_local())

    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 10)
    weight = layer.weight.detach().clone()
    fully_shard(parallelize_module(layer, grid["inner"], ColwiseParallel()), mesh=grid["outer"])
    checkpoint.save(root, layer, group=world())
    assert torch.equal(checkpoint.load(root)["weight"], weight)

    hybrid = sharded_training(0, 2, 2)
    train(hybrid, [0])
    checkpoint.save(root, hybrid, group=world())
    flat = checkpoint.restore(root, sharded_training(1), group=world())
    assert_same(gathered(flat), gathered(hybrid))


def test_any_layout_on_a_mesh_restores_to_any_other(file_root):
    assert launch(4, cross_layouts, file_root) == [None] * 4


def save_replicas(rank, root):
    tensors = [torch.full([1000], float(number)) for number in range(8)]
    tensors[:4] = [distribute_tensor(tensor, mesh(), [Replicate()]) for tensor in tensors[:4]]
    totals = []
    checkpoint.save(root, tensors, group=world(), progress=lambda _, total: totals.append(total))
    return totals[-1]


def test_replicas_are_written_once_and_spread_over_the_ranks(gs_root):
    assert launch(4, save_replicas, gs_root) == [8000] * 4
    assert [set(tensor.tolist()) for tensor in checkpoint.load(gs_root)] == [{n} for n in range(8)]


def read_a_third(rank, root):
    whole = torch.arange(12 << 18, dtype=torch.int32).reshape(12, -1)
    checkpoint.save(root, distribute_tensor(whole, mesh(), [Shard(0)]), group=world())
    three = DeviceMesh("cpu", [0, 1, 2])
    if rank == 3:
        return None
    sizes, read_into = [], GuardedReader.read_into
    GuardedReader.read_into = lambda *args: sizes.append(read_into(*args)) or sizes[-1]
    target = distribute_tensor(torch.zeros_like(whole), three, [Shard(0)], src_data_rank=None)
    checkpoint.restore(root, target, group=three.get_group())
    assert torch.equal(target.to_local(), whole[4 * rank : 4 * rank + 4])
    return round(sum(sizes) / whole.nbytes, 2)


def test_each_rank_reads_only_its_part(file_root):
    assert launch(4, read_a_third, file_root) == [0.33, 0.33, 0.33, None]


def keep_own_values(rank, root):
    generator, python = torch.Generator().manual_seed(rank), random.Random(rank)
    shared = np.ones(3)
    state = {
        "seen": PerRank([np.full(rank + 1, n) for n in range(rank)]),
        "random": PerRank([generator, python]),
        "alias": PerRank(shared),
        "shared": shared,
    }
    checkpoint.save(root, state, group=world())
    draws = torch.rand(1, generator=generator).item(), python.random()
    checkpoint.restore(root, state, group=world())
    assert (torch.rand(1, generator=generator).item(), python.random()) == draws
    loaded = checkpoint.load(root, group=world())
    assert_same(loaded["seen"].value, state["seen"].value)
    assert_same(loaded["shared"], shared)

    pair = dist.new_group([0, 2])
    if rank != 1:
        checkpoint.save(f"{root}/pair", PerRank(rank), group=pair)
    return draws


def test_each_rank_gets_its_own_random_state_back(file_root):
    assert len(set(launch(3, keep_own_values, file_root))) == 3
    assert "seen/2/1" in checkpoint.inspect(file_root).tensors
    assert checkpoint.load(f"{file_root}/pair") == [0, 2]


def save_and_load_ordinary_values(rank, root):
    own = {"seen": {rank}} if rank else None  # Rank 0's state alone would fit format 1.
    checkpoint.save(f"{root}/one", {"own": PerRank(own)}, group=world())
    args = Namespace(window=deque([PerRank(np.full(2, rank)), np.ones(1)], 3), names={*"abcdef"})
    checkpoint.save(f"{root}/two", args, group=world())
    loaded = checkpoint.load(f"{root}/two", group=world())
    return loaded.window.maxlen, loaded.window[0].value.tolist(), loaded.names


def test_ordinary_values_are_saved_and_loaded_by_a_group(tmp_path):
    results = launch(2, save_and_load_ordinary_values, str(tmp_path))
    assert results == [(3, [rank, rank], {*"abcdef"}) for rank in range(2)]
    assert checkpoint.inspect(tmp_path / "one").format == "modfs 2"
    assert checkpoint.load(tmp_path / "one") == {"own": [None, {"seen": {1}}]}
