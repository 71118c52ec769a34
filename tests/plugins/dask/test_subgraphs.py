import pytest

import modfs_dask
from modfs import runtime as rt
from modfs.errors import InvalidArgument


@pytest.fixture
def submitted(client, monkeypatch):
    """The worker of each task that is submitted."""
    workers, submit = [], client.submit

    def counting(*args, **options):
        workers.extend(options["workers"])
        return submit(*args, **options)

    monkeypatch.setattr(client, "submit", counting)
    return workers


@pytest.fixture
def variables(names):
    made = []
    for number, name in enumerate(names):
        with rt.device(name):
            made.append(rt.Variable([10.0**number] * 2))
    return made


def test_adding_variables_of_three_tasks_is_one_task(names, variables, submitted):
    a, b, c = variables
    submitted.clear()
    total = rt.function(lambda: a + b + c)()
    assert (total.numpy().tolist(), total.device, len(submitted)) == ([111, 111], names[0], 1)


def test_each_task_gets_its_ops_as_one_piece(names, variables, submitted):
    @rt.function
    def total():
        a, b, c = (v * 2.0 + 1.0 for v in variables)
        with rt.device(names[2]):
            return a + b + c

    submitted.clear()
    result = total()
    assert (result.numpy().tolist(), result.device) == ([225, 225], names[2])
    assert len(submitted) == len(set(submitted)) == 3


def test_a_piece_gives_several_outputs_and_updates(variables):
    a, b, _ = variables
    before, after = rt.function(lambda: (a * 3.0, a.assign_add(b) - 1.0))()
    assert [float(value.numpy()[0]) for value in (before, after, a)] == [3, 10, 11]


def test_a_failed_piece_names_its_op_and_keeps_the_variable(variables):
    v = variables[0]
    with pytest.raises(InvalidArgument, match="Gather"):
        rt.function(lambda index: v.assign_add(rt.gather(v, index)))(rt.tensor(7))
    assert v.numpy().tolist() == [1, 1]


def test_a_piece_publishes_its_update_of_a_shared_variable(names):
    with rt.device(names[0]):
        mine, theirs = (modfs_dask.shared_variable("pieces", 1.0) for _ in range(2))
    rt.function(lambda: mine.assign_add(mine * 2.0))()
    assert float(theirs) == 3
