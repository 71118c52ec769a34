import multiprocessing
import pickle
from contextlib import closing
from dataclasses import dataclass

import pytest

import modfs
from modfs import extend
from modfs.errors import InvalidArgument, IsADirectory, NotADirectory, NotFound, Unimplemented
from modfs_memory import MemoryFileSystem


class Greeter(MemoryFileSystem):
    """Every read shows the options of the instance that served it."""

    abi_version = 1

    @dataclass(frozen=True)
    class Options:
        greeting: str = "hello"
        times: int = 1

    def read_range(self, key, stat, offset, buffer):
        buffer[:] = self.options.greeting.encode()[offset : offset + len(buffer)]
        return len(buffer)

    def read_bytes(self, path, offset, length):
        return self.options.greeting.encode() * self.options.times


@modfs.hookimpl
def modfs_filesystems():
    return {"greeter": Greeter}


@pytest.fixture
def scope():
    modfs.load_plugin(__name__)
    yield extend.Scope()
    modfs.configure("greeter://", greeting=None, times=None, stat_cache_max_age=None)


def test_a_scopes_options_reach_only_the_uris_that_it_binds(scope):
    scope.configure("greeter://", greeting="hi")
    scope.configure("greeter://b", greeting="yo")
    assert modfs.read_bytes(scope.bind("greeter://a/f")) == b"hi"
    assert modfs.read_bytes(scope.bind("greeter://b/f")) == b"yo"
    assert modfs.read_bytes("greeter://a/f") == b"hello"
    assert extend.configured("greeter") == {}


def test_a_scopes_options_lie_on_top_of_the_processs(scope):
    uri = scope.bind("greeter://a/f")
    scope.configure("greeter://", greeting="hi")
    assert modfs.read_bytes(uri) == b"hi"
    modfs.configure("greeter://", greeting="ho", times="2")
    assert modfs.read_bytes(uri) == b"hihi"
    scope.configure("greeter://", greeting=None)
    assert modfs.read_bytes(uri) == b"hoho"


@pytest.mark.parametrize(
    ("uri", "options", "error"),
    [
        ("greeter://a/path", {}, InvalidArgument),
        ("greeter://", {"colour": 1}, InvalidArgument),
        ("greeter://", {"times": "many"}, InvalidArgument),
        ("unheard-of://", {}, Unimplemented),
    ],
)
def test_a_scope_refuses_what_configure_does(scope, uri, options, error):
    with pytest.raises(error):
        scope.configure(uri, **options)


@pytest.mark.parametrize("call", [modfs.glob, open])
def test_a_bound_uri_never_passes_for_its_text(scope, tmp_path, call):
    uri = scope.bind(tmp_path / "f")
    assert str(uri) == str(tmp_path / "f")
    with pytest.raises(InvalidArgument, match="lose the options"):
        call(uri)


def test_a_bound_uri_is_never_answered_from_the_stat_cache(scope):
    modfs.configure("greeter://", stat_cache_max_age=1000)
    modfs.write_bytes("greeter://cached/f", b"old")
    modfs.stat("greeter://cached/f")
    Greeter("greeter", "cached", None).delete("f")
    assert modfs.exists("greeter://cached/f")
    assert not modfs.exists(scope.bind("greeter://cached/f"))


def test_a_change_through_a_scope_shows_in_the_shared_stat_cache(scope):
    modfs.configure("greeter://", stat_cache_max_age=1000)
    scope.configure("greeter://", times=2)
    modfs.write_bytes("greeter://shared/d/f", b"old")
    modfs.stat("greeter://shared/d/f")
    modfs.rmtree(scope.bind("greeter://shared/d"))
    assert not modfs.exists("greeter://shared/d/f")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
def test_a_forked_child_reopens_a_file_with_its_scopes_options(scope):
    scope.configure("greeter://", greeting="howdy")
    modfs.write_bytes("greeter://forked/f", b"12345")
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with modfs.open(scope.bind("greeter://forked/f"), "rb") as file:
        child = context.Process(target=lambda: results.put(file.read()))
        child.start()
        child.join()
    assert child.exitcode == 0
    assert results.get() == b"howdy"


def test_configured_gives_a_copy_of_one_schemes_options(scope):
    modfs.configure("greeter://", times="2")
    extend.configured("greeter")[""].clear()
    assert extend.configured("Greeter") == {"": {"times": 2}}
    with pytest.raises(InvalidArgument, match="bare name"):
        extend.configured("greeter://")


def test_a_setup_carries_plugins_and_options_to_another_process(scope, run_python):
    modfs.configure("greeter://", greeting="hi")
    program = """if True:
        import pickle, sys, modfs
        pickle.loads(bytes.fromhex(sys.argv[1])).apply()
        print(modfs.read_bytes("greeter://a/f").decode(), end="")
    """
    for with_options, expected in (True, "hi"), (False, "hello"):
        setup = extend.Setup.capture(with_options=with_options)
        assert run_python(program, pickle.dumps(setup).hex()) == expected


def test_entries_say_which_names_are_directories(root):
    modfs.write_bytes(f"{root}/d/f", b"abc", parents=True)
    assert [entry[:2] for entry in extend.list_entries(root)] == [("d", True)]
    below = extend.list_entries(root, recursive=True)
    assert sorted(entry[:2] for entry in below) == [("d", True), ("d/f", False)]
    for recursive in False, True:
        with pytest.raises(NotADirectory):
            extend.list_entries(f"{root}/d/f", recursive=recursive)
        with pytest.raises(NotFound):
            extend.list_entries(f"{root}/missing", recursive=recursive)


def test_an_opened_file_is_read_by_offset(root):
    modfs.write_bytes(f"{root}/f", b"abcdef")
    buffer = bytearray(3)
    with closing(extend.open_read(f"{root}/f")) as file:
        assert (file.stat.size, file.read_into(2, memoryview(buffer)), buffer) == (6, 3, b"cde")
    with pytest.raises(IsADirectory):
        extend.open_read(root)
