"""The other forms of a distributed checkpoint's chunks: compressed, or kept as safetensors."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from modfs.checkpoint.format.limits import MAX_HEADER_SIZE
from modfs.checkpoint.format.names import RESERVED
from modfs.checkpoint.format.tensors import Box
from modfs.checkpoint.sources.decoded.compression import unzstd
from modfs.checkpoint.sources.torch.file import Saved, read_archive
from modfs.checkpoint.sources.torch.ranges import BLOCK_SIZE, Reader, Span
from modfs.checkpoint.sources.torch.records import ZipRecord
from modfs.dtypes import CODES
from modfs.errors import DataLoss, Error

_OFFSETS = "DCP_SHARDING_INFO"


def read_compressed(reader: Reader, span: Span, limit: int, verify: bool) -> Saved:
    """Read an archive that is one Zstandard stream. Its storages stay in memory."""
    blocks = (
        bytes(reader.read(at, min(BLOCK_SIZE, span.stop - at)))
        for at in range(span.start, span.stop, BLOCK_SIZE)
    )
    archive = bytearray()
    try:
        for data in unzstd(blocks):
            archive += data
            if len(archive) > limit:
                raise DataLoss(f"an entry decompresses to over the limit of {limit} bytes")
    except Error:  # Some of the store's are ValueErrors too.
        raise
    except ValueError as error:
        raise DataLoss(f"the file is damaged: an entry cannot be decompressed: {error}") from None
    inner = _MemoryReader(memoryview(archive))

    def hold(record: ZipRecord) -> ZipRecord:
        if not record.is_stored:
            raise DataLoss(f"the file is damaged: {record} is compressed twice")
        data = inner.read(record.locate(inner), record.size)
        if verify:  # Here a second read can still fetch the stream anew.
            record.check(data)
        return _HeldRecord(span.file, 0, 0, record.size, record.size, data=data)

    return read_archive(inner, Span(span.file, 0, len(archive)), verify, hold)


class _MemoryReader(Reader):
    def __init__(self, data: memoryview) -> None:
        self._start, self._held, self.size = 0, data, len(data)


@dataclass(eq=False, slots=True)
class _HeldRecord(ZipRecord):
    data: bytes | memoryview = b""

    @property
    def is_stored(self) -> bool:
        return False

    def blocks(self, reader: Reader) -> Iterator[memoryview]:
        data = memoryview(self.data)
        return (data[at : at + BLOCK_SIZE] for at in range(0, self.size, BLOCK_SIZE))


class SafetensorsPart:
    """The safetensors file that follows the plain values in one rank's file."""

    def __init__(self, span: Span, reader: Reader) -> None:
        length = int.from_bytes(reader.read(span.start, 8), "little")
        if length > MAX_HEADER_SIZE:
            raise DataLoss(f"a header claims {length} bytes, over the limit of {MAX_HEADER_SIZE}")
        text = bytes(reader.read(span.start + 8, length))
        self._file, self._start, self._size = span.file, span.start + 8 + length, reader.size
        try:
            self._header: Any = json.loads(text)
            self._saved: Any = json.loads(self._header.pop(RESERVED)[_OFFSETS])
            ranges = sorted(entry["data_offsets"] for entry in self._header.values())
            starts, stops = zip(*ranges, strict=True)
            if (*starts, self._size - self._start) != (0, *stops):
                raise ValueError("its tensors do not fill the file")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise DataLoss(f"the file is damaged or cut short: {error!r:.120}") from None

    def find(self, name: str, dtype: str, box: Box, size: int) -> ZipRecord | None:
        """Return where a chunk's bytes lie, if the header describes it alike."""
        try:
            entry, offsets = self._header[name], self._saved[name]["saved_offsets"]
            start, stop = entry["data_offsets"]
            found = entry["dtype"], entry["shape"], offsets, stop - start
        except (LookupError, TypeError):
            return None
        if found != (CODES.get(dtype), list(box.shape), list(box.offsets), size):
            return None
        if type(start) is not int or not 0 <= start <= self._size - self._start - size:
            return None
        return ZipRecord(self._file, self._start + start, self._start + start + size, size, size)
