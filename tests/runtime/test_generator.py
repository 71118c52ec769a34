import threading

import numpy as np
import pytest
from scipy import stats

from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import InvalidArgument
from modfs.runtime.ops.random import threefry


def draws(random):
    floats = "float16", "bfloat16", "float32", "float64"
    return [
        *(random.uniform((3, 50), dtype) for dtype in floats),
        *(random.normal(500, dtype) for dtype in floats),
        random.integers(-5, 1000, [40]),
        random.uniform(),
        random.normal((0, 2)),
    ]


def bits(values):
    return [(value.spec, value.numpy().tobytes()) for value in values]


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # The known answers that come with Random123, the authors' library.
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, expected):
    words = (tuple(np.array([word], np.uint32) for word in pair) for pair in (key, counter))
    assert tuple(word.item() for word in threefry(*words)) == expected


def test_draws_have_the_bits_of_jaxs_generator():
    jax = pytest.importorskip("jax")
    seed = 0x1234_5678_9ABC_DEF0
    random = rt.Generator(seed)
    with jax.enable_x64(True), jax.threefry_partitionable(True):
        for number in 1, 2:
            key = jax.random.fold_in(jax.random.key(seed), number)
            theirs = np.asarray(jax.random.bits(key, (7, 5), "uint64"))
            ours = random.uniform((7, 5), "float64").numpy()
            np.testing.assert_array_equal(ours, (theirs >> 11) / 2**53)


def test_draws_follow_their_distributions():
    random, count = rt.Generator(0), 50_000
    uniform, normal = random.uniform(count).numpy(), random.normal(count).numpy()
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert stats.kstest(normal, "norm").pvalue > 1e-3
    values, counts = np.unique(random.integers(-2, 5, count).numpy(), return_counts=True)
    assert values.tolist() == list(range(-2, 5))
    assert stats.chisquare(counts).pvalue > 1e-3
    assert float(rt.max(random.uniform(count, "bfloat16"))) == 1 - 2**-8


def asynchronous(context):
    with rt.Context(asynchronous=True):
        random = rt.Generator(5)
        return [draws(random), draws(random)]


def function(context):
    random, traced = rt.Generator(5), rt.function(draws)
    return [traced(random), traced(random)]


def session(context, jit=False):
    with rt.Graph() as graph:
        fetches = draws(rt.Generator(5))
    runner = rt.Session(graph, jit=jit)
    return [runner.run(fetches), runner.run(fetches)]


def jit(context):
    pytest.importorskip("jax")
    return session(context, jit=True)


def parallel(context):
    with rt.device(rt.ParallelDevice(context, ["/cpu:0", "/cpu:1"]).name):
        return function(context)


@pytest.mark.parametrize("mode", [asynchronous, function, session, jit, parallel])
def test_every_mode_draws_the_eager_numbers_afresh_on_each_run(mode):
    random = rt.Generator(5)
    first, second = bits(draws(random)), bits(draws(random))
    with rt.Context(cpu_devices=2, placement="explicit") as context:
        assert list(map(bits, mode(context))) == [first, second]
    assert first[0] != second[0]


def test_shape_may_be_known_only_when_the_graph_runs():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [None, 2])
        noise = rt.Generator(1).normal(rt.shape(x))
    found = rt.Session(graph).run(noise, {x: np.zeros((3, 2), "float32")})
    assert noise.shape == (None, 2)
    assert bits([found]) == bits([rt.Generator(1).normal((3, 2))])


def test_checkpoint_resumes_a_function_that_was_traced_already(tmp_path):
    saved, other, traced = rt.Generator(2**64 - 1), rt.Generator(0), rt.function(draws)
    draws(saved)
    traced(other)
    checkpoint.save(tmp_path / "state", {"random": saved})
    checkpoint.restore(tmp_path / "state", {"random": other})
    assert bits(traced(other)) == bits(draws(saved))


@pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "function"])
def test_state_dict_is_a_snapshot_that_rewinds_the_generator(wrap):
    random = rt.Generator(3)

    def twice():
        state = random.state_dict()
        first = random.uniform(4)
        random.load_state_dict(state)
        return first, random.uniform(4)

    first, second = wrap(twice)()
    assert bits([first]) == bits([second])


def test_stored_graph_goes_on_from_its_generators_state(tmp_path):
    random = rt.Generator(3)
    with rt.Graph() as graph:
        graph.name(random.normal(4), "noise")
    rt.Session(graph).run("noise")
    graph.save(tmp_path / "graph")
    loaded = rt.Session(rt.Graph.load(tmp_path / "graph"))
    assert bits([loaded.run("noise")]) == bits([random.normal(4)])


def test_threads_never_get_the_same_draw():
    random, seen = rt.Generator(0), []

    def draw():
        seen.extend([float(random.uniform((), "float64")) for _ in range(50)])

    threads = [threading.Thread(target=draw) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(seen)) == 200


def test_bad_arguments_are_named_and_use_no_draw():
    random = rt.Generator(9)
    for reason, call in [
        *(("a seed is", lambda seed=seed: rt.Generator(seed)) for seed in (-1, 2**64, 0.5, None)),
        ("negative", lambda: random.uniform((2, -1))),
        ("vector of integers", lambda: random.uniform([0.5])),
        ("dtype must be", lambda: random.normal(2, "int32")),
        ("must exceed", lambda: random.integers(3, 3)),
        ("at most", lambda: random.integers(0, 2**40)),
        ("Python's integers", lambda: random.integers(0, 2.5)),
        ("not the state", lambda: random.load_state_dict({"seed": 1})),
    ]:
        with pytest.raises(InvalidArgument, match=reason):
            call()
    assert random.state.numpy().tolist() == [9, 0]
