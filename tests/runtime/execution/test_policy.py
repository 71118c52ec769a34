import warnings

import numpy as np
import pytest

import modfs.runtime as rt
from examples.modfs_toy_device import ToyDevice
from modfs.errors import InvalidArgument, NotFound, Unimplemented

ZERO, ONE = (f"/job:localhost/task:0/device:CPU:{index}" for index in range(2))
LIMITED = "/job:worker/task:1/device:LIMITED:0"
either_mode = pytest.mark.parametrize("asynchronous", [False, True])


class Limited(ToyDevice):
    def __init__(self, *lacks):
        self.name, self.lacks = LIMITED, lacks

    def supports(self, op):
        return op.name not in self.lacks

    def execute(self, op, inputs, attrs):
        assert self.supports(op)
        return super().execute(op, inputs, attrs)


@pytest.fixture
def explicit():
    with rt.Context(cpu_devices=2, placement="explicit") as context:
        yield context


@pytest.mark.parametrize("name", [ONE, "/cpu:1", "CPU:1", "/device:CPU:1", "/task:0/cpu:1"])
def test_short_names_mean_the_full_one(explicit, name):
    assert rt.tensor(1.0).to(name).device == ONE


def test_a_missing_device_is_refused_with_the_list_of_those_present(explicit):
    assert explicit.devices()[:2] == [ZERO, ONE]
    with pytest.raises(NotFound, match=f"no device .*CPU:2.*{ZERO}, {ONE}"):
        rt.tensor(1.0).to("/cpu:2")


def test_an_unknown_policy_is_refused():
    with pytest.raises(InvalidArgument, match="explicit, warn or silent, not 'strict'"):
        rt.Context(placement="strict")


def test_a_tensor_copies_between_any_two_devices(explicit):
    names = [ZERO, ONE, explicit.add_device(Limited())]
    for source in names:
        for target in names:
            copy = rt.tensor([1, 2]).to(source).to(target)
            assert (copy.device, copy.numpy().tolist()) == (target, [1, 2])


@either_mode
def test_explicit_names_both_devices_at_the_call(asynchronous):
    with rt.Context(cpu_devices=2, placement="explicit", asynchronous=asynchronous):
        x = rt.tensor(1.0)
        with pytest.raises(InvalidArgument, match=f"Add.*input 1 is on {ONE}.*op is on {ZERO}"):
            x + x.to(ONE)
        with rt.device(ONE), pytest.raises(InvalidArgument, match=f"input 0 is on {ZERO}.*{ONE}"):
            rt.exp(x)


@pytest.mark.parametrize("method", ["assign", "assign_add"])
def test_explicit_guards_a_variable_and_leaves_its_value(explicit, method):
    variable = rt.Variable(rt.tensor(1.0).to(ONE))
    with pytest.raises(InvalidArgument, match=f"{ZERO}.*{ONE}"):
        getattr(variable, method)(rt.tensor(5.0))
    assert float(variable) == 1
    with rt.device(ZERO):
        getattr(variable, method)(2.0)
    assert (float(variable), variable.device) == (2 if method == "assign" else 3, ONE)


@pytest.mark.parametrize("wrap", [lambda f: f, rt.function])
def test_numbers_and_arrays_are_operands_on_any_device(explicit, wrap):
    def compute(x):
        return rt.reshape(2 * x + np.ones(2, "float32"), [2, 1])

    y = wrap(compute)(rt.tensor([1.0, 2.0]).to(ONE))
    assert (y.device, y.numpy().tolist()) == (ONE, [[3], [5]])


def test_a_number_is_an_argument_of_a_function_on_any_device(explicit):
    with rt.Graph() as graph:
        a, b = graph.placeholder("float32", ()), graph.placeholder("float32", ())
        product = a * b
    x = rt.tensor(3.0).to(ONE)
    (y,) = rt.Function.from_graph("times", [a, b], [product])(2.0, x)
    assert (y.device, float(y)) == (ONE, 6)


@pytest.mark.parametrize("wrap", [lambda f: f, rt.function])
@pytest.mark.parametrize("weight", [None, 1.0])
def test_gradients_cross_an_explicit_copy(explicit, wrap, weight):
    def slope(x):
        with rt.Tape() as tape:
            tape.watch(x)
            square = (x * x).to(ONE)
            y = rt.mean(3 * square * square)
        return tape.gradient(y, x, weight)

    grad = wrap(slope)(rt.tensor([1.0, 2.0]))
    assert (grad.device, grad.numpy().tolist()) == (ZERO, [6, 48])


def test_warn_copies_and_points_at_the_callers_line():
    with rt.Context(cpu_devices=2, placement="warn"):
        x = rt.tensor(1.0)
        with pytest.warns(UserWarning, match=f"Add: input 1 is on {ONE}.*{ZERO}") as seen:
            y = x + x.to(ONE) * 2
    assert float(y) == 3
    assert [warning.filename for warning in seen] == [__file__]


def test_the_default_copies_silently():
    with rt.Context(cpu_devices=2), warnings.catch_warnings(action="error"):
        y = rt.tensor(1.0).to(ONE) + rt.tensor(2.0)
    assert (y.device, float(y)) == (ONE, 3)


def test_an_op_with_no_kernel_says_so():
    with rt.Context() as context:
        x = rt.tensor(0.0).to(context.add_device(Limited("Exp")))
        with pytest.raises(Unimplemented, match=f"Exp.*{LIMITED} has no kernel.*soft_placement"):
            rt.exp(x)


def test_gradient_can_be_taken_on_the_cpu_for_a_device_that_lacks_its_kernels():
    with rt.Context() as context:
        w = rt.Variable(rt.tensor(3.0).to(context.add_device(Limited("WherePositive"))))
        with rt.Tape() as tape:
            y = rt.relu(w)
        with rt.device(ZERO):
            grad = tape.gradient(y, w)
        assert (grad.device, float(grad)) == (LIMITED, 1)


@either_mode
@pytest.mark.parametrize("placement", ["silent", "explicit"])
def test_soft_placement_uses_the_cpu_and_keeps_a_variables_device(asynchronous, placement):
    with rt.Context(soft_placement=True, placement=placement, asynchronous=asynchronous) as context:
        x = rt.tensor(0.0).to(context.add_device(Limited("Exp", "AssignAddVariable")))
        variable = rt.Variable(x)
        variable.assign_add(2.0)
        with rt.Tape() as tape:
            y = rt.exp(variable * 0.5 - 1)
        assert (y.device, float(y)) == (ZERO, 1)
        assert (variable.device, float(variable), float(x)) == (LIMITED, 2, 0)
        grad = tape.gradient(y, variable)
        assert (grad.device, float(grad)) == (LIMITED, 0.5)


def test_soft_placement_never_diverts_a_copy():
    with rt.Context(soft_placement=True) as context, pytest.raises(Unimplemented, match="Identity"):
        rt.tensor(1.0).to(context.add_device(Limited("Identity")))
