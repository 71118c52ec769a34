import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument


def test_workers_and_a_local_device_train_as_components(context, names):
    parallel = rt.ParallelDevice(context, [*names[:2], "/cpu:0"])
    with rt.device(parallel.name):
        w = rt.Variable([1.0])

    @rt.function
    def step(first, second, third):
        x = parallel.pack([first * 1, second * 1, third])
        with rt.Tape() as tape:
            loss = rt.sum(w * w * x)
        w.assign_sub(parallel.all_reduce(tape.gradient(loss, w), "mean"))
        return [part + 0 for part in parallel.unpack(loss)]

    losses = step(*(rt.tensor([i + 1.0]).to(name) for i, name in enumerate(parallel.components)))
    assert {loss.device: float(loss) for loss in losses} == dict(
        zip(parallel.components, [1, 2, 3], strict=True)
    )
    assert w.numpy().tolist() == [-3]

    with pytest.raises(InvalidArgument, match="task:1/device:CPU:0, component 1"):
        rt.gather(w, parallel.pack([[0], [7], [0]]))
    with pytest.raises(InvalidArgument, match="task:1/device:CPU:0, component 1"):
        rt.function(lambda i: rt.gather(w, i) * 2)(parallel.pack([[0], [7], [0]]))
