import subprocess
import sys
import types

import pytest

from modfs import errors, hookimpl
from modfs import runtime as rt
from modfs.registry.loader import HookLoader
from modfs.runtime.graphs.interpreter import evaluate
from modfs.runtime.op import OPS
from modfs.runtime.ops import libraries

LIBRARY = """
from modfs import hookimpl, runtime as rt

CUBE = rt.Op("Cube", lambda xp, x: x**3, lambda x: x, lambda grad, y, x: [3 * grad * x * x])

@hookimpl
def modfs_ops():
    yield CUBE
    {more}
"""


@pytest.fixture(autouse=True)
def _original_table(monkeypatch):
    monkeypatch.setattr(libraries, "_loader", HookLoader(libraries.OpHooks, libraries._ask))
    before = set(OPS)
    yield
    for name in set(OPS) - before:
        del OPS[name]


def write(directory, more=""):
    path = directory / "cubes.py"
    path.write_text(LIBRARY.format(more=more))
    return path


def test_an_added_op_works_eagerly_on_the_tape_and_in_a_graph(tmp_path):
    (cube,) = rt.load_library(write(tmp_path))
    assert OPS["Cube"] is cube
    w = rt.Variable(2.0)
    with rt.Tape() as tape:
        y = cube(w)
    assert (float(y), float(tape.gradient(y, w))) == (8, 12)
    with rt.Graph() as graph, rt.Tape() as tape:
        y = cube(w)
        fetches = [y, tape.gradient(y, w)]
    assert list(map(float, evaluate(graph.nodes, {}, fetches))) == [8, 12]


def test_a_library_loads_once_and_another_process_can_load_its_source(tmp_path):
    path = write(tmp_path)
    (cube,) = rt.load_library(path)
    module = sys.modules[cube.kernel.__module__]
    assert rt.load_library(str(path)) == rt.load_library(module) == [cube]
    (source,) = libraries.library_sources()
    code = f"from modfs import runtime as rt; print(float(rt.load_library({source!r})[0](2.0)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "8.0\n"


def test_a_module_without_a_file_loads_but_is_no_source():
    module = types.ModuleType("made_here")
    op = rt.Op("Same", lambda xp, x: x, lambda x: x)
    module.modfs_ops = hookimpl(lambda: [op])
    assert (rt.load_library(module), libraries.library_sources()) == ([op], [])


@pytest.mark.parametrize(
    ("more", "kind", "message"),
    [
        ("yield rt.Op('Add', abs, abs)", errors.AlreadyExists, "named Add"),
        ("yield CUBE", errors.AlreadyExists, "named Cube"),
        ("yield 'Square'", errors.InvalidArgument, "not an rt.Op"),
        ("yield rt.Op('Square', None, abs)", errors.InvalidArgument, "Square.*kernel"),
        ("yield rt.Op('Square', abs, abs, composite=True)", errors.InvalidArgument, "an expand"),
        (
            "yield rt.Op('Square', None, abs, expand=abs, stops_gradient=True)",
            errors.InvalidArgument,
            "cannot stop a gradient",
        ),
        ("yield rt.Op('a:b', abs, abs)", errors.InvalidArgument, "needs a name"),
        ("raise KeyError('oops')", errors.FailedPrecondition, "KeyError: 'oops'"),
        ("yield (", errors.FailedPrecondition, "SyntaxError"),
    ],
)
def test_a_refused_library_adds_nothing(tmp_path, more, kind, message):
    before = dict(OPS)
    with pytest.raises(kind, match=f"cubes.py.*{message}"):
        rt.load_library(write(tmp_path, more))
    assert (before, []) == (OPS, libraries.library_sources())


def test_what_is_not_a_library_is_refused(tmp_path):
    with pytest.raises(errors.NotFound, match=r"absent\.py"):
        rt.load_library(tmp_path / "absent.py")
    with pytest.raises(errors.InvalidArgument, match="modfs_ops"):
        rt.load_library("json")
