"""Copying a file in parts, each of which is read by the thread that sends it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from modfs.abi import RandomAccessFile
from modfs.object_store.ranges import FileRange, deletion_as_change, read_exactly
from modfs.object_store.reader import Reader
from modfs.object_store.uploading import Transfer


def send_file(
    transfer: Transfer,
    reader: RandomAccessFile,
    next_size: Callable[[], int],
    progress: Callable[[int], None],
    uri: str,
) -> None:
    """Send as many bytes as the file had on opening, and report each part once it has arrived."""
    # An object is not worth fetching twice, as a `FileRange` may be, to be summed and then sent.
    range_size = None if isinstance(reader, Reader) else transfer.range_size
    offset, total = 0, reader.stat.size
    on_their_way: dict[int, int] = {}
    while offset < total or on_their_way:
        if offset == total:
            transfer.wait_for_one()
        else:
            size = on_their_way[transfer.count] = min(range_size or next_size(), total - offset)
            if range_size:
                transfer.send_range(FileRange(reader, offset, size, uri))
            else:
                transfer.send_filled(size, partial(_fill, reader, offset, uri))
            offset += size
        for number in [each for each in on_their_way if not transfer.is_sending(each)]:
            progress(on_their_way.pop(number))


def _fill(
    reader: RandomAccessFile, offset: int, uri: str, part: memoryview, cancelled: threading.Event
) -> None:
    if not isinstance(reader, Reader):
        return read_exactly(reader, offset, part, uri)
    with deletion_as_change(uri):
        return reader.fetch(offset, part, cancelled)
