"""What an error carries, and what it is caught as."""

from __future__ import annotations

import errno
import pickle
from collections.abc import Callable

import pytest

import modfs
from modfs import errors
from modfs_conformance.checks.stores._content import files_below, plant, refused

# For each class: the call and the path that provoke it, then its code, built-in and errno.
_CASES: dict[str, tuple[Callable[[str], object], str, str, type[Exception], int | None]] = {
    "NotFound": (lambda uri: modfs.stat(uri), "no", "NOT_FOUND", FileNotFoundError, errno.ENOENT),
    "AlreadyExists": (
        lambda uri: modfs.mkdir(uri),
        "dir",
        "ALREADY_EXISTS",
        FileExistsError,
        errno.EEXIST,
    ),
    "IsADirectory": (
        lambda uri: modfs.read_bytes(uri),
        "dir",
        "FAILED_PRECONDITION",
        IsADirectoryError,
        errno.EISDIR,
    ),
    "NotADirectory": (
        lambda uri: modfs.listdir(uri),
        "dir/file",
        "FAILED_PRECONDITION",
        NotADirectoryError,
        errno.ENOTDIR,
    ),
    "DirectoryNotEmpty": (
        lambda uri: modfs.rmdir(uri),
        "dir",
        "FAILED_PRECONDITION",
        OSError,
        None,
    ),
    "OutOfRange": (
        lambda uri: modfs.read_bytes(uri, 2, 100),
        "dir/file",
        "OUT_OF_RANGE",
        EOFError,
        None,
    ),
    "InvalidArgument": (
        lambda uri: modfs.read_bytes(uri, -1),
        "dir/file",
        "INVALID_ARGUMENT",
        ValueError,
        None,
    ),
}


def _provoke(root: str, kind: str) -> tuple[modfs.Error, str]:
    call, path, *_ = _CASES[kind]
    plant(root, "dir/file")
    with pytest.raises(getattr(errors, kind)) as raised:
        call(f"{root}/{path}")
    return raised.value, f"{root}/{path}"


@pytest.mark.parametrize("kind", _CASES)
def test_error_is_the_built_in_that_python_code_catches(root: str, kind: str) -> None:
    """An error has its code, a message, `errno` and `filename`, and is the matching built-in."""
    error, uri = _provoke(root, kind)
    *_, code, built_in, number = _CASES[kind]
    assert isinstance(error, built_in)
    assert (error.code, error.uri, error.filename) == (code, uri, uri)
    assert error.errno is not None
    assert number in (None, error.errno)
    assert error.message.strip(), "the error does not say what failed"
    assert uri in str(error)


@pytest.mark.parametrize("kind", _CASES)
def test_error_survives_pickling(root: str, kind: str) -> None:
    """An error comes back whole from pickling, as it must to leave a worker process."""
    error, _ = _provoke(root, kind)
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), twin.errno) == (type(error), str(error), error.errno)
    assert getattr(twin, "data", None) == getattr(error, "data", None)


def test_error_names_the_uri_as_the_caller_spelt_it(root: str) -> None:
    """An error names the path that the caller gave, in the caller's spelling."""
    uri = f"{root}//./missing"
    for call in (modfs.stat, modfs.read_bytes, modfs.listdir, modfs.remove, modfs.rmtree):
        with refused(errors.NotFound, uri):
            call(uri)


def test_bad_arguments_are_refused_and_change_nothing(root: str) -> None:
    """A bad mode, encoding, length or content is InvalidArgument, and the file stays as it was."""
    files = plant(root, "file")
    uri = f"{root}/file"
    calls: list[Callable[[], object]] = [
        lambda: modfs.open(uri, "w+"),
        lambda: modfs.open(uri, "wb", encoding="utf-8"),
        lambda: modfs.open(uri, "w", encoding="no-such-encoding"),
        lambda: modfs.read_bytes(uri, 0, -1),
        lambda: modfs.write_bytes(uri, "text"),  # type: ignore[arg-type]
    ]
    for call in calls:
        with refused(errors.InvalidArgument, uri):
            call()
    assert files_below(root) == files
