"""Stray indices, casts, integer powers and NaNs mean the same in every mode."""

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument
from modfs.runtime.specs import as_dtype
from tests.runtime import modes
from tests.runtime.modes import every_mode, gradient, run

X = np.arange(6.0).reshape(2, 3)
INF, NAN = np.inf, np.nan
with_and_without_xla = modes.each(modes.eager, modes.jit)
# Each takes X and two integers, of which -4 is wrong.
REFUSING = {
    "Gather": (lambda x, at: rt.gather(x, at, 1), "index -4 is out of range for size 3"),
    "TakeAlongAxis": (lambda x, at: rt.take_along_axis(x, at[:, None]), "index -4 is out"),
    "CrossEntropy": (lambda x, at: rt.cross_entropy(x, at, ignore_index=-100), "label -4 is out"),
    "Power": (lambda x, at: rt.cast(2**at, x.dtype) * x[:, 0], "negative exponent -4"),
}
every_refusal = pytest.mark.parametrize(("f", "message"), REFUSING.values(), ids=list(REFUSING))


@every_mode
@every_refusal
def test_a_function_raises_though_it_does_not_use_the_result(mode, f, message):
    with pytest.raises(InvalidArgument, match=message):
        run(mode, rt.function(lambda x, at: [f(x, at), x][1:]), X, [1, -4])


@modes.each(modes.session, modes.jit)
@every_refusal
def test_a_gradient_raises_though_the_value_is_not_fetched(mode, f, message):
    def slope(x, at):
        with rt.Tape() as tape:
            tape.watch(x)
            y = f(x, at)
        return [tape.gradient(y, x, np.ones(y.shape))]

    with pytest.raises(InvalidArgument, match=message):
        run(mode, slope, X, [1, -4])


@modes.each(modes.eager, modes.session, modes.jit, modes.asynchronous)
def test_a_call_that_raises_makes_only_the_updates_before_the_error(mode):
    before, after, assigned = rt.Variable(0), rt.Variable(0), rt.Variable(0)

    @rt.function
    def step(x, labels):
        before.assign_add(1)
        losses = rt.cross_entropy(x, labels)
        assigned.assign(labels[1])
        after.assign_add(1)
        return [losses]

    run(mode, step, X, [0, 1])
    with pytest.raises(InvalidArgument, match="label 3 is out of range"):
        run(mode, step, X, [0, 3])
    assert [int(before), int(after), int(assigned)] == [2, 1, 1]


def test_an_asynchronous_call_saves_nothing_after_an_error(tmp_path):
    state = {"count": rt.Variable(0)}

    @rt.function
    def step(x, at):
        picked = rt.gather(x, at)
        rt.save(str(tmp_path / "saved"), state)
        return [picked]

    with pytest.raises(InvalidArgument, match="index 2 is out of range"):
        run(modes.asynchronous, step, X, 2)
    assert not list(tmp_path.iterdir())


def test_jit_raises_the_first_error_in_the_sessions_words_and_goes_on_working():
    with rt.Graph() as graph:
        x, at = graph.placeholder("float64"), graph.placeholder("int64")
        y = rt.gather(x, at) @ x[0]
    plain, compiled = rt.Session(graph), rt.Session(graph, jit=True)
    for values, indices in (X, [2]), (X[0], [3]), (X[0], [2]), (X[:0], [0]):
        errors = []
        for session in plain, compiled:
            with pytest.raises(InvalidArgument) as caught:
                session.run(y, {x: values, at: indices})
            errors.append((str(caught.value), caught.value.__notes__))
        assert errors[0] == errors[1]
    assert compiled.run(y, {x: X, at: [1]}).numpy().tolist() == [14]


@with_and_without_xla
def test_indices_of_a_small_dtype_reach_into_a_long_axis(mode):
    def program(x, at):
        return [rt.gather(x, at), gradient(lambda x: rt.take_along_axis(x, at), x)]

    picked, slopes = run(mode, program, np.arange(300.0), np.array([-1, 127, -1], "int8"))
    assert (picked.tolist(), slopes[127], slopes[299], slopes.sum()) == ([299, 127, 299], 1, 2, 3)


@with_and_without_xla
@pytest.mark.parametrize("use", [rt.gather, lambda x, at: rt.cross_entropy(x, at, ignore_index=-1)])
def test_a_huge_unsigned_integer_is_not_taken_for_a_negative_one(mode, use):
    with pytest.raises(InvalidArgument, match=f"{2**64 - 1} is out of range"):
        run(mode, lambda x, at: [use(x, at)], X[0], np.uint64(2**64 - 1))


@every_mode
def test_an_ignored_row_has_no_loss_and_no_gradient_even_if_it_is_all_masked(mode):
    def program(x, labels):
        def losses(x):
            return rt.cross_entropy(x, labels, ignore_index=-100)

        return [losses(x), gradient(losses, x)]

    losses, slopes = run(mode, program, [[0, 0], [-INF, -INF], [NAN, 1]], [1, -100, -100])
    np.testing.assert_allclose(losses, [np.log(2), 0, 0])
    assert slopes.tolist() == [[0.5, -0.5], [0, 0], [0, 0]]


@with_and_without_xla
@pytest.mark.parametrize("source", ["float64", "float32", "float16"])
def test_a_float_beyond_an_integer_dtype_becomes_its_nearer_end(mode, source):
    targets = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    ends = [sign * 2.0**bits for sign in (1, -1) for bits in (7, 8, 15, 31, 32, 63, 64)]
    with np.errstate(over="ignore"):
        x = np.array([-1.5, -0.5, 2.75, 300, INF, -INF, NAN, *ends]).astype(as_dtype(source))
    for result in run(mode, lambda x: [rt.cast(x, target) for target in targets], x):
        limits = np.iinfo(result.dtype)
        floats = np.nan_to_num(x.astype(float)).tolist()
        assert result.tolist() == [max(limits.min, min(int(n), limits.max)) for n in floats]


def test_a_cast_to_a_narrow_float_rounds_a_near_tie_alike_under_jit():
    def program(x):
        return [rt.cast(rt.cast(x, dtype), "float64") for dtype in ("float16", "bfloat16")]

    x = [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 0.1]
    np.testing.assert_array_equal(run(modes.jit, program, x), run(modes.eager, program, x))


@with_and_without_xla
@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_an_integer_power_wraps_around_for_any_exponent(mode, dtype):
    top, modulus = np.iinfo(dtype).max, 2 ** np.iinfo(dtype).bits
    pairs = [(0, 0), (0, 64), (2, 64), (3, 65), (7, top), (top, 3)]
    (powers,) = run(mode, lambda x, y: [x**y], *np.array(pairs, dtype).T)
    assert [n % modulus for n in powers.tolist()] == [pow(x, y, modulus) for x, y in pairs]


@modes.each(modes.eager, modes.jit, modes.parallel_function)
def test_no_algebra_moves_an_infinity_or_a_nan(mode):
    def program(x):
        mask = rt.cast(x < 0, x.dtype)
        return [rt.log(rt.exp(x)), x * mask, 1 / (x - x), x**0.5, gradient(lambda x: x**0, x, x)]

    expected = [
        [INF, NAN, INF, -INF],
        [0, NAN, NAN, -INF],
        [INF, NAN, NAN, NAN],
        [32, NAN, INF, NAN],
        [0, 0, 0, 0],
    ]
    np.testing.assert_array_equal(run(mode, program, [1024, NAN, INF, -INF]), expected)


@with_and_without_xla
def test_a_division_is_not_a_product_with_a_reciprocal(mode):
    tiny = np.float16(1e-6)
    assert run(mode, lambda x, y: [x / y], [0 * tiny, tiny], tiny)[0].tolist() == [0, 1]
    assert run(mode, lambda x: [rt.mean(x)], np.ones(49))[0] == 1


@with_and_without_xla
def test_a_nan_wins_every_comparison_that_picks_a_value(mode):
    def program(x):
        ends = [rt.maximum(x, 0), rt.minimum(0, x), rt.clip(x, -1, 1), rt.relu(x)]
        return [rt.argmax(x), rt.max(x), rt.min(x), *(y[1] for y in ends)]

    position, *values = run(mode, program, [INF, NAN, -INF, NAN])
    assert position == 1
    assert np.isnan(values).all()
