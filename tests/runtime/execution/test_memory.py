"""Contexts, and which buffers an op may overwrite."""

import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import FailedPrecondition, InvalidArgument


def address(value):
    """Unlike `numpy()`, this does not share the buffer."""
    return value._snapshot()._buffer.wait().ctypes.data


def _refuse(xp, x):
    raise ValueError("on purpose")


FAIL = rt.Op("Fail", _refuse, lambda x: x)


@contextmanager
def gated():
    """Keep the worker from running the ops of this block until it ends."""
    gate = threading.Event()
    rt.Op("Gate", lambda xp, x: xp.array(gate.wait(30)), lambda x: x)(True)
    try:
        yield
    finally:
        gate.set()


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def context(request):
    with rt.Context(asynchronous=request.param) as context:
        yield context


@pytest.fixture
def later():
    with rt.Context(asynchronous=True) as context:
        yield context


def test_an_op_writes_into_an_input_that_was_given_up(context):
    x, other = rt.tensor([1.0, 2.0]), rt.tensor([10.0, 20.0])
    before = address(x)
    y = other - rt.move(rt.move(x) * 2)
    assert (address(y), y.numpy().tolist()) == (before, [8, 16])
    for use in x.numpy, lambda: x + 1, lambda: rt.Variable(x), x.__dlpack__:
        with pytest.raises(FailedPrecondition, match="given up"):
            use()


def test_an_input_of_another_shape_or_dtype_is_not_reused(context):
    assert (rt.move(rt.tensor([1.0])) + rt.tensor([1.0, 2.0])).numpy().tolist() == [2, 3]
    assert (rt.move(rt.tensor([1.0])) < 2).numpy().dtype == bool


def test_a_handle_dropped_before_its_op_runs_is_reused(later):
    dropped, held = rt.tensor([1.0]), rt.tensor([5.0])
    before = address(dropped)
    with gated():
        first, second = dropped + held, (dropped * dropped + 1) * held
        del dropped
        assert first._buffer.data is None
    assert address(second) == before != address(first)
    assert [float(value) for value in (first, second, held)] == [6, 10, 5]


def _in_graph(x):
    with rt.Graph() as graph:
        symbol = -x
    return lambda: -np.asarray(rt.Session(graph).run(symbol))


def _on_tape(x):
    with rt.Tape() as tape:
        tape.watch(x)
        y = x * x
    source = rt.tensor(0.0)
    source._key = x._key
    return lambda: tape.gradient(y, source) / 2


def _reader(sharer):
    return lambda: sharer


SHARERS = {
    "array": lambda x: _reader(x.numpy()),
    "export": lambda x: _reader(np.from_dlpack(x)),
    "view": lambda x: _reader(x[:]),
    "identity": lambda x: _reader(x.to("/cpu:0")),
    "variable": lambda x: _reader(rt.Variable(x)),
    "graph": _in_graph,
    "tape": _on_tape,
}


@pytest.mark.parametrize("share", SHARERS.values(), ids=SHARERS)
def test_a_shared_buffer_is_neither_handed_over_nor_overwritten(context, share):
    x = rt.tensor([1.0, 2.0])
    read, before = share(x), address(x)
    context.synchronize()
    assert rt.maybe_move(x) is None
    assert address(rt.move(x) + 1) != before
    assert np.asarray(read()).tolist() == [1, 2]


@pytest.mark.parametrize(
    "borrow", [rt.from_dlpack, lambda a: rt.wrap(a, a.dtype, a.shape), lambda a: rt.tensor(a)[:]]
)
def test_borrowed_memory_is_neither_handed_over_nor_overwritten(context, borrow):
    source = np.ones(2)
    x = borrow(source)
    before = address(x)
    assert rt.maybe_move(x) is None
    assert address(rt.move(x) + 1) != before
    assert source.tolist() == [1, 1]


def test_maybe_move_hands_over_what_no_pending_op_needs(later):
    x = rt.tensor([1.0])
    before = address(x)
    with gated():
        y = x + 1
        assert rt.maybe_move(x) is None
    assert float(y) == 2
    assert address(rt.maybe_move(x) + 1) == before
    with pytest.raises(FailedPrecondition, match="given up"):
        x.numpy()


def test_a_variable_is_updated_in_place_unless_its_value_is_held(context):
    w = rt.Variable([1.0, 1.0])
    before = address(w)
    w.assign_add(1.0)
    assert address(w) == before
    held = w.read()
    w.assign_add(1.0)
    saving = w.numpy()
    w.assign_add(1.0)
    assert [np.asarray(value)[0] for value in (held, saving, w)] == [2, 3, 4]


def test_ops_keep_their_order(later):
    w = rt.Variable(1.0)
    with gated():
        seen = [w.assign(w * 2 + step) for step in range(4)]
    assert [float(value) for value in seen] == [2, 5, 12, 27]


def test_an_error_surfaces_where_its_result_is_used_and_only_there(later):
    with gated():
        bad, good = FAIL(1.0) + 1, rt.tensor(1.0) + 1
    with pytest.raises(InvalidArgument, match=r"Fail\(float32\[\]\): on purpose"):
        bad.numpy()
    later.synchronize()
    assert float(good + 1) == 3


def test_an_unseen_error_surfaces_once_at_synchronize_or_at_exit():
    with pytest.raises(InvalidArgument, match="on purpose"), rt.Context(asynchronous=True):
        FAIL(1.0)
    with rt.Context(asynchronous=True) as context:
        FAIL(1.0)
        with pytest.raises(InvalidArgument, match="on purpose"):
            context.synchronize()
        assert float(rt.tensor(1.0) + 1) == 2


@pytest.mark.parametrize("change", [rt.Variable.assign, rt.Variable.assign_sub])
def test_a_variable_keeps_its_value_through_a_failed_update(later, change):
    w = rt.Variable([1.0])
    with gated():
        w.assign_add(1.0)
        reader = w * 10
        result = change(w, FAIL([5.0]))
        w.assign_add(100.0)
    with pytest.raises(InvalidArgument, match="on purpose"):
        later.synchronize()
    assert (float(w), float(reader), float(w.assign_add(1.0))) == (2, 20, 3)
    change(w, result)
    with pytest.raises(InvalidArgument, match="on purpose"):
        later.synchronize()
    assert float(w) == 3


def test_a_variable_keeps_its_value_through_a_refused_update(context):
    w, gone = rt.Variable([1.0]), rt.tensor([1.0])
    rt.move(gone)
    for change in w.assign, w.assign_add:
        with pytest.raises(FailedPrecondition):
            change(gone)
        with pytest.raises(InvalidArgument):
            change([1.0, 2.0])
    assert float(w) == 1


@pytest.mark.parametrize("asynchronous", [False, True])
def test_threads_lose_no_update_and_see_no_torn_value(asynchronous):
    w = rt.Variable(np.zeros(20_000))

    def count(_):
        with rt.Context(asynchronous=asynchronous):
            values = [w.assign_add(1.0) if n % 10 else w * 1 for n in range(100)]
        return all(np.ptp(value.numpy()) == 0 for value in values)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(count, range(3)))
    assert set(w.numpy()) == {270}


def test_a_fork_and_an_exit_with_ops_pending_hang_and_hide_nothing():
    script = """
        import os, signal, threading
        from modfs import errors, runtime as rt

        rt.Context(asynchronous=True).__enter__()
        gate = threading.Event()
        pending = rt.Op("Gate", lambda xp, x: x + gate.wait(), lambda x: x)(1.0)
        if os.fork() == 0:
            signal.alarm(20)
            try:
                pending.numpy()
            except errors.FailedPrecondition:
                print("child", float(rt.tensor(2.0) + 1), flush=True)
            os._exit(0)
        os.wait()
        gate.set()
        print("parent", float(pending))
        rt.Op("Last", lambda xp, x: 1 / 0, lambda x: x)(pending)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout == "child 3.0\nparent 2.0\n"
    assert "failed unseen: Last" in done.stderr
