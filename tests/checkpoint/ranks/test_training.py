import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import modfs
from modfs import checkpoint
from modfs.checkpoint import Manager, PerRank
from modfs.errors import FailedPrecondition, InvalidArgument, Unavailable
from tests.checkpoint.ranks.launch import DIED, gathered, launch, sharded_training, train, world
from tests.checkpoint.support import assert_same, flip, shards


def save_beside_training(rank, root):
    state, trained = sharded_training(0), threading.Event()
    train(state, [0])
    expected = gathered(state)
    # Rank 1's save is held up while the others' wait for it, and all go on training.
    hold = (lambda *_: trained.wait(30)) if rank == 1 else None
    future = checkpoint.save_async(root, state, group=world(), progress=hold)
    train(state, range(1, 4))
    assert not future.done()
    dist.barrier()
    trained.set()
    train(state, range(4, 6))
    future.result()
    assert_same(gathered(checkpoint.restore(root, sharded_training(1), group=world())), expected)

    with pytest.raises(InvalidArgument, match="DTensor"):
        checkpoint.save_async(f"{root}/alone", state).result()
    with pytest.raises(InvalidArgument, match="not an array"):
        checkpoint.save_async(root, object() if rank else 1, group=world())
    last = checkpoint.save_async(root, PerRank(torch.tensor(rank)), group=world())
    dist.destroy_process_group()
    last.result()


def test_an_asynchronous_save_runs_beside_the_collectives_of_training(file_root):
    assert launch(3, save_beside_training, file_root) == [None] * 3
    assert checkpoint.load(file_root) == [0, 1, 2]


def save_to_two_stores(rank, slow, quick):
    released = threading.Event()
    hold = (lambda *_: released.wait(30)) if rank else None
    first = checkpoint.save_async(slow, PerRank(torch.tensor(rank)), group=world(), progress=hold)
    checkpoint.save_async(quick, PerRank(torch.tensor(-rank)), group=world()).result()
    assert not first.done()
    dist.barrier()
    released.set()
    first.result()


def test_the_ranks_saves_to_two_filesystems_run_side_by_side(gs_root, file_root):
    assert launch(2, save_to_two_stores, gs_root, file_root) == [None] * 2
    assert (checkpoint.load(gs_root), checkpoint.load(file_root)) == ([0, 1], [0, -1])


def fall_back(rank, root):
    state, history = sharded_training(0), {}
    with Manager(root, keep_last=2, group=world()) as manager:
        assert manager.load_latest(into=state) is None
        for step in 1, 2, 3:
            train(state, [step])
            history[step] = gathered(state)
            manager.save_async(step, state | {"own": PerRank(torch.ones(1 << 18))})
        assert manager.steps() == [2, 3]
    if rank == 1:
        flip(max(shards(f"{root}/step-3")), -1)  # Only this rank reads that byte.
    dist.barrier()
    with Manager(root, keep_last=2, group=world()) as manager:
        target = sharded_training(1) | {"own": PerRank(torch.zeros(1 << 18))}
        with pytest.warns(RuntimeWarning, match="step 3.*damaged.*own/1"):
            step, state = manager.load_latest(into=target)
        assert_same(gathered(state), history[2])
        manager.save(3, state)
        return step, manager.steps()


def test_if_one_rank_finds_damage_all_fall_back_together(gs_root):
    assert launch(2, fall_back, gs_root) == [(2, [2, 3])] * 2


def stop_on_sigterm(rank, root):
    with Manager(root, watch_sigterm=True, group=world()) as manager:
        for step in range(20):
            if step == {0: 9, 1: 4}.get(rank):
                os.kill(os.getpid(), signal.SIGTERM)
            if manager.should_stop():
                manager.save(step, {"step": step, "rank": PerRank(rank)})
                break
        return step, manager.steps()


def test_sigterm_at_different_steps_stops_and_saves_all_ranks_at_one(file_root):
    assert launch(3, stop_on_sigterm, file_root) == [(4, [4])] * 3
    assert checkpoint.load(f"{file_root}/step-4") == {"step": 4, "rank": [0, 1, 2]}


def disagree(rank, root):
    with Manager(root, group=world()) as manager:
        for save in manager.save, manager.save_async:
            with pytest.raises(InvalidArgument, match="different steps"):
                save(5 + rank, {})
        manager.save_async(5, {"loss": rank})
        with pytest.raises(InvalidArgument, match="'loss'"):
            manager.wait()
        manager.save(6, {"loss": 0}, metric=rank)
    with Manager(f"{root}/{rank}", group=world()) as manager:
        with pytest.raises(InvalidArgument, match="different directories"):
            manager.load_latest()
        with pytest.raises(InvalidArgument, match="different steps"):
            manager.save(7, {})
    with Manager("memory://disk/run", group=world()) as manager:
        with pytest.raises(FailedPrecondition, match="separate disks"):
            manager.save(1, {})
        assert manager.steps() == []


def test_a_manager_refuses_different_steps_directories_and_disks(file_root):
    assert launch(2, disagree, file_root) == [None] * 2
    assert Manager(file_root).steps() == [6]


def die_in_the_background(rank, root):
    def progress(done, total):
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)

    manager = Manager(root, keep_last=1, group=world())
    manager.save(1, PerRank(torch.ones(2)))
    manager.save_async(2, PerRank(torch.zeros(2)), progress=progress)
    with pytest.raises(Unavailable):
        manager.close()


def test_a_death_during_an_asynchronous_save_keeps_the_step_before(file_root):
    assert launch(2, die_in_the_background, file_root) == [None, DIED]
    assert modfs.exists(f"{file_root}/step-2")
    with pytest.warns(RuntimeWarning, match="step 2.*unfinished"):
        assert Manager(file_root).load_latest()[0] == 1
