import tracemalloc

import numpy as np
import pytest

from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import InvalidArgument


def test_tensors_and_variables_load_as_tensors(root):
    checkpoint.save(root, {"t": rt.tensor([1, 2], "bfloat16"), "v": rt.Variable(3.0)})
    state = checkpoint.load(root)
    assert {type(value) for value in state.values()} == {rt.Tensor}
    assert (state["t"].dtype.name, state["t"].numpy().tolist()) == ("bfloat16", [1, 2])
    assert float(state["v"]) == 3


def test_restore_fills_variables_and_spares_what_was_read_from_them(memory_root):
    checkpoint.save(memory_root, [np.ones(2, np.float32), np.full(2, 2, np.float32), np.int64(0)])
    zeros = rt.tensor([0.0, 0.0])
    first, second = rt.Variable(zeros), rt.Variable(zeros)
    state = checkpoint.restore(memory_root, [first, second, np.int64(1)])
    assert state[:2] == [first, second]
    assert [value.numpy().tolist() for value in (first, second, zeros)] == [[1, 1], [2, 2], [0, 0]]


def test_restored_tensor_is_placed_like_the_one_it_replaces(memory_root):
    checkpoint.save(memory_root, [rt.tensor(1.0)])
    with rt.Context(cpu_devices=2):
        old = rt.tensor(0.0).to("/cpu:1")
        (new,) = checkpoint.restore(memory_root, [old])
    assert (new.device, float(new), float(old)) == (old.device, 1, 0)


def test_save_and_restore_make_no_copy(tmp_path):
    saved, target = (rt.Variable(np.full(4 << 20, value, np.float64)) for value in (1, 0))
    checkpoint.save(tmp_path, [rt.tensor(0)])  # Whatever is imported on first use.
    tracemalloc.start()
    checkpoint.save(tmp_path, [saved])
    checkpoint.restore(tmp_path, [target])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert target.numpy().all()


def test_update_during_a_save_does_not_reach_it(tmp_path):
    variable = rt.Variable(np.zeros(1 << 20, np.float32))
    checkpoint.save(tmp_path, [variable], progress=lambda done, _: done and variable.assign_add(1))
    assert variable.numpy().all()
    assert not checkpoint.load(tmp_path)[0].numpy().any()


def test_graph_is_fed_the_uri_of_its_save_and_restore_ops(root):
    variable = rt.Variable(1.0)
    with rt.Graph() as graph:
        uri = graph.placeholder("uint8", [None])
        save, restore = rt.save(uri, {"v": variable * 5}), rt.restore(uri, {"v": variable})
    feeds = {uri: np.frombuffer(f"{root}/é".encode(), np.uint8)}
    assert int(rt.Session(graph).run(save, feeds)) == 1
    assert float(variable) == 1
    rt.Session(graph).run(restore, feeds)
    assert float(variable) == float(checkpoint.load(f"{root}/é")["v"]) == 5


def test_what_cannot_be_saved_or_restored_is_named(memory_root):
    with pytest.raises(InvalidArgument, match="'t' is <Tensor"):
        rt.restore(memory_root, {"t": rt.tensor(1)})
    with pytest.raises(InvalidArgument, match="a symbol has no value"):
        checkpoint.save(memory_root, [rt.Graph().placeholder("float32")])
