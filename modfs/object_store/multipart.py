"""A flat store that takes an object in parts, and the writer that cuts a stream into them."""

from __future__ import annotations

import functools
import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any, TypeVar

from modfs.abi import (
    Capability,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    WriteOptions,
    copy_rest,
)
from modfs.errors import Error
from modfs.object_store import publishing
from modfs.object_store.directories import ObjectStore
from modfs.object_store.memory import allocate_to_fill, part_pool
from modfs.object_store.reader import Reader
from modfs.object_store.sending import send_file
from modfs.object_store.uploading import Transfer, Upload

_U = TypeVar("_U", bound=Upload)

_FIRST_PART_SIZE = 8 * 1024 * 1024
_PARTS_OF_ONE_SIZE = 1000
_LARGE_WRITE = 64 * 1024 * 1024
"""This has enough parts to fill the network, so it is sent from the caller's memory."""
# Each writer fills a part of its own, so these two bound the memory of a tree copy.
_SMALL_COPY = 1024 * 1024
_MOST_LARGE_COPIES = 8
_MOST_RESTARTS = 4


class MultipartStore(ObjectStore):
    """An `ObjectStore` that streams: `start_upload`, and the three calls of an `Upload`.

    It is made with the arguments of `FileSystem`. A file that fits in one part goes to `put`. A
    larger one goes in parts, up to `concurrency` at once, in bounded memory.
    """

    @abstractmethod
    def start_upload(self, key: str, options: WriteOptions) -> Upload:
        """Begin an object that comes in parts.

        Args:
            key: The object's whole key.
            options: As for `put`. They hold at `Upload.finish`, which may be long after this.

        Raises:
            Error: Those of `put`, if the store finds out already.
        """

    def part_size(self, number: int, size_hint: int | None) -> int:
        """Return the size of a part. The default doubles from 8 MiB, so 10,000 hold almost 8 TiB.

        Args:
            number: Its place in the object, from 0.
            size_hint: What the writer said to expect. It is the same for every part of an object.
        """
        return _FIRST_PART_SIZE << number // _PARTS_OF_ONE_SIZE

    def assemble(
        self,
        key: str,
        options: WriteOptions,
        start: Callable[[WriteOptions], _U],
        make_part: Callable[[_U, int], Any],
        count: int,
    ) -> None:
        """Publish an object whose parts the server makes, such as a large copy, or leave nothing.

        Args:
            key: The object's whole key.
            options: Those of the write. If they have no `write_id`, one is made.
            start: As `start_upload`, with the options that it is given.
            make_part: As `Upload.put_part`, given the upload and a part's number.
            count: How many parts there are.

        Raises:
            Error: Those of a write in parts. If the store lacks `write_id_of`, the outcome of a
                `finish` whose reply was lost is reported as unknown.
        """
        options = publishing.with_write_id(self, options)
        upload = self.retrier.call(lambda: start(options), self.uri(f"/{key}"))
        transfer = Transfer(self, key, options, upload)
        try:
            for _ in range(count):
                transfer.have_made(functools.partial(make_part, upload))
            transfer.finish()
        except BaseException:
            transfer.abort()
            raise

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        return _StreamingWriter(self, self.file_key(path), options)

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        is_small = options.size_hint is not None and options.size_hint <= _SMALL_COPY
        uri = source.uri(source_path)
        with (
            nullcontext() if is_small else self.__large_copies,
            closing(source.open_read(source_path)) as reader,
            self.open_write(path, options._replace(size_hint=reader.stat.size)) as writer,
        ):
            # Any other source may be much slower when it is read out of order.
            is_random = isinstance(reader, Reader) or Capability.MEMORY_MAP in source.capabilities
            if not (
                is_random
                and isinstance(writer, _StreamingWriter)
                and writer.take_file(reader, progress, uri)
            ):
                copy_rest(reader, writer, progress, uri)

    @functools.cached_property
    def __large_copies(self) -> threading.Semaphore:
        return threading.Semaphore(_MOST_LARGE_COPIES)


class _StreamingWriter(WritableFile):
    """Fills one part while those before it are sent."""

    def __init__(self, store: MultipartStore, key: str, options: WriteOptions) -> None:
        self._store = store
        self._key = key
        self._options = publishing.with_write_id(store, options)
        self._transfer: Transfer | None = None
        self._size = 0
        # The first part grows as it is filled, so that a small file takes little memory.
        self._first = bytearray()
        self._part: memoryview | None = None
        self._filled = 0
        self._failure: BaseException | None = None
        self._everything: memoryview | None = None
        """All that was written, while that is one immutable buffer, as it is for `write_bytes`."""
        self._restarts = 0

    def write(self, data: memoryview) -> None:
        if self._failure is not None:
            raise self._failure
        if data:
            is_all = not self._size and isinstance(data.obj, bytes)
            self._everything = data[:] if is_all and len(data) > self._part_size(0) else None
        self._size += len(data)
        try:
            self._advance(data, is_end=False)
        except BaseException as error:
            # It is unknown how much was taken, and no thread may go on reading the caller's memory.
            self._failure = error
            self.abort()
            raise

    def take_file(
        self, reader: RandomAccessFile, progress: Callable[[int], None], uri: str
    ) -> bool:
        """Take all of a file that stays open until this writer ends, if its parts can overlap."""
        total = reader.stat.size
        if self._size or total <= self._part_size(0) or not self._started().is_parallel:
            return False
        self._size = total
        send_file(self._started(), reader, lambda: self._part_size(0), progress, uri)
        return True

    def tell(self) -> int:
        return self._size

    def commit(self) -> None:
        if self._failure is not None:
            raise self._failure
        self._advance(memoryview(b""), is_end=True)
        self.abort()  # All that is left to do is to free the memory.

    def abort(self) -> None:
        self._everything = None
        self._discard()

    def _advance(self, data: memoryview, is_end: bool) -> None:
        """Take bytes. If the upload is lost while every byte is at hand, begin it again."""
        while True:
            try:
                self._take(data)
                if is_end:
                    self._finish()
                return
            except Error:
                is_lost = self._transfer is not None and self._transfer.is_lost
                if not is_lost or self._everything is None or self._restarts == _MOST_RESTARTS:
                    raise
            self._restarts += 1
            self._discard()
            data = self._everything

    def _finish(self) -> None:
        if self._transfer is None:
            publishing.put(self._store, self._key, self._gathered(), self._options)
            return
        if self._filled:
            self._transfer.send_lent([self._gathered()])
        self._transfer.finish()
        self._transfer = None

    def _discard(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            transfer.abort()
        self._first, self._part, self._filled = bytearray(), None, 0

    def _take(self, data: memoryview) -> None:
        is_large = len(data) >= _LARGE_WRITE
        while data:
            size = self._part_size(0)
            if self._filled == size:
                self._send_gathered()
            elif not self._filled and len(data) > size and (is_large or self._must_wait(size)):
                data = self._send_directly(data)
            else:
                piece, data = data[: size - self._filled], data[size - self._filled :]
                self._gather(piece, size)

    def _part_size(self, ahead: int) -> int:
        number = ahead + (self._transfer.count if self._transfer else 0)
        return self._store.part_size(number, self._options.size_hint)

    def _must_wait(self, size: int) -> bool:
        """Whether other writers hold all the memory, so that a copy would gain nothing."""
        return not part_pool.has_room(size) and (self._transfer is None or self._transfer.is_idle)

    def _gather(self, piece: memoryview, size: int) -> None:
        if self._transfer is None:
            self._first += piece
        else:
            if self._part is None or len(self._part) != size:
                self._part = allocate_to_fill(size)
            self._part[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)

    def _gathered(self) -> memoryview:
        return memoryview(self._first) if self._part is None else self._part[: self._filled]

    def _send_gathered(self) -> None:
        part = self._gathered()
        self._first, self._part, self._filled = bytearray(), None, 0
        self._part = self._started().send_own(part)

    def _send_directly(self, data: memoryview) -> memoryview:
        """Send the whole parts in `data`, and return the rest."""
        parts: list[memoryview] = []
        while len(data) >= (size := self._part_size(len(parts))):
            parts.append(data[:size])
            data = data[size:]
        self._started().send_lent(parts)
        return data

    def _started(self) -> Transfer:
        if self._transfer is None:
            store, key, options = self._store, self._key, self._options
            if options.size_hint is not None or self._size >= _LARGE_WRITE:
                options = options._replace(size_hint=max(options.size_hint or 0, self._size))
            upload = store.retrier.call(
                lambda: store.start_upload(key, options), store.uri(f"/{key}")
            )
            self._transfer = Transfer(store, key, options, upload)
        return self._transfer
