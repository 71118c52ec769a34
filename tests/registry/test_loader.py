"""The rules that hold for every sort of plugin that loads by hand."""

import sys
from types import ModuleType

import pytest

import modfs
import modfs.runtime as rt
from modfs.errors import FailedPrecondition, InvalidArgument
from modfs.registry.plugins import loaded_by_hand

HOOKS = {
    modfs.load_plugin: "modfs_filesystems",
    rt.load_device_plugin: "modfs_devices",
    rt.load_library: "modfs_ops",
}
FORK_DURING_A_LOAD = """
import os, signal, sys, threading, types, modfs, modfs.runtime as rt
inside, forked = threading.Event(), threading.Event()

def attempt(hook):
    module = types.ModuleType("sample")
    setattr(module, sys.argv[2], modfs.hookimpl(hook))
    try:
        (getattr(modfs, sys.argv[1], None) or getattr(rt, sys.argv[1]))(module)
    except modfs.Error as error:
        return error

def wait_for_the_fork():
    inside.set()
    forked.wait()

threading.Thread(target=attempt, args=[wait_for_the_fork]).start()
inside.wait()
if not os.fork():
    signal.alarm(30)
    print(attempt(lambda: None), flush=True)
    os._exit(0)
forked.set()
os.wait()
"""


@pytest.mark.parametrize("load", HOOKS)
def test_what_names_no_module_is_refused(load):
    with pytest.raises(InvalidArgument, match="3 is not a module, a module's name or a path"):
        load(3)


@pytest.mark.parametrize("load", HOOKS)
def test_a_failed_hook_is_named_and_is_the_cause(load):
    module = ModuleType("sample")
    setattr(module, HOOKS[load], modfs.hookimpl(lambda: 1 / 0))
    with pytest.raises(FailedPrecondition, match="sample is refused: its hook failed") as raised:
        load(module)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("load", HOOKS)
def test_a_child_that_is_forked_during_a_load_can_load(load, run_python):
    output = run_python(FORK_DURING_A_LOAD, load.__name__, HOOKS[load])
    assert output.startswith("plugin sample is refused")


def test_a_plugin_travels_once_however_it_is_named(write_plugin, scheme):
    path, before = write_plugin(), list(loaded_by_hand)
    assert modfs.load_plugin(path) == [scheme]
    assert modfs.load_plugin(path.stem) == modfs.load_plugin(sys.modules[path.stem]) == [scheme]
    assert loaded_by_hand == [*before, str(path)]
