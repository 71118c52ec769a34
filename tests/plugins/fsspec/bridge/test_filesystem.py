import traceback
import uuid
import zipfile

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import _registry, known_implementations

import modfs
from modfs import Capability, errors


class Stranger(LocalFileSystem):
    """A back end of which the bridge knows nothing."""

    def __init__(self, token=None, **options):
        super().__init__(**options)
        self.token = token

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2].partition("#")[0])

    def info(self, path, **options):
        if self.token:
            raise RuntimeError(f"{self.token} has expired")
        return super().info(path, **options)


@pytest.fixture
def scheme(monkeypatch):
    name = f"x{uuid.uuid4().hex}"
    monkeypatch.setitem(_registry, name, Stranger)
    yield name
    modfs.configure(f"{name}://", storage_options=None)


@pytest.fixture
def stranger(scheme, tmp_path):
    return f"{scheme}://{tmp_path}"


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("gz", "gs"), ("memroy", "memory"), ("htps", "https"), ("fsspec+memroy", r"fsspec\+memory")],
)
def test_a_mistyped_scheme_gets_the_nearest_one(typo, meant):
    with pytest.raises(errors.Unimplemented, match=f"did you mean {meant}://"):
        modfs.stat(f"{typo}://a/b")


def test_a_missing_back_end_names_its_package(monkeypatch):
    entry = {"class": "no_such_module.Store", "err": "Install acmefs to access Acme"}
    monkeypatch.setitem(known_implementations, "acme-store", entry)
    with pytest.raises(errors.Unimplemented, match="Install acmefs"):
        modfs.stat("acme-store://a/b")


def test_importing_the_plugin_leaves_fsspec_alone(run_python):
    run_python("import sys, modfs_fsspec; assert 'fsspec' not in sys.modules")


def test_the_memory_back_end_is_the_one_that_fsspec_users_see():
    name = uuid.uuid4().hex
    modfs.write_bytes(f"fsspec+memory://{name}/a::b", b"ours")
    assert fsspec.filesystem("memory").cat_file(f"/{name}/a::b") == b"ours"
    assert not modfs.exists(f"memory://{name}/a::b")
    fsspec.filesystem("memory").rm(f"/{name}", recursive=True)


@pytest.mark.parametrize("call", [modfs.copy, modfs.move])
def test_a_local_file_is_one_file_through_both_schemes(call, tmp_path):
    (file := tmp_path / "a").write_bytes(b"data")
    before = file.stat().st_ino
    call(f"fsspec+file://{file}", f"file://{file}")
    assert (file.stat().st_ino, file.read_bytes()) == (before, b"data")


def test_an_unknown_back_end_promises_only_to_write(stranger):
    assert modfs.capabilities(stranger) == Capability.WRITE


def test_an_unknown_back_end_takes_names_literally(stranger):
    for name in "a*", "ab":
        modfs.write_bytes(f"{stranger}/d/{name}", name.encode(), parents=True)
    assert modfs.read_bytes(f"{stranger}/d/a*") == b"a*"
    modfs.remove(f"{stranger}/d/a*")
    assert modfs.listdir(f"{stranger}/d") == ["ab"]


def test_a_name_that_the_back_end_would_cut_is_refused(stranger):
    modfs.write_bytes(f"{stranger}/a", b"kept")
    with pytest.raises(errors.InvalidArgument, match="for another"):
        modfs.write_bytes(f"{stranger}/a#b", b"other")
    assert modfs.read_bytes(f"{stranger}/a") == b"kept"


def test_an_unknown_back_end_publishes_nothing_on_abort(stranger):
    modfs.write_bytes(f"{stranger}/a", b"old")
    file = modfs.open(f"{stranger}/a", "wb")
    file.write(bytes(1 << 20))
    file.flush()
    file.abort()
    assert modfs.read_bytes(f"{stranger}/a") == b"old"


def test_storage_options_stay_out_of_errors(scheme, stranger):
    secret = uuid.uuid4().hex
    modfs.configure(f"{scheme}://", storage_options={"token": secret})
    with pytest.raises(errors.Internal, match=r"\*\*\* has expired") as caught:
        modfs.stat(stranger)
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_a_back_end_that_cannot_delete_is_read_only(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/a", "inside")
    modfs.configure("zip://", storage_options={"fo": str(tmp_path / "a.zip")})
    try:
        assert modfs.capabilities("zip:///") == Capability(0)
        assert modfs.listdir("zip:///d") == ["a"]
        assert modfs.read_bytes("zip:///d/a") == b"inside"
    finally:
        modfs.configure("zip://", storage_options=None)


def test_makedirs_succeeds_though_a_rival_makes_it_just_after_the_first_look(
    stranger, tmp_path, monkeypatch
):
    def info(self, path, **options):
        try:
            return LocalFileSystem.info(self, path, **options)
        finally:
            if path.endswith("/new"):
                (tmp_path / "new").mkdir(exist_ok=True)

    monkeypatch.setattr(Stranger, "info", info)
    modfs.makedirs(f"{stranger}/new")
    assert modfs.is_dir(f"{stranger}/new")
