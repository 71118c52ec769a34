import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import modfs
import modfs.runtime as rt
from examples.modfs_toy_device import ToyDevice
from modfs.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound
from modfs.registry.loader import HookLoader
from modfs.runtime.devices import plugins as device_plugins

TOY = Path(__file__).parents[3] / "examples" / "modfs_toy_device.py"


@pytest.fixture(autouse=True)
def context(monkeypatch):
    empty = HookLoader(
        device_plugins.DeviceHooks, device_plugins._ask, "modfs.devices", case=str.upper
    )
    monkeypatch.setattr(device_plugins, "_loader", empty)
    monkeypatch.setattr(device_plugins, "_discovered", {})
    with rt.Context() as context:
        yield context


def plugin(offered):
    module = ModuleType("sample")
    module.modfs_devices = modfs.hookimpl(lambda: offered)
    return module


def variant(**members):
    return type("Variant", (ToyDevice,), members)


def test_a_plugin_loads_from_a_path_once_and_serves_every_context(context):
    assert rt.load_device_plugin(TOY) == rt.load_device_plugin(str(TOY)) == ["TOY"]
    x = rt.tensor([1, 2]).to("/toy:1")
    assert x.device in context.devices()
    with rt.Context(placement="explicit"), rt.device("/toy:1"):
        assert (x + x).numpy().tolist() == [2, 4]


@pytest.mark.parametrize(
    ("kind", "cls", "error", "reason"),
    [
        ("NEW", variant(abi_version=2), FailedPrecondition, "ABI version 2, and this modfs has"),
        ("NEW", rt.Device, FailedPrecondition, "does not say which ABI"),
        ("NEW", type("D", (rt.Device,), {"abi_version": 1}), FailedPrecondition, "execute, get"),
        ("NEW", variant(discover=vars(rt.Device)["discover"]), FailedPrecondition, "discover"),
        ("NEW", int, FailedPrecondition, "not a subclass"),
        ("new", ToyDevice, InvalidArgument, "not a kind"),
        ("CPU", ToyDevice, AlreadyExists, "CPU is taken"),
    ],
)
def test_one_refused_kind_loads_none(kind, cls, error, reason):
    with pytest.raises(error, match=f"plugin sample is refused: .*{reason}"):
        rt.load_device_plugin(plugin({"TOY": ToyDevice, kind: cls}))
    with pytest.raises(NotFound, match="no plugin serves TOY"):
        rt.tensor(1).to("/toy:0")


@pytest.mark.parametrize(("offered", "reason"), [(None, "offers no device"), ([1], "a mapping")])
def test_a_plugin_must_offer_a_mapping_of_kinds(offered, reason):
    with pytest.raises(FailedPrecondition, match=reason):
        rt.load_device_plugin(plugin(offered))


def test_the_first_plugin_keeps_its_kind():
    rt.load_device_plugin(TOY)
    with pytest.raises(AlreadyExists, match=r"TOY is taken by .*modfs_toy_device"):
        rt.load_device_plugin(plugin({"TOY": ToyDevice}))


def test_a_plugin_with_no_hardware_offers_no_device_and_says_why_when_named(context):
    def discover():
        raise OSError("no driver")

    before = context.devices()
    rt.load_device_plugin(plugin({"TOY": variant(discover=staticmethod(discover))}))
    assert context.devices() == before
    with pytest.raises(NotFound, match=r"sample found no TOY device \(OSError: no driver\)"):
        rt.tensor(1).to("/toy:0")


def test_a_plugin_cannot_discover_devices_of_another_kind():
    rt.load_device_plugin(plugin({"NEW": ToyDevice}))
    with pytest.raises(FailedPrecondition, match="not a device named like /new:0"):
        rt.tensor(1).to("/new:0")


INSTALLED = """
import sys, warnings
import modfs, modfs.runtime as rt
assert float(rt.tensor(1.0) + 1) == 2 and "toy" not in sys.modules
assert float(rt.tensor(1.0).to("/toy:0") + 1) == 2
with warnings.catch_warnings(record=True) as seen:
    print(rt.Context().devices())
print([str(warning.message) for warning in seen])
for name in "/broken:0", "/absent:0":
    try:
        rt.tensor(1.0).to(name)
    except modfs.errors.FailedPrecondition as error:
        print(error)
"""


def test_installed_plugins_load_on_first_use_and_a_broken_one_harms_no_other(tmp_path):
    (tmp_path / "toy.py").write_text(TOY.read_text())
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "absent.py").write_text("import its_library")
    (tmp_path / "sample-1.dist-info").mkdir()
    (tmp_path / "sample-1.dist-info" / "entry_points.txt").write_text(
        "[modfs.devices]\nTOY = toy\nbroken = broken\nabsent = absent\n"
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", INSTALLED], env=env, text=True)
    devices, warned, broken, absent = output.splitlines()
    assert "CPU:0" in devices
    assert "TOY:1" in devices
    assert "plugin broken failed to import" in warned
    assert "its_library" not in warned
    assert "ZeroDivisionError" in broken
    assert "install the package that provides its_library" in absent
