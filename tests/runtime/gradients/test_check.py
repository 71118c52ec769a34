import numpy as np
import pytest

from modfs import errors
from modfs import runtime as rt

X = np.array([[0.5, -1.0], [2.0, 1.5]])


def cube(gradient):
    return rt.Op("Cube", lambda xp, x: x**3, lambda x: x, lambda g, y, x: [gradient(g, x)])


RIGHT = cube(lambda g, x: 3 * g * x * x)
WRONG = {
    "slightly off": lambda g, x: 3.001 * g * x * x,
    "sign": lambda g, x: -3 * g * x * x,
    "ignores the incoming gradient": lambda g, x: 3 * x * x,
    "transposed": lambda g, x: rt.transpose(3 * g * x * x),
    "missing": lambda g, x: None,
    "not a number": lambda g, x: g * float("nan"),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_gradient_is_caught(mistake, dtype):
    x = rt.tensor(X, dtype)
    rt.check_gradient(lambda a, b: a + RIGHT(b), x, x)
    with pytest.raises(AssertionError, match=r"input 1 is wrong .* central differences give"):
        rt.check_gradient(lambda a, b: a + cube(WRONG[mistake])(b), x, x)


def test_a_function_with_float32_weights_of_its_own_is_checked_in_float32():
    x, w = rt.tensor(X, "float32"), rt.Variable(X, "float32")
    rt.check_gradient(lambda x: RIGHT(x @ w), x)
    with pytest.raises(AssertionError):
        rt.check_gradient(lambda x: cube(WRONG["sign"])(x @ w), x)


def test_a_variable_is_checked_in_place_and_keeps_its_value():
    w = rt.Variable(X)
    rt.check_gradient(lambda _: RIGHT(w), w)
    with pytest.raises(AssertionError):
        rt.check_gradient(lambda _: cube(WRONG["sign"])(w), w)
    np.testing.assert_array_equal(w.numpy(), X)


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lambda x: x, [1, 2], "a floating input"),
        (lambda x: x > 0, X, "a floating tensor from f"),
        (lambda x: rt.cast(x, "float16"), X, "float32 or float64"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(f, x, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        rt.check_gradient(f, x)
