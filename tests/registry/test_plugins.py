import os

import pytest

import modfs
from modfs.errors import (
    AlreadyExists,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    Unimplemented,
)


def test_plugin_loads_by_path_and_serves_its_variants(write_plugin, scheme):
    path = write_plugin()
    assert modfs.load_plugin(path) == modfs.load_plugin(str(path)) == [scheme]
    assert scheme in modfs.schemes()
    assert modfs.listdir(f"{scheme.upper()}+x://a") == [f"{scheme}+x"]


def test_plugin_loads_by_module_name(write_plugin, scheme, monkeypatch):
    path = write_plugin()
    monkeypatch.syspath_prepend(path.parent)
    assert modfs.load_plugin(path.stem) == [scheme]


@pytest.mark.parametrize(
    ("offers", "definitions", "kind", "cause"),
    [
        ('"bad": Bad', "class Bad(Good): abi_version = 2", FailedPrecondition, "ABI version 2"),
        ('"bad": Bad', "class Bad(FileSystem): pass", FailedPrecondition, "abi_version = 1"),
        ('"bad": Bad', "class Bad(FileSystem): abi_version = 1", FailedPrecondition, "list_dir"),
        (
            '"bad": Bad',
            "class Bad(Good): capabilities = Capability.MEMORY_MAP",
            FailedPrecondition,
            "declares MEMORY_MAP and lacks open_region",
        ),
        ('"bad": Bad', "class Bad(Good): Options = dict", FailedPrecondition, "not a dataclass"),
        ('"bad": int', "", FailedPrecondition, "not a subclass"),
        ('"bad": 1 / 0', "", FailedPrecondition, "ZeroDivisionError"),
        ("", "import not_installed", FailedPrecondition, "install the package"),
        ('"a_b": Good', "", InvalidArgument, "not a scheme"),
        ('"gs": Good', "", AlreadyExists, "taken by plugin modfs_gcs"),
    ],
)
def test_loading_is_all_or_nothing(write_plugin, scheme, offers, definitions, kind, cause):
    path = write_plugin(offers, definitions)
    with pytest.raises(kind, match=f"{path.name}.*{cause}"):
        modfs.load_plugin(path)
    assert scheme not in modfs.schemes()


@pytest.mark.parametrize(
    ("plugin", "kind"),
    [("no/such.py", NotFound), ("no_such", NotFound), ("json", FailedPrecondition)],
)
def test_what_is_no_plugin_is_named(plugin, kind):
    with pytest.raises(kind, match=plugin):
        modfs.load_plugin(plugin)


@pytest.mark.parametrize("call", [modfs.listdir, modfs.read_bytes])
def test_stray_exception_is_internal(write_plugin, scheme, call):
    modfs.load_plugin(write_plugin())
    with pytest.raises(Internal, match=f"{scheme}:// plugin raised") as raised:
        call(f"{scheme}://a/bug")
    assert isinstance(raised.value.__cause__, KeyError | FileNotFoundError)


def test_unknown_scheme_names_the_installed_ones_and_the_nearest():
    with pytest.raises(Unimplemented, match=r"did you mean memory://.*file, .*gs, "):
        modfs.stat("memroy://a/b")


def test_entry_points_load_lazily_and_a_broken_one_harms_no_other(
    write_plugin, scheme, tmp_path, run_python
):
    module = write_plugin().stem
    (tmp_path / "broken.py").write_text("import not_installed")
    (tmp_path / "catch_all.py").write_text(
        f"import modfs, {module}\n@modfs.hookimpl\ndef modfs_fallback_filesystem(scheme):\n"
        f"    return {module}.Good if scheme == 'stray' else None"
    )
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[modfs.filesystems]\n{scheme} = {module}\nbroken = broken\nmemory = broken\n"
        "[modfs.fallbacks]\nacme = catch_all\n"
    )
    program = f"""
import sys, modfs, pytest
assert "{scheme}" in modfs.schemes() and "{module}" not in sys.modules
with pytest.raises(modfs.Error, match="plugin broken failed to import.*not_installed"):
    modfs.stat("broken://a")
with pytest.warns(UserWarning, match="plugin broken is refused: memory:// is taken"):
    assert modfs.is_dir("memory://a")
print(*modfs.listdir("{scheme}://a"), *modfs.listdir("stray://a"))
"""
    output = run_python(program, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert output == f"{scheme} stray\n"


def test_scheme_without_fork_safe_raises_in_a_child(write_plugin, scheme, run_python):
    program = f"""
import os, sys, modfs
modfs.load_plugin(sys.argv[1])
modfs.stat("{scheme}://a")
if not os.fork():
    try:
        modfs.stat("{scheme}://a")
    except modfs.errors.FailedPrecondition as error:
        print(error)
    sys.exit()
os.wait()
modfs.stat("{scheme}://a")
"""
    assert "lacks the FORK_SAFE capability" in run_python(program, write_plugin())
