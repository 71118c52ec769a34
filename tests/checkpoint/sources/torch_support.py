import io
import zipfile
from contextlib import contextmanager

import torch

from modfs.files.location import GuardedReader

LEGACY = {"_use_new_zipfile_serialization": False}


def saved(state, **options):
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return buffer.getvalue()


def rezipped(data, method, edits=None):
    """Pack an archive again, as a zip tool would, with other contents for some records."""
    old, buffer = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as new:
        new.mkdir("archive")
        for name in old.namelist():
            new.writestr(name, (edits or {}).get(name.partition("/")[2], old.read(name)))
    return buffer.getvalue()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextmanager
def _watching(monkeypatch, watch):
    read_into = GuardedReader.read_into

    def read(self, offset, buffer):
        count = read_into(self, offset, buffer)
        watch(offset, buffer[:count])
        return count

    with monkeypatch.context() as patch:
        patch.setattr(GuardedReader, "read_into", read)
        yield


@contextmanager
def bytes_read(monkeypatch):
    sizes = []
    with _watching(monkeypatch, lambda _, data: sizes.append(len(data))):
        yield sizes


@contextmanager
def misread(monkeypatch, position):
    """Spoil a byte on its way from the store, the first time that it is read."""
    pending = [position]

    def spoil(offset, data):
        if pending and offset <= position < offset + len(data):
            data[pending.pop() - offset] ^= 1

    with _watching(monkeypatch, spoil):
        yield
    assert not pending
