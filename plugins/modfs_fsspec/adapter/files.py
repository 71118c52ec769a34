"""The file objects that fsspec's clients get."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from types import TracebackType
from typing import TYPE_CHECKING, Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import modfs
from modfs import extend
from modfs.abi import FileStat
from modfs.errors import AlreadyExists, FailedPrecondition, InvalidArgument
from modfs.uri import URILike

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def describe(name: str, stat: FileStat) -> dict[str, Any]:
    """Return fsspec's `info`. Its caches and Dask's tokens see a change by hashing this."""
    if stat.is_dir:
        return {"name": name, "type": "directory", "size": 0}
    mtime = stat.mtime_ns / 1e9
    version = None if stat.version is None else str(stat.version)
    return {"name": name, "type": "file", "size": stat.size, "mtime": mtime, "version": version}


class InputFile(AbstractBufferedFile):  # type: ignore[misc]
    """One version of a file, behind any of fsspec's read caches."""

    DEFAULT_BLOCK_SIZE = 128 * 1024

    def __init__(self, fs: AbstractFileSystem, path: str, uri: URILike, **keywords: Any) -> None:
        self._file = extend.open_read(uri)
        self.details = describe(path, self._file.stat)
        super().__init__(fs, path, "rb", **{**keywords, "size": self._file.stat.size})

    def _fetch_range(self, start: int, end: int) -> bytes:
        result = io.BytesIO(bytes(max(min(end, self.size) - start, 0)))
        with result.getbuffer() as view:
            count = self._file.read_into(start, view) if view else 0
        return result.getvalue()[:count]

    def seek(self, loc: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self.size + loc < 0:
            # An OSError, as from a real file: zipfile probes short files this way.
            raise FailedPrecondition("cannot seek before the start of the file", self.path)
        return int(super().seek(loc, whence))

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()


class OutputFile(io.BufferedIOBase):
    """A file that `close` publishes or, without `autocommit`, that `commit` does."""

    _sink: Any = None
    """The writer from `modfs.open`, or the spool. None once the file has ended."""

    def __init__(
        self, fs: AbstractFileSystem, path: str, uri: URILike, mode: str, autocommit: bool
    ) -> None:
        self.fs = fs
        self.path = path
        self.mode = mode
        self.autocommit = autocommit
        self._uri = uri
        self._start = 0
        # A store may publish appended bytes at any time, so they wait here for the commit.
        self._spooled = mode == "ab" and not autocommit
        # A store may wait for the commit to refuse, and fsspec expects the error now.
        if mode == "xb" and modfs.exists(uri):
            raise AlreadyExists("something has that name already", str(uri))
        self._sink = modfs.open(uri, mode, parents=True)
        if self._spooled:  # That writer has shown that appending works, and where it starts.
            self._start = self._sink.tell()
            self._sink.abort()
            self._sink = tempfile.TemporaryFile()  # noqa: SIM115

    def _open_sink(self) -> Any:
        if self._sink is None or self.closed:
            raise InvalidArgument("the file is closed", str(self._uri))
        return self._sink

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        return int(self._open_sink().write(data))

    def tell(self) -> int:
        return self._start + int(self._open_sink().tell())

    def flush(self) -> None:
        if self._sink is not None:
            self._sink.flush()

    def close(self) -> None:
        try:
            if self.autocommit:
                self.commit()
        finally:
            super().close()

    def commit(self) -> None:
        """Publish the file, unless it was published or discarded before."""
        sink = self._end()
        if sink is None:
            return
        with sink:
            if self._spooled:
                sink.seek(0)
                with modfs.open(self._uri, "ab") as writer:
                    shutil.copyfileobj(sink, writer)

    def discard(self) -> None:
        """Drop all that is not published."""
        sink = self._end()
        if sink is not None:
            (sink.close if self._spooled else sink.abort)()

    def _end(self) -> Any:
        sink, self._sink = self._sink, None
        super().close()
        return sink

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self.discard()


class TextOutputFile(io.TextIOWrapper):
    """Text over an `OutputFile`. The plain wrapper would close it after an error, and so commit."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and isinstance(self.buffer, OutputFile):
            self.buffer.discard()
        self.close()
