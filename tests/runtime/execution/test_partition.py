import threading
import weakref

import numpy as np
import pytest

from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import cpu
from modfs.runtime.ops.state import IDENTITY


class Counting(rt.Device):
    """Notes each piece, as the names of its ops, and each op that comes alone."""

    def __init__(self, task):
        self.name = f"/job:far/task:{task}/cpu:0"
        self.pieces, self.alone, self.most_alive = [], [], 0

    def put(self, array):
        return array

    def get(self, data):
        return data

    def execute(self, op, inputs, attrs):
        self.alone.append(op.name)
        return cpu(0).execute(op, inputs, attrs)

    def execute_piece(self, piece, inputs):
        self.pieces.append([step.op for step in piece.steps])
        made = []

        def execute(*arguments):
            result = cpu(0).execute(*arguments)
            made.append(weakref.ref(result))
            self.most_alive = max(self.most_alive, sum(ref() is not None for ref in made))
            return result

        return piece.run([source.get(data) for source, data in inputs], self.put, execute)


def far_devices(context):
    devices = Counting(0), Counting(1)
    for device in devices:
        context.add_device(device)
    return devices


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def far(request):
    with rt.Context(asynchronous=request.param) as context:
        yield far_devices(context)


def on(device, make, value):
    with rt.device(device.name):
        return make(value)


def test_nested_calls_make_one_piece_that_frees_dead_values(far):
    a, _ = far
    inner = rt.function(lambda x: x * 1.0 + 1.0)

    @rt.function
    def outer(x):
        for _ in range(50):
            x = inner(x)
        return x

    result = outer(on(a, rt.tensor, [1.0, 2.0]))
    assert (result.numpy().tolist(), result.device) == ([51, 52], a.name)
    assert ([len(piece) for piece in a.pieces], a.alone, a.most_alive) == ([100], [], 2)


def test_interleaved_devices_get_one_piece_each(far):
    a, b = far

    @rt.function
    def both(x, y):
        for _ in range(5):
            x, y = x + 1.0, y * 2.0
        return x + y, y

    results = both(on(a, rt.tensor, 0.0), on(b, rt.tensor, 1.0))
    assert [float(result) for result in results] == [37, 32]
    assert [len(piece) for piece in a.pieces + b.pieces] == [6, 5]


def test_a_trip_through_other_devices_splits_a_piece(far):
    a, b = far

    @rt.function
    def trip(x):
        for name in a.name, b.name, "/cpu:0", a.name:
            with rt.device(name):
                x = x * 2.0 + 1.0
        return x

    assert float(trip(rt.tensor(0.0))) == 15
    assert (len(a.pieces), len(b.pieces)) == (2, 1)


def test_variables_are_read_and_changed_in_order(far):
    a, _ = far
    v, local = on(a, rt.Variable, 1.0), rt.Variable(0.0)

    @rt.function
    def change():
        before = v.read()
        v.assign_add(2.0)
        local.assign_add(v)
        v.assign(v * 10.0)
        v.assign_sub(before)
        return before, v.read()

    assert [float(value) for value in change()] == [1, 29]
    assert (float(v), v.device, float(local), len(a.pieces)) == (29, a.name, 3, 1)


def test_a_failure_names_the_op_and_spoils_no_variable(far):
    a, _ = far
    v = on(a, rt.Variable, [1.0, 2.0])

    @rt.function
    def pick(index):
        v.assign_add(1.0)
        return v.assign_add(rt.gather(v, index))

    with pytest.raises(InvalidArgument, match=r"Gather\(float32\[2\]"):
        pick(rt.tensor(7))
    assert v.numpy().tolist() == [1, 2]
    assert pick(rt.tensor(0)).numpy().tolist() == [4, 5]


def test_nothing_is_assigned_or_saved_after_a_failure(far, tmp_path):
    v, new = on(far[0], rt.Variable, [1.0]), on(far[0], rt.tensor, [5.0])

    @rt.function
    def step(index):
        picked = rt.gather(new, index)
        v.assign(new)
        rt.save(tmp_path / "saved", {"new": new})
        return picked

    with pytest.raises(InvalidArgument, match="Gather"):
        step(rt.tensor(7))
    assert (v.numpy().tolist(), list(tmp_path.iterdir())) == ([1], [])


def test_a_save_sees_the_updates_before_it_and_none_after(far, tmp_path):
    v = on(far[0], rt.Variable, 1.0)

    @rt.function
    def step():
        v.assign_add(1.0)
        rt.save(tmp_path / "saved", {"v": v})
        v.assign_add(1.0)

    step()
    saved = rt.Variable(0.0)
    checkpoint.restore(tmp_path / "saved", {"v": saved})
    assert (float(saved), float(v)) == (2, 3)


def test_a_watching_tape_sees_each_op(far):
    a, _ = far
    v = on(a, rt.Variable, 3.0)
    with rt.Tape() as tape:
        y = rt.function(lambda: v * v)()
    assert (float(tape.gradient(y, v)), a.pieces) == (6, [])


def test_an_op_outside_the_table_goes_alone(far):
    a, _ = far
    negate = rt.Op("Unlisted", lambda xp, x: -x, IDENTITY.shape_rule)
    assert float(rt.function(lambda x: negate(x + 1.0) + 1.0)(on(a, rt.tensor, 2.0))) == -2
    assert (a.pieces, a.alone) == ([["Add"], ["Add"]], ["Unlisted"])


def test_explicit_placement_holds_inside_a_piece():
    with rt.Context(placement="explicit") as context:
        a, b = far_devices(context)
        add = rt.function(lambda x, y: x * 2.0 + y)
        assert float(add(on(a, rt.tensor, 1.0), on(a, rt.tensor, 1.0))) == 3
        with pytest.raises(InvalidArgument) as refusal:
            add(on(a, rt.tensor, 1.0), on(b, rt.tensor, 1.0))
    assert a.name in str(refusal.value)
    assert b.name in str(refusal.value)


def test_threads_that_share_variables_lose_no_update():
    context = rt.Context()
    with context:
        variables = [on(device, rt.Variable, 0.0) for device in far_devices(context)]

    def work(order):
        bump = rt.function(lambda: [v.assign_add(1.0) for v in order])
        with context:
            for _ in range(100):
                bump()

    orders = variables, variables[::-1]
    threads = [threading.Thread(target=work, args=[order], daemon=True) for order in orders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    np.testing.assert_array_equal([v.numpy() for v in variables], [200, 200])
