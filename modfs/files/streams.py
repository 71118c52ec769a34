"""The `io` objects that `modfs.open` returns."""

from __future__ import annotations

import enum
import io
import operator
import os
import threading
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Self

from modfs.abi import COPY_BUFFER_SIZE, WritableFile
from modfs.errors import Error, FailedPrecondition, InvalidArgument
from modfs.files.location import Location

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


def flat_bytes(data: ReadableBuffer) -> memoryview:
    """View any buffer as bytes, in row-major order. Only a strided one is copied."""
    view = memoryview(data)
    if view.c_contiguous and view.nbytes:
        return view.cast("B")
    return memoryview(view.tobytes())


def _closed(uri: str) -> Error:
    return InvalidArgument("the file is closed", uri)


class RawReader(io.RawIOBase):
    """A position in a random-access file.

    A large read empties the processor's cache, which makes each Python call after it cost about a
    microsecond. So `seekable`, `seek` and `readinto`, which one read may all need, call no helper.
    """

    __slots__ = ("_file", "_position", "closed")
    mode = "rb"

    def __init__(self, location: Location) -> None:
        self.closed: bool = False  # Quicker to look up than the base class's property.
        self.name = location.uri
        self._position = 0
        self._file = location.open_read()

    def seekable(self) -> bool:
        if self.closed:
            raise _closed(self.name)
        return True

    readable = seekable

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self.closed:
            raise _closed(self.name)
        view = memoryview(buffer)
        count = self._file.read_into(self._position, view.cast("B")) if view.nbytes else 0
        self._position += count
        return count

    def readall(self) -> bytes:
        wanted = max(self._file.stat.size - self._position, 0)
        result = io.BytesIO(bytes(wanted))  # It gives up its buffer without a copy.
        with result.getbuffer() as view:
            count = self.readinto(view)
        data = result.getvalue()[:count]
        return data + super().readall() if count == wanted else data  # The file may have grown.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self.closed:
            raise _closed(self.name)
        position = operator.index(offset)
        if whence != os.SEEK_SET:
            origins = {os.SEEK_CUR: self._position, os.SEEK_END: self._file.stat.size}
            if whence not in origins:
                raise InvalidArgument(f"whence must be 0, 1 or 2, not {whence!r}", self.name)
            position += origins[whence]
        if position < 0:
            # An OSError, as from a real file: zipfile probes short files this way.
            raise FailedPrecondition("cannot seek before the start of the file", self.name)
        self._position = position
        return position

    def close(self) -> None:
        try:
            if not self.closed and hasattr(self, "_file"):
                self._file.close()
        finally:
            super().close()
            self.closed = True


class _State(enum.Enum):
    OPEN = enum.auto()
    CLOSED_IN_BLOCK = enum.auto()
    FINISHED = enum.auto()


class Writer(io.BufferedIOBase):
    """A binary file that only success publishes.

    Wrappers close what they wrap, even on an error. So inside a `with` block `close` only ends the
    writing, and leaving the block commits or aborts. Elsewhere `close` commits.
    """

    def __init__(self, location: Location, file: WritableFile, mode: str) -> None:
        self.name = location.uri
        self.mode = mode
        self._mount = location.mount
        self._file = file
        self._buffer = bytearray()
        self._state = _State.OPEN
        self._blocks = 0
        self._failure: BaseException | None = None
        self._lock = threading.RLock()
        self._claims_seekable = False

    @property
    def closed(self) -> bool:
        return self._state is not _State.OPEN

    def writable(self) -> bool:
        self._check_open()
        return True

    def seekable(self) -> bool:
        return self._claims_seekable

    def write(self, data: ReadableBuffer, /) -> int:
        view = flat_bytes(data)
        self._check_usable()
        with self._lock:
            if len(self._buffer) + len(view) < COPY_BUFFER_SIZE:
                self._buffer += view
            else:
                self._after_draining(lambda: self._file.write(view))
        return len(view)

    def tell(self) -> int:
        self._check_open()
        with self._lock:
            return self._file.tell() + len(self._buffer)

    def flush(self) -> None:
        """Hand buffered bytes on. This publishes them when appending, and never otherwise."""
        self._check_open()
        # A forked child flushes its logs as it exits; the bytes are the parent's to write.
        if not self._mount.inherited:
            self._after_draining(self._file.flush)

    def sync(self) -> None:
        """Flush, and make what was flushed durable."""
        self._check_open()
        self._after_draining(self._file.sync)

    def abort(self) -> None:
        """Close the file, and discard all that is not published."""
        if self._state is _State.FINISHED:
            self._check_open()
        self._state = _State.FINISHED
        self._file.abort()

    def close(self) -> None:
        if self._blocks and self._state is _State.OPEN:
            self._state = _State.CLOSED_IN_BLOCK
        elif not self._blocks:
            self._finish(None)

    def __enter__(self) -> Self:
        self._check_open()
        self._blocks += 1
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._blocks -= 1
        if error is not None or not self._blocks:
            self._finish(error)
        else:
            self.close()

    def __del__(self) -> None:
        self._blocks = 0
        self._dealloc_warn(self)

    def _dealloc_warn(self, source: object) -> None:
        # The io module's wrappers call this as they are collected, just before they close us.
        if self._state is _State.FINISHED or self._blocks:
            return
        self.abort()
        if not self._mount.inherited:
            # Not a ResourceWarning, which is hidden by default: what was written is gone.
            warnings.warn(
                f"{self.name}: the file was never closed, so what it had not published is lost",
                RuntimeWarning,
                stacklevel=2,
            )

    def _finish(self, error: BaseException | None) -> None:
        if self._mount.inherited:
            self._state = _State.FINISHED
            self._file.abort()  # This only lets go of it.
            return
        with self._lock:
            if self._state is _State.FINISHED:
                return
            self._state = _State.FINISHED
            if error is not None:
                self._file.__exit__(type(error), error, error.__traceback__)
                return
            with self._file:
                self._after_draining(lambda: None)

    def _after_draining(self, action: Callable[[], None]) -> None:
        """Pass the buffer on, then act. After a failure here the file may have a hole."""
        with self._lock:
            self._check_intact()
            try:
                if self._buffer:
                    pending, self._buffer = self._buffer, bytearray()
                    self._file.write(memoryview(pending))
                action()
            except BaseException as error:
                self._failure = error
                raise

    def _check_open(self) -> None:
        if self._state is not _State.OPEN:
            raise _closed(self.name)

    def _check_usable(self) -> None:
        self._check_open()
        self._check_intact()
        if self._mount.inherited:
            self._file.tell()  # Refuses, before this can wait on a lock that the fork left held.

    def _check_intact(self) -> None:
        if (failure := self._failure) is not None:
            kind = type(failure) if isinstance(failure, Error) else FailedPrecondition
            reason = failure.message if isinstance(failure, Error) else repr(failure)
            message = f"nothing more is published, since an earlier write failed: {reason}"
            raise kind(message, self.name) from failure


class TextWriter(io.TextIOWrapper):
    """A text file that only success publishes. It behaves as its `Writer` does."""

    def __init__(
        self, writer: Writer, encoding: str, errors: str | None, newline: str | None
    ) -> None:
        self._writer = writer
        self.mode = writer.mode.replace("b", "")  # type: ignore[misc]
        # Only on a seekable file does the wrapper look at the position, to decide whether
        # UTF-16 and the like need their byte-order mark.
        writer._claims_seekable = True
        try:
            super().__init__(writer, encoding, errors, newline, write_through=True)
        finally:
            writer._claims_seekable = False

    def write(self, text: str, /) -> int:
        try:
            return super().write(text)
        except UnicodeError as error:
            self._writer._failure = error
            raise

    def tell(self) -> int:
        return self._writer.tell()

    def sync(self) -> None:
        """Flush, and make what was flushed durable."""
        self._writer.sync()

    def abort(self) -> None:
        """Close the file, and discard all that is not published."""
        self._writer.abort()

    def close(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        self._writer.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._writer.__exit__(kind, error, traceback)

    def __del__(self) -> None:
        """Leave the outcome to the writer, which others may still hold."""
