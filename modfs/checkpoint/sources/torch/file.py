"""What one call of `torch.save` wrote: a pickle, and the storages to which it refers."""

from __future__ import annotations

import functools
import io
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from modfs.checkpoint.format import diagnosis
from modfs.checkpoint.format.limits import MAX_INDEX_SIZE
from modfs.checkpoint.sources.torch.pickles import Global, count, unpickle
from modfs.checkpoint.sources.torch.ranges import Reader, Span
from modfs.checkpoint.sources.torch.records import ZIP_SIGN, ZipRecord, read_directory
from modfs.errors import DataLoss, Error, Unimplemented

SIGNS = re.compile(rb"PK\x03\x04|\x80[\x02-\x05](\x95.{8})?\x8a\x0a", re.DOTALL)
"""A zip archive, or the pickled magic number that began a file before PyTorch 1.6."""

# A compressed pickle may be this large, plus this many times the size of its file.
MAX_INFLATED_PICKLE = 4 << 20
MAX_PICKLE_RATIO = 32

_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_VERSION = 1001
_SMALL = 64 << 10
_STORAGE = re.compile(rb"(.*/)?data/[^/]+")
_PICKLE = re.compile(rb"((?:[^/]*/)*)data\.pkl")
_OTHER_ARCHIVES = {
    b"constants.pkl": "a TorchScript program; save its state_dict() instead",
    b"archive_format": "a torch.export archive; save the model's state_dict() instead",
    b"extern_modules": "a torch.package archive; save the model's state_dict() instead",
}
_ELEMENTS = {
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "BFloat16": ("bfloat16", 2),
    "Half": ("float16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("qint8", 1),
    "QInt32": ("qint32", 4),
    "QUInt8": ("quint8", 1),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}


class Storage(NamedTuple):
    """A storage, where the pickle refers to it."""

    record: ZipRecord
    dtype: str
    offset: int
    is_swapped: bool


class Saved(NamedTuple):
    value: Any
    """As `unpickle` gives it, with each `Storage` in its place."""
    size: int
    pickle_size: int
    has_crcs: bool


def read_saved(reader: Reader, span: Span, verify: bool) -> Saved:
    """Read all but the storages."""
    sign = bytes(reader.read(span.start, min(diagnosis.PREFIX_SIZE, span.stop - span.start)))
    if sign.startswith(ZIP_SIGN):
        return read_archive(reader, span, verify)
    if not SIGNS.match(sign):
        known = diagnosis.identify(sign)
        raise DataLoss(f"the file is {known or 'damaged, or not what torch.save writes'}")
    try:
        return _read_stream(reader, span)
    except Error:  # Some of the store's are ValueErrors too.
        raise
    except (EOFError, ValueError) as error:
        raise _unreadable(error) from None


def read_archive(
    reader: Reader, span: Span, verify: bool, hold: Callable[[ZipRecord], ZipRecord] | None = None
) -> Saved:
    """`hold` gives a storage's record in a form that outlives a reader of memory."""
    records = read_directory(reader, span)
    small = _read_small(reader, records, verify)
    for name in records:
        if what := _OTHER_ARCHIVES.get(name.rpartition(b"/")[2]):
            raise Unimplemented(f"this is {what}")
    folders = [match[1] for name in records if (match := _PICKLE.fullmatch(name))]
    if len(folders) != 1:
        for name in [name for name in records if name not in small][:16]:
            records[name].locate(reader)  # Its name may be what is damaged.
        many = "several" if folders else "no"
        raise Unimplemented(f"this zip archive is not a torch.save file: it has {many} data.pkl")
    folder, size = folders[0], span.stop - span.start
    pickled = records[folder + b"data.pkl"]
    if pickled.size > (limit := MAX_INFLATED_PICKLE + MAX_PICKLE_RATIO * size):
        raise DataLoss(f"the pickle inflates to {pickled.size} bytes, over the limit of {limit}")
    order = small.get(folder + b"byteorder", b"little")
    if order not in (b"little", b"big"):
        raise _unreadable("its byte order is neither little nor big")

    def find(key: str, elements: int, itemsize: int) -> ZipRecord:
        record = records.get(folder + b"data/" + key.encode())
        if record is None or record.size != elements * itemsize:
            raise DataLoss(f"the file is damaged: the storage {key!r} is missing or resized")
        return held(record) if held else record

    held = functools.cache(hold) if hold else None
    data = small.get(pickled.name) or pickled.contents(reader, verify)
    try:
        value = unpickle(io.BytesIO(data), _resolver(find, order.decode()))
    except (EOFError, ValueError) as error:
        raise _unreadable(error) from None
    return Saved(value, size, len(data), pickled.crc is not None)


def _read_small(
    reader: Reader, records: dict[bytes, ZipRecord], verify: bool
) -> dict[bytes, bytes]:
    """Check the records that describe the storages, with a request for each run of them."""
    runs: list[list[ZipRecord]] = []
    room = MAX_INFLATED_PICKLE
    for record in records.values():
        if _STORAGE.fullmatch(record.name) or max(record.size, record.end - record.header) > _SMALL:
            if not record.name.endswith(b"byteorder"):
                continue
            raise _unreadable(f"{record} is too long")
        if (room := room - record.size - 1024) < 0:
            raise Unimplemented("this zip archive is not a torch.save file: it holds other files")
        if not runs or runs[-1][-1].end != record.header:
            runs.append([])
        runs[-1].append(record)
    contents: dict[bytes, bytes] = {}
    for run in reversed(runs):  # The last may have come with the directory.
        reader.hold(run[0].header, run[-1].end)
        contents |= {record.name: record.contents(reader, verify) for record in run}
    return contents


def _read_stream(reader: Reader, span: Span) -> Saved:
    """Read the older format: five pickles, and then each storage after its count of elements."""
    records: dict[str, ZipRecord] = {}

    def find(key: str, elements: int, itemsize: int) -> ZipRecord:
        size, header = elements * itemsize, elements.to_bytes(8, "little")
        return records.setdefault(key, ZipRecord(span.file, 0, 0, size, size, name=header))

    size, length = span.stop - span.start, _SMALL
    while True:  # Only reading the pickles tells where they end.
        stream = io.BytesIO(reader.read(span.start, min(length, size)))
        try:
            if (unpickle(stream), unpickle(stream)) != (_MAGIC, _OLD_VERSION):
                raise ValueError("its magic number or version is wrong")
            _, value, keys = (unpickle(stream, _resolver(find, "little")) for _ in range(3))
            break
        except EOFError:
            if length >= size:
                raise
            if length >= MAX_INDEX_SIZE:
                raise DataLoss(f"the pickle is over the limit of {MAX_INDEX_SIZE} bytes") from None
            length *= 4
    is_list = type(keys) is list and all(type(key) is str for key in keys)
    if not is_list or len(keys) != len(records) or set(keys) != set(records):
        raise ValueError("its storages are not those of its pickle")
    at = span.start + stream.tell()
    for record in map(records.__getitem__, keys):
        record.header = at
        record.end = at = at + len(record.name) + record.size
    if at > span.stop:
        raise ValueError(f"it has {size} of {at - span.start} bytes")
    return Saved(value, size, stream.tell(), has_crcs=False)


def _resolver(find: Callable[[str, int, int], ZipRecord], order: str) -> Callable[[Any], Any]:
    def resolve(identity: Any) -> Any:
        match identity:
            case ("module", cls, _, _):  # The older format keeps a module's source beside it.
                return cls
            case ("storage", Global(name=name), str(key), _, elements, *rest) if len(key) < 256:
                kind = name.rpartition(".")[2].removesuffix("Storage")
                dtype, itemsize = _ELEMENTS[kind]
                # Before PyTorch 0.4, a storage could be a part of another.
                skipped = count(rest[0][1]) if rest and rest[0] is not None else 0
                record = find(key, count(elements), itemsize)
                return Storage(record, dtype, skipped * itemsize, order != sys.byteorder)
        raise ValueError("it refers to what is no storage")

    return resolve


def _unreadable(reason: object) -> DataLoss:
    return DataLoss(f"the file is damaged, cut short or only partly downloaded: {reason}")
