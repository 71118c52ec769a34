import errno
import io
import pickle

import pytest

from modfs import errors

KINDS = [
    (errors.NotFound, "NOT_FOUND", FileNotFoundError),
    (errors.AlreadyExists, "ALREADY_EXISTS", FileExistsError),
    (errors.PermissionDenied, "PERMISSION_DENIED", PermissionError),
    (errors.FailedPrecondition, "FAILED_PRECONDITION", OSError),
    (errors.IsADirectory, "FAILED_PRECONDITION", IsADirectoryError),
    (errors.NotADirectory, "FAILED_PRECONDITION", NotADirectoryError),
    (errors.DirectoryNotEmpty, "FAILED_PRECONDITION", OSError),
    (errors.Changed, "FAILED_PRECONDITION", OSError),
    (errors.OutOfRange, "OUT_OF_RANGE", EOFError),
    (errors.InvalidArgument, "INVALID_ARGUMENT", ValueError),
    (errors.Unimplemented, "UNIMPLEMENTED", io.UnsupportedOperation),
    (errors.Unavailable, "UNAVAILABLE", ConnectionError),
    (errors.ResourceExhausted, "RESOURCE_EXHAUSTED", OSError),
    (errors.DataLoss, "DATA_LOSS", OSError),
    (errors.Internal, "INTERNAL", OSError),
]


@pytest.mark.parametrize(("kind", "code", "builtin"), KINDS)
def test_error_is_a_builtin_and_pickles_whole(kind, code, builtin):
    original = kind("it failed", "gs://b/x")
    original.add_note("a note")
    for error in (original, pickle.loads(pickle.dumps(original))):
        assert type(error) is kind
        assert isinstance(error, builtin)
        assert (error.code, error.uri, error.filename) == (code, "gs://b/x", "gs://b/x")
        assert error.errno in errno.errorcode
        assert str(error) == "gs://b/x: it failed"
        assert error.__notes__ == ["a note"]


def test_out_of_range_keeps_its_data_through_pickling():
    assert pickle.loads(pickle.dumps(errors.OutOfRange("short", "x", b"ab"))).data == b"ab"


def test_os_error_keeps_its_own_errno():
    error = errors.from_os_error(OSError(errno.EDQUOT, "Disk quota exceeded"), "/x")
    error = pickle.loads(pickle.dumps(error))
    assert (type(error), error.errno) == (errors.ResourceExhausted, errno.EDQUOT)
