"""Writing a share whose still shards are cloned, and proving that each clone holds the state.

XXH3 only filters: arrays that differ in two words can be made to share its value.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import chain

import xxhash

from modfs.checkpoint.format.index import WrittenShard
from modfs.checkpoint.format.tensors import CHUNK_SIZE, OutgoingPiece, stream
from modfs.checkpoint.saving.plan import Donor
from modfs.checkpoint.saving.shards import Share, chunks_of, header_of, side_by_side, write_shard
from modfs.errors import DataLoss, Error, NotFound
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.files.tuning import is_remote, local_threads

_log = logging.getLogger("modfs.checkpoint")


def write_with_clones(
    directory: Location,
    share: Share,
    still: Sequence[Donor | None],
    threads: int,
    meter: Meter,
    doubts: list[str],
) -> list[WrittenShard]:
    """Write a share, whose last shards are `still`. `doubts` gets the donors that seem damaged."""
    donors = dict(zip(list(share)[-len(still) :], still, strict=True))
    cores = threading.Semaphore(local_threads())

    def write(name: str, advance: Callable[[int], None]) -> WrittenShard:
        if name not in donors:
            return write_shard(directory.child(name), share[name], advance)
        with cores:  # Or hashing on every thread would starve those that have bytes to send.
            shard, donor = _StillShard(directory.child(name), share[name], doubts), donors[name]
        if donor and (cloned := shard.clone(donor)):
            advance(cloned.shard.size - cloned.shard.header_size)
            return cloned
        return shard.write(advance)

    # A link keeps its old date, so it waits for a fresh file that shows `gc` that the save lives.
    later = [] if is_remote(directory) else [name for name in donors if donors[name]]
    first = [name for name in share if name not in later]
    return [each for names in (first, later) for each in side_by_side(write, names, threads, meter)]


class _StillShard:
    def __init__(
        self, location: Location, pieces: Sequence[OutgoingPiece], doubts: list[str]
    ) -> None:
        self._location, self._pieces, self._doubts = location, pieces, doubts
        self._header = header_of(pieces)
        # With this, a later save can prove a clone without fetching it.
        self._blake3 = self._hash() if is_remote(location) else None

    def write(self, advance: Callable[[int], None]) -> WrittenShard:
        written = write_shard(self._location, self._pieces, advance)
        shard = written.shard._replace(
            origin=self._location.name, blake3=self._blake3, store_checksum=self._store_checksum()
        )
        return written._replace(shard=shard)

    def clone(self, donor: Donor) -> WrittenShard | None:
        """Return None if the shard must be written after all."""
        location, known, path = self._location, donor.shard, f"{donor.folder}/{donor.shard.name}"
        has_same_hash = not (known.blake3 and self._blake3) or known.blake3 == self._blake3
        if not has_same_hash or known.header_digest != xxhash.xxh3_64_digest(self._header):
            return None
        try:
            location.clone_from(location.parent.parent.child(path))
            checksum = self._store_checksum()
            is_vouched_for = known.blake3 and checksum and checksum == known.store_checksum
            if is_vouched_for or self._equals_memory():
                shard = known._replace(
                    name=location.name, blake3=self._blake3, store_checksum=checksum
                )
                return WrittenShard(shard, self._pieces, donor.digests)
            self._doubts.append(path)
        except (DataLoss, NotFound):
            self._doubts.append(path)
        except Error as error:
            _log.info("%s could not be cloned, and is written: %s", location.uri, error)
        with suppress(Error):  # A link to a read-only file could not be written over.
            location.delete_file()
        return None

    def _hash(self) -> str:
        from blake3 import blake3

        hasher = blake3(self._header)
        for run in stream(self._pieces):
            hasher.update(run)
        return hasher.hexdigest()

    def _store_checksum(self) -> str | None:
        checksum = self._location.stat().checksum if self._blake3 else None
        return ":".join(checksum) if checksum else None

    def _equals_memory(self) -> bool:
        buffer, offset = bytearray(max(CHUNK_SIZE, len(self._header))), 0
        with closing(self._location.open_read()) as file:
            for chunk in chain([self._header], chunks_of(self._pieces)):
                offset += file.read_into(offset, memoryview(buffer)[: len(chunk)])
                if not buffer.startswith(chunk):
                    return False
            return offset == file.stat.size
