import numpy as np

from modfs import runtime as rt


def test_ops_run_where_they_are_placed(names):
    assert names == [f"/job:worker/task:{task}/device:CPU:0" for task in range(3)]
    with rt.device(names[0]):
        x = rt.tensor(np.ones(10_000)) + 1
    with rt.device(names[1]):
        y = rt.sum(x)
    assert (x.device, y.device, float(y)) == (names[0], names[1], 20_000)
