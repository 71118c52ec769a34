import ast
import multiprocessing
import pickle
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import InvalidArgument, Unavailable
from modfs.runtime import extend

CHECKOUT = Path(__file__).parents[2]
FORK = multiprocessing.get_context("fork")


class InAFile:
    """Keeps a value where other processes see it."""

    def __init__(self, path):
        self.path, self.across_processes, self.stored = path, FORK.Lock(), []

    def lock(self):
        return self.across_processes

    def load(self):
        return np.load(self.path)

    def store(self, data):
        self.stored.append(data)
        np.save(self.path, data)


@pytest.fixture
def keeper(tmp_path):
    np.save(tmp_path / "value.npy", np.array([1.0]))
    return InAFile(tmp_path / "value.npy")


def kept(keeper):
    variable = rt.Variable(np.zeros(1))
    extend.keep_elsewhere(variable, keeper)
    return variable


@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_use_of_a_variable_goes_through_its_keeper(keeper, asynchronous):
    ours, theirs = kept(keeper), kept(keeper)
    with rt.Context(asynchronous=asynchronous):
        ours.assign_add(1.0)
        rt.function(lambda: theirs.assign(theirs * 3.0))()
        ours.assign_sub(1.0)
    assert [float(ours), float(theirs + 0.0), float(pickle.loads(pickle.dumps(theirs)))] == [5] * 3
    assert [data.item() for data in keeper.stored] == [2, 6, 5]


def test_restore_reaches_the_keeper(keeper, tmp_path):
    checkpoint.save(tmp_path / "saved", [np.array([7.0])])
    checkpoint.restore(tmp_path / "saved", [kept(keeper)])
    assert keeper.load().tolist() == [7]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_goes_on_with_the_keeper_though_a_thread_was_using_it(keeper):
    variable, inside, forked, lock = kept(keeper), threading.Event(), FORK.Event(), keeper.lock

    def slow_lock():
        inside.set()
        forked.wait()
        return lock()

    keeper.lock = slow_lock
    thread = threading.Thread(target=variable.assign_add, args=[10.0])
    thread.start()
    inside.wait()
    child = FORK.Process(target=variable.assign_add, args=[100.0], daemon=True)
    child.start()
    forked.set()
    thread.join()
    child.join(60)
    assert float(variable) == 111


def test_failed_store_is_raised_and_leaves_the_keepers_value(keeper):
    def refuse(data):
        raise Unavailable("the keeper is gone")

    variable, keeper.store = kept(keeper), refuse
    with pytest.raises(Unavailable, match="gone"):
        variable.assign_add(1.0)
    assert float(variable) == 1


def test_only_a_variable_without_a_keeper_can_be_given_one(keeper):
    for wrong in rt.tensor(1.0), kept(keeper):
        with pytest.raises(InvalidArgument, match="no keeper yet"):
            extend.keep_elsewhere(wrong, keeper)


def test_data_that_was_handed_out_is_never_overwritten():
    variable = rt.Variable([1.0])
    device, data = extend.data_of(variable)
    variable.assign_add(1.0)
    assert (device, data.tolist()) == (extend.cpu(0), [1])
    with pytest.raises(InvalidArgument, match="only a tensor or a variable"):
        extend.data_of(data)


def test_capsule_takes_another_dtype_only_of_its_own_width():
    capsule = extend.capsule_of(np.zeros(2, np.uint16), copy=None)
    with pytest.raises(InvalidArgument, match="uint16 cannot hold float64"):
        extend.set_capsule_dtype(capsule, np.dtype(np.float64))
    extend.set_capsule_dtype(capsule, np.dtype(ml_dtypes.bfloat16))
    assert extend.capsule_dtype(capsule) == rt.from_dlpack(capsule).dtype == ml_dtypes.bfloat16


def test_table_of_ops_is_read_only():
    with pytest.raises(TypeError):
        extend.OPS["Add"] = None


@pytest.mark.parametrize(
    "plugin", ["plugins/modfs_cuda/*.py", "plugins/modfs_dask/*.py", "examples/*_device.py"]
)
def test_device_plugins_touch_no_private_attribute_but_their_own(plugin):
    trees = [ast.parse(path.read_text()) for path in CHECKOUT.glob(plugin)]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    foreign = {node.attr for node in attributes if ast.unparse(node.value) != "self"} - own
    assert foreign
    assert not {name for name in foreign if name.startswith("_") and not name.endswith("__")}
