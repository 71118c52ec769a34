"""One array in a `.npy` file, or a dict of them in a `.npz`."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from modfs.checkpoint.format.limits import MAX_TENSORS
from modfs.checkpoint.sources.decoded.compression import inflate
from modfs.checkpoint.sources.decoded.extents import Extent
from modfs.checkpoint.sources.decoded.runs import Run, plain, runs_of
from modfs.checkpoint.sources.decoded.source import SKIPPED, DecodedSource
from modfs.checkpoint.sources.formats import Format, Root
from modfs.checkpoint.sources.numpy.header import MAGIC, Header, read_header
from modfs.checkpoint.sources.torch.ranges import Reader, Span
from modfs.checkpoint.sources.torch.records import ZipRecord, read_directory
from modfs.dtypes import DTYPES
from modfs.errors import Unimplemented
from modfs.threads import map_in_threads

_GLANCE = 512
_SMALL = 64 << 10
_ZIP_OF_ARRAYS = re.compile(rb"(?s)PK\x03\x04.{22}(..)..")


class _NumPySource(DecodedSource):
    def _glance(self, extent: Extent) -> Iterator[bytes]:
        """Yield a range in blocks so small that reading a header fetches little else."""
        for at in range(0, extent.size, _GLANCE):
            yield self._files.read(extent.within(at, at + _GLANCE))


class NpySource(_NumPySource):
    format = "npy"
    unchecked = "the header and the values, for which .npy files keep no checksums"

    def _outline(self, name: str) -> Any:
        files, whole = self._files, self._files.whole(name)
        with files.parsing(name, "NumPy's .npy"):
            header = read_header(self._glance(whole))
            if isinstance(header, str):
                raise Unimplemented(f"the .npy file holds only {header}")
            values = Extent(name, header.size, header.spec.nbytes)
            files.require(values)
            if (rest := whole.within(values.start + values.size, whole.size)).size:
                if files.read(rest.within(0, len(MAGIC))) != MAGIC:
                    raise ValueError(f"{rest.size} bytes follow the array")
                raise Unimplemented("the .npy file holds several arrays, one after another")
        decode = plain(files, [values], DTYPES[header.spec.dtype], header.swaps)
        return self.add_whole(header.spec, decode, header.is_column_major)


class NpzSource(_NumPySource):
    format = "npz"

    def _outline(self, name: str) -> Any:
        files = self._files
        with files.parsing(name, "NumPy's .npz"), files.open(name) as file:
            archive = Span(name, 0, files.whole(name).size)
            files.refuse_if_known(name)
            records = read_directory(Reader(file), archive)
            files.check_limit(name, len(records), MAX_TENSORS, "entries")
            members = {
                member.decode(errors="surrogateescape"): record
                for member, record in records.items()
                if not member.endswith(b"/")
            }
            found = map_in_threads(
                lambda member: self._member(member, members[member]), members, self._threads
            )
        if self.skipped:
            self.unchecked = "the entries that are skipped"
        return {
            member.removesuffix(".npy"): tensor
            for member, tensor in zip(members, found, strict=True)
            if tensor is not SKIPPED
        }

    def _member(self, member: str, record: ZipRecord) -> Any:
        with self._files.open(record.file) as file:
            extent = Extent(record.file, record.locate(Reader(file)), record.packed)
        if not member.endswith(".npy") or member.startswith("__MACOSX/"):
            return self.skip(member, "a file that is no array")
        contents = partial(self._contents, record, extent)
        try:
            header = read_header(_unpacked(record, self._glance(extent)))
        except Unimplemented as error:
            header = str(error)
        # Damage can make a header tell of what is not there, and no later read would find out.
        if not isinstance(header, Header) or not header.spec.nbytes:
            for _ in contents() if record.size <= _SMALL else ():
                pass
        if not isinstance(header, Header):
            return self.skip(member.removesuffix(".npy"), header)
        if header.size + header.spec.nbytes != record.size:
            raise ValueError(f"{record} has {record.size} bytes, which its header does not explain")

        def decode(start: int, stop: int) -> Iterator[Run]:
            values = _after(header.size, contents())
            return runs_of(values, DTYPES[header.spec.dtype], 0, header.swaps)

        return self.add_whole(header.spec, decode, header.is_column_major)

    def _contents(self, record: ZipRecord, extent: Extent) -> Iterator[bytes]:
        """Yield all of an entry, and compare it with its size and its CRC."""
        size = crc = 0
        with self._files.parsing(record.file, "NumPy's .npz"):
            for block in _unpacked(record, self._files.blocks(extent)):
                if (size := size + len(block)) > record.size:
                    break
                crc = zlib.crc32(block, crc) if self._verify else 0
                yield block
        if size != record.size:
            raise self._files.damage(record.file, f"{record} is not of the size that it claims")
        if self._verify and crc != (record.crc or 0):
            raise self._files.damage(record.file, f"{record} fails its checksum")


def _unpacked(record: ZipRecord, blocks: Iterator[bytes]) -> Iterator[bytes]:
    return blocks if record.is_stored else inflate(blocks, -zlib.MAX_WBITS)


def _after(size: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        yield block[size:]
        size = max(0, size - len(block))


def _is_npz(root: Root) -> bool:
    """Whether this is a zip whose first entry is an array, or else is named as if it were."""
    if match := _ZIP_OF_ARRAYS.match(root.head):
        first = root.head[match.end() :][: int.from_bytes(match[1], "little")]
        if first.endswith((b".npy", b"/data.pkl")):
            return first.endswith(b".npy")
    return root.ends_in(".npz")


def _open(root: Root, verify: bool) -> DecodedSource:
    return (NpzSource if _is_npz(root) and not root.head.startswith(MAGIC) else NpySource)(
        root, verify
    )


NUMPY = Format(
    recognizes=lambda root: root.ends_in(".npy") or root.head.startswith(MAGIC) or _is_npz(root),
    open=_open,
    # A lone .npy in a directory is more often a mean or a vocabulary than a model.
    offers=lambda folder: folder.ending_in(".npz"),
)
