"""Whatever the runtime knows of its own ops, a library's op can say of itself."""

import numpy as np
import pytest

from examples.modfs_toy_device import ToyDevice
from modfs import runtime as rt
from modfs.errors import InvalidArgument, Unimplemented
from tests.runtime.execution.test_partition import far_devices


def same(**fields):
    return rt.Op("Same", lambda xp, x: x, lambda x: x, lambda grad, y, x: [grad], **fields)


def twice(**fields):
    return rt.Op("Twice", None, lambda x: (x,), expand=lambda x: (x + x,), **fields)


def test_tape_takes_the_result_of_an_op_that_stops_gradients_for_a_constant():
    def slope(**fields):
        floor = rt.Op("Floor", lambda xp, x: xp.floor(x), lambda x: x, **fields)
        w = rt.Variable(2.5)
        with rt.Tape() as tape:
            y = floor(w) * w
        return float(tape.gradient(y, w))

    assert slope(stops_gradient=True) == 2
    with pytest.raises(Unimplemented, match=r"Floor.*no gradient"):
        slope()


def test_explicit_placement_lets_a_transfer_copy():
    with rt.Context(cpu_devices=2, placement="explicit"):
        x = rt.tensor(1.0)
        with rt.device("/cpu:1"):
            assert same(transfers=True)(x).device.endswith("CPU:1")
            with pytest.raises(InvalidArgument, match="copy it"):
                same()(x)


def test_soft_placement_never_diverts_a_transfer():
    toy = ToyDevice(0)
    toy.supports = lambda op: False
    with rt.Context(soft_placement=True) as context, rt.device(context.add_device(toy)):
        assert same()(1.0).device.endswith("CPU:0")
        with pytest.raises(Unimplemented, match="no kernel"):
            same(transfers=True)(1.0)


@pytest.mark.parametrize("transfers", [True, False])
def test_gradient_goes_back_to_its_inputs_device_in_a_graph(transfers):
    with rt.Context(cpu_devices=2):
        w = rt.Variable(2.0)
        with rt.Graph() as graph, rt.Tape() as tape:
            value = w.read()
            with rt.device("/cpu:1"):
                y = same(transfers=transfers)(value)
            grad = tape.gradient(y, w)
        assert rt.Session(graph).run(grad).device.endswith("CPU:0")


@pytest.mark.parametrize(("shape_only", "compilations"), [(True, 1), (False, 2)])
def test_jit_compiles_once_for_all_values_of_which_only_the_shape_is_read(shape_only, compilations):
    traced = []

    def kernel(xp, x):
        traced.append(x.shape)
        return xp.asarray([x.size], np.int64)

    size = rt.Op("Size", kernel, lambda x: rt.Spec(np.dtype("int64"), (1,)), shape_only=shape_only)
    with rt.Graph() as graph:
        x = graph.placeholder("float64", (2, 2))
        flat = rt.reshape(x, size(x))
    session = rt.Session(graph, jit=True)
    for fill in 1.0, 2.0:
        assert session.run(flat, {x: np.full((2, 2), fill)}).numpy().tolist() == [fill] * 4
    assert len(traced) == compilations


def test_jit_compiles_the_ops_of_a_composite_op():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", ())
        (composite,), (opaque,) = twice(composite=True)(x), twice()(x)
    session = rt.Session(graph, jit=True)
    assert float(session.run(composite, {x: 3.0})) == 6
    with pytest.raises(Unimplemented, match="cannot compile Twice"):
        session.run(opaque, {x: 3.0})


@pytest.mark.parametrize(
    ("composite", "subgraphs"), [(True, [["Negative", "Add"]]), (False, [["Negative"], ["Add"]])]
)
def test_ops_of_a_composite_op_join_the_subgraph_around_them(composite, subgraphs):
    op = twice(composite=composite)
    with rt.Context() as context:
        far, _ = far_devices(context)
        with rt.device(far.name):
            assert float(rt.function(lambda x: op(-x)[0])(rt.tensor(1.0))) == -2
    assert far.pieces == subgraphs
