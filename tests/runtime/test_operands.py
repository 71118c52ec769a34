"""Python's numbers and lists as operands."""

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument

pytestmark = pytest.mark.filterwarnings("error")
eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "fn"])

# Each is a function of w, with its value and its slope at w = 3.
LISTS = {
    "list": (lambda w: rt.sum([w * w, 5 * w]), 24, 11),
    "tuple with a number": (lambda w: rt.sum((w, 4, w * w)), 16, 7),
    "nested": (lambda w: rt.sum([[w, 1.0], (2.0, w * w)]), 15, 7),
    "beside an array": (lambda w: rt.sum([np.ones(2), [w, w]]), 8, 2),
    "right operand": (lambda w: rt.sum(w * [w, 2]), 15, 8),
    "left operand": (lambda w: [w, 2.0] @ rt.tensor([10.0, 1.0]), 32, 10),
    "both operands": (lambda w: rt.matmul([w, 1], [w, w]), 12, 7),
    "branch": (lambda w: rt.sum(rt.where([True, False], [w * w, w], 1)), 10, 6),
    "part": (lambda w: rt.sum(rt.concat([[w, w], [w * w]])), 15, 8),
    "table": (lambda w: rt.gather([w, w * w], 1), 9, 6),
    "tensor": (lambda w: rt.sum(rt.tensor([w, w * w])), 12, 7),
    "tensor of one": (lambda w: w * rt.tensor(w), 9, 6),
    "tensor of another dtype": (lambda w: rt.sum(rt.tensor([w * w], "float64")), 9, 6),
}


@eager_and_traced
@pytest.mark.parametrize(("f", "value", "slope"), LISTS.values(), ids=LISTS)
def test_list_of_values_is_stacked_with_its_gradient(wrap, f, value, slope):
    w = rt.Variable(-1.0)

    @wrap
    def run():
        with rt.Tape() as tape:
            y = f(w)
        return y, tape.gradient(y, w)

    run()
    w.assign(3.0)  # A trace must not have kept the first value.
    assert list(map(float, run())) == [value, slope]


def test_tensor_in_a_trace_passes_gradients_to_a_tape_that_comes_later():
    x = rt.tensor(3.0)
    f = rt.function(lambda: rt.sum(rt.tensor([x, x * x])))
    f()
    with rt.Tape() as tape:
        tape.watch(x)
        y = f()
    assert float(tape.gradient(y, x)) == 7


def test_lists_are_read_on_each_call_when_assigned_or_used_as_indices_or_sizes():
    index, total = rt.Variable(0), rt.Variable([0, 0])

    @rt.function
    def run(x):
        total.assign_add([index, 1])
        return x[[index, 0]], rt.gather(x, [[index]]), rt.reshape(x, [index + 1, -1])

    run(rt.tensor([5.0, 6.0]))
    index.assign(1)
    found = [value.numpy().tolist() for value in run(rt.tensor([5.0, 6.0]))]
    assert (found, total.numpy().tolist()) == ([[6, 5], [[6]], [[5], [6]]], [1, 2])


def test_list_keeps_its_gradient_as_an_argument_a_feed_and_an_output_gradient():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [2])
        y = rt.sum(x * x)
    function, w = rt.Function.from_graph("f", [x], [y]), rt.Variable(3.0)
    with rt.Tape() as outer:
        with rt.Tape() as inner:
            pair = w * [1.0, 2.0]
        results = [
            function([w, 1])[0],
            rt.Session(graph).run(y, {x: [w, w]}),
            inner.gradient(pair, w, [w, w]),
        ]
    assert [float(outer.gradient(result, w)) for result in results] == [6, 12, 3]


@pytest.mark.parametrize(
    ("items", "dtype"),
    [
        (["float64", 0.5], "float64"),
        (["bfloat16", 1], "bfloat16"),
        (["uint8", 1], "uint8"),
        (["int32", 0.5], "float32"),
        (["int32", "float16"], "float16"),
        (["float32", "float64"], "float64"),
        (["bool", True], "bool"),
    ],
)
def test_list_has_the_dtype_of_its_values_whether_or_not_it_is_followed(items, dtype):
    data = [rt.Variable(1, item) if isinstance(item, str) else item for item in items]
    made = rt.tensor(data), rt.function(lambda: rt.tensor(data))(), rt.Variable(data)
    assert {(value.dtype.name, value.shape) for value in made} == {(dtype, (2,))}


def test_bad_lists_are_refused():
    w, endless = rt.Variable(1.0), []
    endless.append(endless)
    for data in [w, [w]], [w, "x"], [w, None], endless:
        for use in rt.sum, rt.tensor, rt.Variable:
            with rt.Tape(), pytest.raises(InvalidArgument):
                use(data)


@eager_and_traced
@pytest.mark.parametrize(
    ("dtype", "x", "f", "expected"),
    [
        ("float16", 2.0**-10, lambda x: x * 2**17, 128),
        ("float16", 2.0**15, lambda x: x / 2.0**17, 0.25),
        ("float16", 2.0**15, lambda x: 2.0**-28 * x, 2.0**-13),
        ("float16", 2.0**15, lambda x: x * (1.5 * 2.0**-24), 1.5 * 2.0**-9),
        ("float16", 2.0**15, lambda x: 2**16 - x, 2.0**15),
        ("float16", 0.0, lambda x: x * 1e9, 0),
        ("float16", 0.25, lambda x: rt.sum(x * [2.0**17, 0]), 2.0**15),
        ("float16", 1.0, lambda x: rt.where(x < 0, x, -1e9), -np.inf),
        ("float8_e4m3fn", 2.0**-4, lambda x: x * 1024, 64),
        ("bfloat16", 2.0**-100, lambda x: x * 2**140, 2.0**40),
        ("float32", 2.0**100, lambda x: x * 2.0**-160, 2.0**-60),
        ("complex64", 2.0**-100, lambda x: x * 2.0**140, 2.0**40),
    ],
)
def test_number_is_not_rounded_out_of_range_before_it_is_used(wrap, dtype, x, f, expected):
    result = wrap(f)(rt.tensor(x, dtype))
    assert (result.dtype.name, result.numpy().item()) == (dtype, expected)


def test_numbers_out_of_range_compare_cast_and_differentiate_rightly():
    assert rt.tensor(np.inf, "float16") > 1e6
    assert rt.tensor(0, "float16") < 1e-9
    assert float(rt.cast(1e60, "float64")) == 1e60
    assert float(rt.sqrt(2.0**200)) == 2.0**100
    w = rt.Variable(1.0, "float16")
    with rt.Tape() as tape:
        y = w * 2.0**-10 * 2.0**16 * 0.25
    assert float(tape.gradient(y, w)) == 16


def test_number_that_is_too_large_for_an_update_or_an_output_gradient_is_refused():
    w = rt.Variable(-60000, "float16")
    with rt.Tape() as tape:
        y = w * 0.5
    for use in lambda: w.assign_add(70000), lambda: tape.gradient(y, w, 70000.0):
        with pytest.raises(InvalidArgument, match="too large for float16"):
            use()
    assert float(w) == -60000


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_storing_a_number_that_is_too_large_earns_a_warning(dtype):
    for store in lambda data: rt.tensor(data, dtype), rt.Variable([0], dtype).assign:
        with pytest.warns(RuntimeWarning, match="overflow"):
            store([1e40])
        store([-np.inf])
