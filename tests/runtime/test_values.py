"""The methods of values, and the habits from other libraries that earn a warning."""

import copy
import math
import operator

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument

pytestmark = pytest.mark.filterwarnings("error")
MATRIX = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("make", [rt.tensor, rt.Variable])
def test_methods_match_numpy(make):
    x = make(MATRIX)
    assert (x.ndim, x[0, 0].ndim) == (2, 0)
    np.testing.assert_array_equal(x.T.numpy(), MATRIX.T, strict=True)
    for shape in (3, 2), ((3, -1),), ([6],), (-1,), (np.int64(6),), (np.array([1, 6]),):
        np.testing.assert_array_equal(
            x.reshape(*shape).numpy(), MATRIX.reshape(*shape), strict=True
        )
    assert x[:1, :1].reshape(()).shape == ()
    assert np.reshape(x, (3, 2)).tolist() == MATRIX.reshape(3, 2).tolist()
    with pytest.raises(InvalidArgument, match="needs a shape"):
        x.reshape()


def test_methods_work_on_symbols():
    with rt.Graph() as graph:
        x = graph.placeholder("float64", (None, 3))
        y = x.T.reshape(rt.shape(x)[0], -1)
        assert (x.ndim, graph.placeholder("float32").ndim) == (2, None)
    assert rt.Session(graph).run(y, {x: MATRIX}).numpy().tolist() == MATRIX.T.reshape(2, 3).tolist()


def test_scalar_is_formatted_as_a_number():
    half, count = rt.tensor(0.5, "bfloat16"), rt.Variable(1200)
    assert f"{half:.2f} {count:,d} {half}" == f"0.50 1,200 {half!r}"
    with pytest.raises(TypeError, match=r"only a scalar.*float32\[2\]"):
        format(rt.tensor([1.0, 2.0]), ".2f")
    with pytest.raises(InvalidArgument, match="no value until"):
        rt.function(lambda x: f"{x:.2f}")(half)


@pytest.mark.parametrize(
    ("update", "cure", "value"),
    [
        (operator.isub, "w.assign_sub", 4),
        (operator.iadd, "w.assign_add", 8),
        (operator.imul, r"w.assign\(w \* x", 12),
        (operator.itruediv, r"w.assign\(w / x", 3),
        (operator.ipow, r"w.assign\(w \*\* x", 36),
    ],
)
def test_augmented_assignment_warns_and_leaves_the_variable(update, cure, value):
    w = rt.Variable(6.0)
    with pytest.warns(UserWarning, match=cure) as caught:
        result = update(w, 2)
    assert (type(result), float(result), float(w)) == (rt.Tensor, value, 6)
    assert caught[0].filename == __file__
    assert float(update(w.read(), 2)) == value  # For a tensor, a new one is what anybody expects.


@pytest.mark.parametrize("other", [1, 1.0, True, np.float32(1), np.ones(1), [1.0]], ids=repr)
def test_comparing_with_numbers_warns_and_is_still_identity(other):
    for x in rt.tensor(1.0), rt.Variable(1.0), rt.Graph().placeholder("float32"):
        for pair in (x, other), (other, x):
            with pytest.warns(UserWarning, match="rt.equal"):
                assert operator.eq(*pair) is False
            with pytest.warns(UserWarning, match="rt.not_equal"):
                assert operator.ne(*pair) is True


def test_values_are_still_keys_and_members():
    x, y = rt.tensor(1.0), rt.Variable(1.0)
    assert [None, "x", y, x].index(x) == 3
    assert {x: 1, y: 2}[y] == 2
    assert (operator.eq(x, x), operator.ne(x, x), x == y, x != y) == (True, False, False, True)


TAKERS = [
    np.mean,
    np.asarray,
    lambda x: np.stack([x, x]),
    np.from_dlpack,
    rt.from_dlpack,
    copy.copy,
]


@pytest.mark.parametrize("take", TAKERS)
def test_another_library_that_takes_a_watched_value_earns_a_warning(take):
    w = rt.Variable([1.0, 2.0])
    with rt.Tape():
        y = w * w
        with pytest.warns(UserWarning, match="no gradient.*rt.stop_gradient"):
            take(y)
        take(rt.stop_gradient(y))
        take(rt.tensor([1.0]))
    take(y)


def test_numpy_operators_come_to_the_runtime_and_its_ufuncs_refuse():
    w = rt.Variable([1.0, 2.0], "float64")
    with rt.Tape() as tape:
        y = np.ones(2) @ (np.float64(3) * w)
        with pytest.raises(TypeError, match="ufunc"):
            np.exp(w)
    assert tape.gradient(y, w).numpy().tolist() == [3, 3]


@pytest.mark.parametrize("take", [math.sqrt, float, rt.Variable, lambda x: rt.Variable([x])])
def test_gradient_warns_of_contents_from_which_its_target_may_be_made(take):
    w, unrelated = rt.Variable(2.0), rt.Variable(1.0)
    with rt.Tape() as tape:
        y = unrelated * w + take(w * w)
    with pytest.warns(UserWarning, match="before the target was computed.*rt.stop_gradient"):
        assert float(tape.gradient(y, w)) == 1
    assert float(tape.gradient(y, unrelated)) == 2


@pytest.mark.parametrize("write", [rt.Variable.assign, rt.Variable.assign_add])
def test_gradient_warns_of_a_watched_value_that_was_assigned_and_read_back(write):
    w, store = rt.Variable([2.0]), rt.Variable([[0.0]])
    with rt.Tape() as tape:
        write(store, [w * w])
        without, through = w * 3, w + store
    assert tape.gradient(without, w).numpy().tolist() == [3]
    with pytest.warns(UserWarning, match="an assignment took"):
        assert tape.gradient(through, w).numpy().tolist() == [1]


def test_assignment_earns_a_warning_only_if_the_target_is_made_from_it():
    w, average, copy = rt.Variable(2.0), rt.Variable(0.0), rt.Variable(0.0)
    with rt.Tape() as tape:
        for _ in range(2):  # As batch normalization does, in a layer that is called twice.
            average.assign(0.5 * average + 0.5 * w)
        copy.assign(average)
        without, through = w * 3 + rt.stop_gradient(average), w + copy
    assert float(tape.gradient(without, w)) == 3
    with pytest.warns(UserWarning, match="an assignment took"):
        tape.gradient(through, w)


def test_looking_at_values_inside_a_tape_earns_no_warning():
    w = rt.Variable(2.0)
    with rt.Tape() as tape:
        square = w * w
        seen = [f"{square:.0f}", square.numpy().item(), bool(square > 1)]
        loss = square + 1
        seen += [float(loss), float(square)]
    assert (seen, float(tape.gradient(loss, w))) == (["4", 4, True, 5, 4], 4)


@pytest.mark.parametrize("read", [float, int, bool, np.mean, rt.Variable.numpy, "{:f}".format])
def test_reading_a_variable_while_tracing_earns_a_warning(read):
    w = rt.Variable(2.0)
    with pytest.warns(UserWarning, match="is traced, so its calls get a constant"):
        rt.function(lambda: read(w)).trace()


def test_state_that_a_trace_makes_may_start_from_a_variable():
    w, copies = rt.Variable(2.0), []

    @rt.function
    def total():
        if not copies:
            copies.extend([rt.Variable(w), rt.Variable([w, w])])
        return copies[0] + copies[1]

    assert total().numpy().tolist() == [4, 4]
