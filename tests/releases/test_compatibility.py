"""Each kind of change is made to real code, which is then described and compared."""

import importlib.util
import sys
from dataclasses import field, make_dataclass
from types import SimpleNamespace

import click
import pytest
from click import Argument, Choice, Option

from tests.releases import surface
from tests.releases.compatibility import breaks

LIBRARY = """
import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

__all__ = ["VERSION", "Can", "Error", "Host", "Missing", "Row", "Settings", "Store", "load"]
VERSION = 1

def load(uri, mode="r", *, verify=True): ...

class Can(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()

class Error(Exception):
    def __init__(self, message):
        self.message = message

class Missing(Error, KeyError): ...

class Host(Protocol):
    def run(self): ...

class Row(NamedTuple):
    name: str
    size: int

@dataclass
class Settings:
    tags: list = field(default_factory=list)

class _Base(ABC):
    def close(self): ...

class Store(_Base):
    can = Can.READ
    scheme: str
    @abstractmethod
    def stat(self, path): ...
    @classmethod
    def discover(cls): ...
    @property
    def url(self): ...
    def __enter__(self): ...
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def describe(source, home):
        path = tmp_path / f"{home}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(home, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, home, module)
        spec.loader.exec_module(module)
        return surface.describe_modules([SimpleNamespace(**vars(module) | {"__name__": "lib"})])

    # The two are defined in different modules, which must make no difference.
    return lambda old, new: breaks(describe(old, "modfs_old"), describe(new, "modfs_new"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"load"]', '"load", "save"]\ndef save(state): ...'),
        ("_Base", "_Closing"),
        ("name: str", "name: bytes"),
        ("size: int", "size: int\n    kind: str = 'file'"),
        ("WRITE = enum.auto()", "WRITE = enum.auto()\n    MAP = enum.auto()"),
        ("can = Can.READ", "can = Can.READ | Can.WRITE"),
        ("    @abstractmethod\n", ""),
        ("(Error, KeyError)", "(Error, KeyError, ValueError)"),
        ("def close(self): ...", "def close(self): ...\n    def flush(self, hard): ..."),
        ("@classmethod\n    def discover(cls)", "@staticmethod\n    def discover()"),
        ("@property\n    def url(self): ...", "url: str"),
    ],
)
def test_change_that_breaks_no_caller_passes(compare, old, new):
    assert old in LIBRARY
    assert compare(LIBRARY, LIBRARY.replace(old, new)) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', "load"]', "]", "load: is gone"),
        ("def load(", "load = 1\ndef _load(", "load: changed from function to attribute"),
        ("VERSION = 1", "VERSION = 2", "VERSION: the value changed from 1 to 2"),
        ("WRITE = enum.auto()", "", "Can.WRITE: is gone"),
        ("WRITE = enum.auto()", "WRITE = 4", "Can.WRITE: the value changed from 2 to 4"),
        ("can = Can.READ", "can = Can.WRITE", "Store.can: lost the flag READ"),
        ("(Error, KeyError)", "(Error, LookupError)", "Missing: lost the base KeyError"),
        (
            "(Error, KeyError): ...",
            "(KeyError):\n def __init__(s): ...",
            "Missing: lost the base Error",
        ),
        ("self.message =", "self.text =", "Missing.message: is gone"),
        ("    name: str", "    id: int\n    name: str", "Row: name moved from position 1 to 2"),
        ("size: int", "size: int\n    kind: str", "Row: the new parameter kind is required"),
        ("=list)", "=dict)", "Settings: the default of tags changed from [] to {}"),
        ("def close", "def shut", "Store.close: is gone"),
        ("def close", "@abstractmethod\n    def close", "Store: close became abstract"),
        ("scheme: str", "@abstractmethod\n    def scan(self): ...", "Store: scan became abstract"),
        ("def run", "def stop(self): ...\n    def run", "Host: stop became abstract"),
        ("self, path", "self, key", "Store.stat: the parameter path is gone"),
        ("    @classmethod\n", "", "Store.discover: changed from function to method"),
        ("    @property\n", "", "Store.url: changed from attribute to method"),
        ("scheme: str", "scheme = property(id)", "Store.scheme: became read-only"),
        ("def __enter__(self): ...", "", "Store.__enter__: is gone"),
    ],
)
def test_break_is_named(compare, old, new, message):
    assert f"lib.{message}" in compare(LIBRARY, LIBRARY.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "reasons"),
    [
        ("a", "a, b=1, *rest, c=2, **others", []),
        ("a", "a=1", []),
        ("*, a, b", "*, b, a", []),
        ("a, *, b", "a, b", []),
        ("a, /", "b", []),
        ("*a, **b", "*c, **d", []),
        ("a, b=1", "a", ["the parameter b is gone"]),
        ("a, b, /", "a, /", ["the parameter b is gone"]),
        ("a", "b", ["the parameter a is gone", "the new parameter b is required"]),
        ("a, b", "b, a", ["a moved from position 1 to 2", "b moved from position 2 to 1"]),
        ("a=1", "b=1, a=1", ["a moved from position 1 to 2"]),
        ("*a", "b=1, *a", ["*args moved from position 1 to 2"]),
        ("*a, **b", "", ["the parameter *args is gone", "the parameter **kwargs is gone"]),
        ("a=1", "a=2", ["the default of a changed from 1 to 2"]),
        ("a=None", "a", ["a became required"]),
        ("a", "a, *, b", ["the new parameter b is required"]),
        ("a", "*, a", ["a became keyword-only"]),
        ("a", "a, /", ["a became positional-only"]),
    ],
)
def test_signature_must_take_every_call_that_it_took(compare, old, new, reasons):
    module = "__all__ = ['f']\ndef f({}): ..."
    found = compare(module.format(old), module.format(new))
    assert found == [f"lib.f: {reason}" for reason in reasons]


FORCE = Option(["-f", "--force"], is_flag=True)
SRC, DST = Argument(["src"]), Argument(["dst"])
MANY, OPTIONAL = Argument(["src"], nargs=-1), Argument(["dst"], required=False)


def mode(**settings):
    return Option(["--mode"], **settings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ([SRC], [SRC, OPTIONAL, FORCE, mode()], None),
        ([mode(type=Choice("a"))], [mode(type=Choice("ab"))], None),
        ([mode(type=Choice("a"))], [mode()], None),
        ([FORCE], [Option(["--force"], is_flag=True)], " -f: is gone"),
        ([mode(is_flag=True)], [mode()], " --mode: changed from flag to option"),
        ([mode(default=1)], [mode(default=2)], " --mode: the default changed from 1 to 2"),
        ([mode(type=Choice("ab"))], [mode(type=Choice("a"))], " --mode: lost the choice b"),
        ([mode()], [mode(type=Choice("ab"))], " --mode: takes only a, b"),
        ([mode(multiple=True)], [mode()], " --mode: can be given only once"),
        ([], [mode(required=True)], ": --mode became required"),
        ([SRC], [SRC, DST], ": argument 2 became required"),
        ([MANY], [MANY, OPTIONAL], ": argument 2 became required"),
        ([SRC, DST], [SRC], " argument 2: is gone"),
        ([SRC, DST], [DST, SRC], " argument 1: the label changed from SRC to DST"),
    ],
)
def test_command_must_take_every_line_that_it_took(old, new, message):
    def describe(params):
        group = click.Group(commands=[click.Command("cp", params=params)])
        return surface.describe_command("tool", group)

    found = breaks(describe(old), describe(new))
    assert found[:1] == ([f"$ tool cp{message}"] if message else [])


def test_hook_may_gain_arguments_but_not_lose_them(tmp_path):
    def describe(signature):
        (tmp_path / "hooks.py").write_text(f"@hookspec(firstresult=True)\ndef {signature}: ...")
        return surface.describe_hooks(tmp_path)

    old = describe("find(self, scheme)")
    assert breaks(old, describe("find(self, host, scheme)")) == []
    assert breaks(old, describe("find(self, name)")) == ["hook find: lost the argument scheme"]
    assert breaks(old, describe("seek(self, scheme)")) == ["hook find: is gone"]


def test_options_may_come_in_any_order_but_keep_their_defaults():
    def describe(**defaults):
        fields = [(name, int, field(default=value)) for name, value in defaults.items()]
        plugin = SimpleNamespace(Options=make_dataclass("Options", fields), stat_cache_max_age=0)
        return surface.describe_options("x", plugin)

    old = describe(timeout=30)
    assert breaks(old, describe(retries=1, timeout=30)) == []
    assert breaks(old, describe(timeout=5)) == [
        "options of x://: the default of timeout changed from 30 to 5"
    ]
