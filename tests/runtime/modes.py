"""Every way to run a program: a function of tensors that returns a list of them."""

import uuid

import numpy as np
import pytest

import modfs
from modfs import runtime as rt


def eager(program, arrays):
    return program(*map(rt.tensor, arrays))


def function(program, arrays):
    return eager(rt.function(program), arrays)


def _built(program, arrays, shape_of=np.shape):
    """Return a graph, the names of the results, and the feeds."""
    feeds = {f"input_{number}": array for number, array in enumerate(arrays)}
    with rt.Graph() as graph:
        inputs = [graph.placeholder(x.dtype, shape_of(x), name=name) for name, x in feeds.items()]
        return graph, [result.name for result in program(*inputs)], feeds


def session(program, arrays, jit=False, shape_of=np.shape):
    graph, fetches, feeds = _built(program, arrays, shape_of)
    return rt.Session(graph, jit=jit).run(fetches, feeds)


def unknown_ranks(program, arrays):
    return session(program, arrays, shape_of=lambda x: None)


def jit(program, arrays):
    return session(program, arrays, jit=True)


def stored(program, arrays):
    graph, fetches, feeds = _built(program, arrays)
    uri = f"memory://modes/{uuid.uuid4().hex}"
    graph.save(uri)
    loaded = rt.Graph.load(uri)
    modfs.rmtree(uri)
    return rt.Session(loaded).run(fetches, feeds)


def asynchronous(program, arrays, run=eager):
    with rt.Context(asynchronous=True):
        return run(program, arrays)


def asynchronous_function(program, arrays):
    return asynchronous(program, arrays, function)


def parallel(program, arrays, run=eager):
    with rt.Context(cpu_devices=2) as context:
        device = rt.ParallelDevice(context, ["/cpu:0", "/cpu:1"])
        with rt.device(device.name):
            return run(program, arrays)


def parallel_function(program, arrays):
    return parallel(program, arrays, function)


MODES = [
    eager,
    function,
    session,
    unknown_ranks,
    stored,
    jit,
    asynchronous,
    asynchronous_function,
    parallel,
    parallel_function,
]


def each(*modes):
    return pytest.mark.parametrize("mode", modes, ids=lambda mode: mode.__name__)


every_mode = each(*MODES)


def run(mode, program, *arrays):
    """Return a program's results as arrays."""
    return [result.numpy() for result in mode(program, list(map(np.asarray, arrays)))]


def gradient(f, x, weights=None):
    with rt.Tape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x, weights)
