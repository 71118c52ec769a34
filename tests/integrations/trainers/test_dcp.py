import dataclasses
import enum
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, InvalidArgument, Unimplemented
from modfs.integrations.dcp import StorageReader, StorageWriter
from tests.checkpoint.ranks.launch import gathered, launch, sharded_training, train
from tests.checkpoint.support import flip, shards

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


@dataclasses.dataclass
class Progress:
    epoch: int


def state(n):
    return {
        "model": {
            "a.weight": torch.full((3, 2), n, dtype=torch.bfloat16).T,
            "empty": torch.zeros(0, 2),
        },
        "groups": [{"rate": n / 10, "betas": (0.9, n)}, {"scalar": torch.tensor(n)}],
        "random": ("MT19937", np.arange(4) + n, torch.tensor([n])),
        "arrays": {"one": np.arange(3) + n, "listed": [np.ones(2) * n]},
        "losses": [0.5] * n,
    }


def assert_is(loaded, n):
    expected = state(n)
    assert loaded["random"][0] == "MT19937"
    loaded["random"], expected["random"] = loaded["random"][1:], expected["random"][1:]
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def failure_of(call, *args, **keywords):
    with pytest.raises(CheckpointException) as raised:
        call(*args, **keywords)
    return next(iter(raised.value.failures.values()))[0]


def test_what_it_writes_is_an_ordinary_checkpoint_that_it_reads_back(root):
    dcp.save(state(1), storage_writer=StorageWriter(root))
    dcp.save(state(2), storage_writer=StorageWriter(), checkpoint_id=root)
    assert (
        len(modfs.listdir(root))
        == len(shards(root)) + 1
        == len(checkpoint.inspect(root).shards) + 1
    )
    assert all(safetensors.torch.load(modfs.read_bytes(uri)) for uri in shards(root))
    assert_is(checkpoint.restore(root, state(1)), 2)
    dcp.load(target := state(1), storage_reader=StorageReader(root))
    assert_is(target, 2)


def test_it_reads_what_save_wrote_and_casts_as_pytorch_does(memory_root):
    checkpoint.save(memory_root, {"model": {"w": np.arange(4.0)}, "step": 3, "more": 1})
    target = {"model": {"w": torch.nn.Parameter(torch.zeros(4))}, "step": None}
    dcp.load(target, storage_reader=StorageReader(memory_root))
    assert (target["model"]["w"].tolist(), target["step"]) == ([0, 1, 2, 3], 3)


def test_a_size_comes_back_as_one_and_a_tuple_as_a_tuple(memory_root):
    def shapes(size):
        return {"one": size, "inside": [size, ({"deep": size},)], "tuple": tuple(size)}

    dcp.save(shapes(torch.Size([2, 3])), storage_writer=StorageWriter(memory_root))
    dcp.load(target := shapes(torch.Size()), storage_reader=StorageReader(memory_root))
    assert repr(target) == repr(shapes(torch.Size([2, 3])))


def test_damage_is_found(memory_root):
    dcp.save({"w": torch.ones(9)}, storage_writer=StorageWriter(memory_root))
    flip(shards(memory_root)[0], -1)
    failure = failure_of(dcp.load, {"w": torch.zeros(9)}, storage_reader=StorageReader(memory_root))
    assert isinstance(failure, DataLoss)


@pytest.mark.parametrize(
    ("extra", "options", "kind", "words"),
    [
        ({"call": print}, {}, InvalidArgument, "'call'"),
        ({"at": Progress(1)}, {}, InvalidArgument, "this Progress would not load"),
        ({"phases": [Phase.WARM]}, {}, InvalidArgument, "'phases'"),
        ({"sparse": torch.ones(2).to_sparse()}, {}, ValueError, "sparse"),
        ({}, {"use_collectives": False}, Unimplemented, "use_collectives"),
        (
            {},
            {"planner": dcp.DefaultSavePlanner(enable_plan_caching=True)},
            Unimplemented,
            "caching",
        ),
    ],
)
def test_a_refused_save_leaves_the_old_checkpoint_and_nothing_else(
    root, extra, options, kind, words
):
    dcp.save(state(1), storage_writer=StorageWriter(root))
    before = modfs.listdir(root)
    with pytest.raises((CheckpointException, kind)) as raised:
        dcp.save(state(2) | extra, storage_writer=StorageWriter(root), **options)
    failure = raised.value.failures[0][0] if raised.type is CheckpointException else raised.value
    assert isinstance(failure, kind)
    assert words in str(failure)
    assert modfs.listdir(root) == before
    assert_is(checkpoint.restore(root, state(2)), 1)


def test_a_writer_takes_its_options_to_another_process(gs_root, run_python):
    modfs.configure("gs://test", timeout=7)
    pickled = pickle.dumps(StorageWriter(gs_root)).hex()
    program = "import modfs.extend, pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))\n"
    assert "'timeout': 7" in run_python(f"{program}print(modfs.extend.configured('gs'))", pickled)


def as_dict(training):
    return dict(zip(training, get_state_dict(*training.values()), strict=True))


def save_on_ranks(rank, root):
    train(training := sharded_training(0), [1, 2])
    dcp.async_save(as_dict(training), storage_writer=StorageWriter(root)).result()
    writer = StorageWriter(f"{root}/{rank}")
    assert "different checkpoints" in str(
        failure_of(dcp.save, as_dict(training), storage_writer=writer)
    )
    before = modfs.listdir(root)
    unfit = {f"own {rank}": torch.ones(2).to_sparse() if rank else torch.ones(2)}
    assert "sparse" in str(failure_of(dcp.save, unfit, storage_writer=StorageWriter(root)))
    assert modfs.listdir(root) == before
    return gathered(training)


def load_on_ranks(rank, root):
    training = sharded_training(1)
    dcp.load(loaded := as_dict(training), storage_reader=StorageReader(root))
    set_state_dict(
        *training.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    return gathered(training)


def test_fsdp_is_saved_on_three_ranks_and_loaded_on_two_and_on_none(gs_root):
    saved = launch(3, save_on_ranks, gs_root)[0]
    np.testing.assert_equal(launch(2, load_on_ranks, gs_root), [saved] * 2)
    for name, weights in checkpoint.load(gs_root, framework="numpy")["model"].items():
        np.testing.assert_array_equal(weights, saved[name])
