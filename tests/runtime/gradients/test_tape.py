import weakref

import numpy as np
import pytest

from modfs import errors
from modfs import runtime as rt
from modfs.runtime.graphs.interpreter import evaluate

FLOOR = rt.Op("Floor", lambda xp, x: xp.floor(x), lambda x: x)


def scaling(gradient):
    return rt.Op("Scale", lambda xp, x, y: x * y, lambda x, y: x, gradient)


def values(*tensors):
    return [tensor.numpy().tolist() for tensor in tensors]


def test_variables_are_watched_and_tensors_only_on_request():
    w, x, unwatched = rt.Variable([1.0, 2.0]), rt.tensor([3.0, 4.0]), rt.tensor(2.0)
    unused = rt.Variable(1.0)
    with rt.Tape() as tape:
        tape.watch(x)
        y = w * x * unwatched
        unused + 1
    dw, dx, *others = tape.gradient(y, [w, x, unwatched, unused])
    assert values(dw, dx) == [[6, 8], [2, 4]]
    assert others == [None, None]


def test_a_tensor_that_only_another_tape_watches_has_no_partial_gradient():
    w, x = rt.Variable(2.0), rt.tensor(3.0)
    with rt.Tape() as outer, rt.Tape() as inner:
        outer.watch(x)
        y = w * x + x * x
    assert inner.gradient(y, x) is None
    assert float(outer.gradient(y, x)) == 8


def test_gradient_can_be_asked_again_in_any_form():
    w = rt.Variable([1.0, 2.0])
    with rt.Tape() as tape:
        square = w * w
        y = square + square + w
    weight = rt.tensor([1.0, 10.0])
    assert values(*tape.gradient(y, [w, square, y])) == [[5, 9], [2, 2], [1, 1]]
    assert values(tape.gradient(y, {"w": w}, weight)["w"], weight) == [[5, 90], [1, 10]]
    assert values(tape.gradient([y, square], w, [None, [1, 0]])) == [[7, 9]]


def test_gradients_that_share_a_buffer_survive_a_move_of_one():
    a, b = rt.Variable([1.0]), rt.Variable([1.0])
    with rt.Tape() as tape:
        y = a + b
    first, again, second = tape.gradient(y, [a, a, b])
    assert values(rt.move(first) * 5, again, second) == [[5], [1], [1]]


def test_tapes_nest_to_any_order():
    x = rt.Variable(2.0)
    with rt.Tape() as third:
        with rt.Tape() as second:
            with rt.Tape() as first:
                y = x * x * x * x
            dy = first.gradient(y, x)
        d2y = second.gradient(dy, x)
    assert values(dy, d2y, third.gradient(d2y, x)) == [32, 48, 48]


def test_a_tape_that_is_still_open_records_its_own_gradient():
    x = rt.Variable(2.0)
    with rt.Tape() as tape:
        dy = tape.gradient(x * x * x, x)
    assert float(tape.gradient(dy, x)) == 12


@pytest.mark.parametrize("asynchronous", [False, True])
def test_later_updates_and_moves_do_not_change_the_gradient(asynchronous):
    with rt.Context(asynchronous=asynchronous):
        w, x = rt.Variable([1.0, 2.0]), rt.tensor([3.0, 4.0])
        with rt.Tape() as tape:
            y = rt.move(w * w) * rt.move(x)
            w.assign_add(10.0)
        w.assign([0.0, 0.0])
        assert values(tape.gradient(y, w)) == [[6, 16]]


def test_a_path_through_an_op_without_a_gradient_names_it():
    w, v = rt.Variable(1.5), rt.Variable(2.0)
    with rt.Tape() as tape:
        y = FLOOR(w * 2) * v
        stopped = FLOOR(rt.stop_gradient(w)) * w
    with pytest.raises(errors.Unimplemented, match=r"Floor\(float32\[\]\).*no gradient"):
        tape.gradient(y, w)
    assert values(tape.gradient(y, v), tape.gradient(stopped, w)) == [3, 1]


def test_integers_carry_no_gradient():
    w = rt.Variable([1.5])
    with rt.Tape() as tape:
        y = rt.cast(rt.cast(w, "int32"), "float32")
    assert tape.gradient(y, w) is None


def test_a_deferred_gradient_runs_only_for_an_input_that_needs_it():
    scale = scaling(lambda grad, result, x, y: [lambda: grad * y, lambda: pytest.fail("ran")])
    x, y = rt.Variable(2.0), rt.Variable(3.0)
    with rt.Tape() as tape:
        z = scale(x, y)
    assert float(tape.gradient(z, x)) == 3


@pytest.mark.parametrize(
    "gradient", [lambda g, *_: [g], lambda g, *_: g, lambda g, *_: [rt.sum(g), None]]
)
def test_a_malformed_gradient_names_its_op(gradient):
    x = rt.Variable([1.0, 2.0])
    with rt.Tape() as tape:
        y = scaling(gradient)(x, x)
    with pytest.raises(errors.Internal, match=r"Scale.*its gradient"):
        tape.gradient(y, x)


def test_the_backward_pass_frees_dead_gradients_and_sums_in_place():
    made, alive = [], []

    def gradient(grad, result, x):
        alive.append(sum(array() is not None for array in made))
        doubled = grad * 2
        made.append(weakref.ref(doubled._buffer.data))
        return [doubled]

    double = rt.Op("Double", lambda xp, x: x * 2, lambda x: x, gradient)
    x = rt.Variable([1.0, 2.0])
    with rt.Tape() as tape:
        chain, fork = double(double(double(double(x)))), double(x) + double(x)
    tape.gradient(chain, x)
    assert alive == [0, 1, 1, 1]
    total = tape.gradient(fork, x)
    assert any(total._buffer.data is array() for array in made)
    assert values(total) == [[4, 4]]


def test_a_gradient_lives_on_the_device_of_its_source():
    with rt.Context(cpu_devices=2):
        w = rt.Variable([3.0])
        with rt.Tape() as tape, rt.device("/cpu:1"):
            y = w * w
        grad = tape.gradient(y, w)
    assert (grad.device, values(grad)) == (w.device, [[6]])


def test_symbols_have_gradients_whatever_their_batch_size():
    w = rt.Variable([1.0, 2.0])
    with rt.Graph() as graph, rt.Tape() as tape:
        x = graph.placeholder("float32", [None, 2])
        tape.watch(x)
        y = rt.sum(x * w * w)
    grads = tape.gradient(y, [w, x])
    fed = {x: rt.tensor([[1.0, 1.0], [2.0, 3.0]])}
    assert values(*evaluate(graph.nodes, fed, grads)) == [[6, 16], [[1, 4], [1, 4]]]


def test_an_op_with_several_results_gets_none_for_an_unused_one():
    def gradient(grads, results, x, w):
        assert (grads[0], len(results), w) == (None, 2, variable)
        return [grads[1] * w, grads[1] * x]

    pair = rt.Op("Pair", None, lambda x, w: (x, x), gradient, expand=lambda x, w: (x + w, x * w))
    variable = rt.Variable(3.0)
    with rt.Graph() as graph, rt.Tape() as tape:
        x = graph.placeholder("float32", [])
        grad = tape.gradient(pair(x, variable)[1], variable)
    assert values(*evaluate(graph.nodes, {x: rt.tensor(5.0)}, [grad])) == [5]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda tape, w: tape.watch(rt.tensor(1)), "only floats"),
        (lambda tape, w: tape.watch(np.ones(2)), "not ndarray"),
        (lambda tape, w: tape.gradient(None, w), "a target must be"),
        (lambda tape, w: tape.gradient(w > 0, w), "only floats"),
        (lambda tape, w: tape.gradient(w * w, [1.0]), "a source must be"),
        (lambda tape, w: tape.gradient(w * w, w, [1, 2, 3]), r"float32\[3\], not float32\[2\]"),
        (lambda tape, w: tape.__enter__(), "recording already"),
    ],
)
def test_misuse_names_the_cause(misuse, message):
    with rt.Tape() as tape, pytest.raises(errors.Error, match=message):
        misuse(tape, rt.Variable([1.0, 2.0]))


@pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "fn"])
@pytest.mark.parametrize(
    ("dtype", "factors", "expected"),
    [("bfloat16", [1] * 300, 300), ("float16", [-60000, 60000, 60000], 60000)],
)
def test_contributions_to_a_narrow_gradient_are_rounded_once(wrap, dtype, factors, expected):
    w = rt.Variable(0.0, dtype)

    def run():
        with rt.Tape() as tape:
            terms = [w * factor for factor in factors]
        return tape.gradient(terms, w)

    grad = wrap(run)()
    assert (grad.dtype.name, float(grad)) == (dtype, expected)
