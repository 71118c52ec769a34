"""Python's numbers and lists as operands."""

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument
from tests.runtime import modes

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


@modes.every_mode
def test_update_uses_a_number_that_is_too_large_for_its_variable(mode):
    w, v = rt.Variable([-60000, 0], "float16"), rt.Variable([2.0**127], "float32")

    def program():
        return [w.assign_add(70000), v.assign_sub([2.0**128])]

    results = modes.run(mode, program)
    assert [result.dtype for result in results] == [w.dtype, v.dtype]
    assert [result.tolist() for result in results] == [[10000, np.inf], [-(2.0**127)]]


def test_numbers_that_are_equal_keep_their_own_meanings():
    x, n = rt.Variable([1.0]), rt.tensor([1])
    assert [np.signbit((x * zero).numpy()[0]) for zero in (0.0, -0.0, 0)] == [False, True, False]
    assert (n * 2).dtype == np.int64
    with pytest.raises(InvalidArgument, match="differ"):
        n * 2.0


@pytest.mark.parametrize("asynchronous", [False, True])
def test_no_result_is_written_over_a_number_that_is_used_again(asynchronous):
    with rt.Context(asynchronous=asynchronous):
        kept = rt.tensor(1.0)
        results = [3.0 + x for x in (kept, rt.move(rt.tensor(1.0)), rt.move(kept + 0), kept)]
        assert list(map(float, results)) == [4] * 4


def test_integer_too_large_for_any_dtype_does_not_become_a_float():
    with pytest.raises(InvalidArgument):
        rt.add(2**200, 1)


def test_update_still_refuses_a_wider_tensor_or_another_shape():
    w = rt.Variable([1], "float16")
    for change in rt.tensor(1.0), [1e6, 1e6]:
        with pytest.raises(InvalidArgument, match="keeps its dtype and its shape"):
            w.assign_add(change)


@eager_and_traced
@pytest.mark.parametrize(
    ("weights", "expected"),
    [([2**16, None], 64.5), ([-(2.0**20), 4], -1022), ([2.0**17, np.float16(2)], 129)],
)
def test_output_gradient_may_be_too_large_for_its_target(wrap, weights, expected):
    w, unused = rt.Variable(1, "float16"), rt.Variable(1.0)

    def run():
        with rt.Tape() as tape:
            targets = [w * 2.0**-10, w * 0.5]
        return tape.gradient(targets, [w, unused], weights)

    grad, nothing = wrap(run)()
    assert (grad.dtype, float(grad), nothing) == (w.dtype, expected, None)


@pytest.mark.parametrize(("dtype", "tiny"), [("float16", 1e-5), ("float32", 1e-40)])
def test_subnormal_number_equals_a_tensor_that_was_made_of_it(dtype, tiny):
    x = rt.tensor(tiny, dtype)
    assert rt.equal(x, tiny) & (x <= tiny) & (x >= tiny) & ~(x < tiny)


@eager_and_traced
def test_list_of_wider_values_is_not_narrowed_before_it_is_used(wrap):
    def run(half, byte):
        large = rt.tensor(2.0**20)
        return half * [large], half * [half, 2.0**20], byte < [rt.tensor(300)], half * [byte]

    results = wrap(run)(rt.tensor(2.0**-10, "float16"), rt.tensor(100, "int8"))
    assert [r.numpy().tolist() for r in results] == [[1024], [2.0**-20, 1024], [True], [100 / 1024]]
    assert [r.dtype.name for r in results] == ["float16", "float16", "bool", "float16"]


@eager_and_traced
@pytest.mark.parametrize(
    ("dtype", "other", "widened"),
    [
        ("int8", 300, "int64"),
        ("uint8", -1, "int64"),
        ("int8", np.int64(300), "int64"),
        ("uint8", rt.tensor(2**63, "uint64"), "uint64"),
        ("float16", 70000, "float32"),
        ("float16", np.array(1e6), "float32"),
    ],
)
def test_list_is_widened_to_hold_all_its_items(wrap, dtype, other, widened):
    made = wrap(lambda x: rt.tensor([x, other]))(rt.tensor(1, dtype))
    assert (made.dtype.name, made.numpy().tolist()) == (widened, [1, int(other)])


@modes.every_mode
def test_tensor_converts_values_to_integers_as_a_cast_does(mode):
    def program(x):
        return [rt.tensor(x, "uint8"), rt.tensor([x], "uint8")[0]]

    for result in modes.run(mode, program, np.float32([np.nan, 300, -1.5, 2.5])):
        assert result.tolist() == [0, 255, 0, 2]


@eager_and_traced
def test_tensor_of_values_is_made_on_the_chosen_device(wrap):
    pair = wrap(lambda x: rt.tensor([x, 2 * x]))
    with rt.Context(cpu_devices=2) as context:
        parallel = rt.ParallelDevice(context, ["/cpu:0", "/cpu:1"])
        with rt.device(parallel.name):
            parts = parallel.unpack(pair(parallel.pack([1.0, 3.0])))
    assert [part.numpy().tolist() for part in parts] == [[1, 2], [3, 6]]


@eager_and_traced
def test_tensor_of_replicas_is_otherwise_on_the_cpu_and_counts_once(wrap):
    w = rt.Variable(3.0)
    with rt.Context(cpu_devices=2) as context:
        parallel = rt.ParallelDevice(context, ["/cpu:0", "/cpu:1"])

        def run():
            with rt.Tape() as tape:
                made = rt.tensor([w.to(parallel.name) * 5])
            return made, tape.gradient(made, w)

        made, grad = wrap(run)()
    assert (made.device, float(grad)) == (w.device, 5)


def test_tensor_copies_watched_values_whatever_the_placement_policy():
    with rt.Context(cpu_devices=2, placement="explicit"):
        here, there = rt.Variable(1.0), rt.Variable(rt.tensor(2.0).to("/cpu:1"))
        with rt.Tape() as tape, rt.device("/cpu:1"):
            made = rt.tensor([here, there, 3.0])
        assert (made.device, float(tape.gradient(made, here))) == (there.device, 1)


def test_copy_of_an_integer_tensor_keeps_its_contents_in_a_trace():
    count = rt.tensor(1, "int32")
    head = rt.function(lambda x: x[: int(rt.tensor(count, "int64"))])
    assert head(rt.tensor([5.0, 6.0])).numpy().tolist() == [5]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_storing_a_number_that_is_too_large_earns_a_warning(dtype):
    for store in lambda data: rt.tensor(data, dtype), rt.Variable([0], dtype).assign:
        with pytest.warns(RuntimeWarning, match="overflow"):
            store([1e40])
        store([-np.inf])
