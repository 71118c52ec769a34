"""Real ranks under gloo, forked from one process that has paid for the imports."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

DIED = "died"
_PATIENCE = 90

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "modfs.checkpoint", "pytest", __name__])


def launch(size, work, *args):
    """Return what `work(rank, *args)` returns on each rank, or `DIED`. Fail if one raises."""
    with tempfile.TemporaryDirectory() as scratch:
        processes, pipes = [], []
        try:
            for rank in range(size):
                pipe, theirs = _context.Pipe()
                setting = rank, size, f"{scratch}/store", dict(os.environ), theirs
                processes.append(_context.Process(target=_run, args=(*setting, work, args)))
                processes[-1].start()
                theirs.close()
                pipes.append(pipe)
            return [_receive(rank, pipe) for rank, pipe in enumerate(pipes)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _receive(rank, pipe):
    assert pipe.poll(_PATIENCE), f"rank {rank} hangs"
    try:
        result, failure = pipe.recv()
    except EOFError:
        return DIED
    assert not failure, f"on rank {rank}:\n{failure}"
    return result


def _run(rank, size, store, environment, pipe, work, args):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        timeout = timedelta(seconds=_PATIENCE / 2)
        dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
        pipe.send((work(rank, *args), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.poll(_PATIENCE)  # Leaving now would look like death to a slower rank.


def world():
    return dist.group.WORLD


def mesh(*shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def sharded_training(seed, *shape):
    """A model under FSDP whose shards are uneven and, for the last layer, some empty."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(6, 7), torch.nn.Linear(7, 7), torch.nn.Linear(7, 7), torch.nn.Linear(7, 2)
    )
    model[2].weight = model[1].weight
    fully_shard(model, mesh=mesh(*shape))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train(state, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        state["model"](torch.randn(5, 6, generator=generator)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def gathered(state):
    """The weights and the moments, whole, by PyTorch's own account."""
    tensors = dict(state["model"].state_dict())
    for number, moments in state["optimizer"].state_dict()["state"].items():
        tensors |= {f"{number}/{name}": moments[name] for name in ("exp_avg", "exp_avg_sq")}
    return {name: tensor.full_tensor().numpy().copy() for name, tensor in tensors.items()}
