"""One file that `torch.save` wrote: loading it without running code, and checking its CRCs."""

from __future__ import annotations

import io
import pickle
import re
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from modfs.checkpoint.format.tensors import CHUNK_SIZE
from modfs.errors import DataLoss, Error, InvalidArgument, Unimplemented
from modfs.files.location import Location
from modfs.files.streams import RawReader

if TYPE_CHECKING:
    import torch
    from _typeshed import WriteableBuffer

ZIP_SIGN = b"PK\x03\x04"
SIGNS = re.compile(rb"PK\x03\x04|\x80[\x02-\x05](\x95.{8})?\x8a\x0a", re.DOTALL)
"""A zip archive, or the pickled magic number that began a file before PyTorch 1.6."""

_STORAGE = re.compile(r"[^/]*/data/[^/]+")


class _Reader(RawReader):
    """Remembers the store's failure, which PyTorch and zipfile would report as damage."""

    failure: Error | None = None

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            return super().readinto(buffer)
        except Error as error:
            self.failure = error
            raise


class TorchFile:
    def __init__(self, location: Location, verify: bool) -> None:
        self._location = location
        self._verify = verify
        self._raw = _Reader(location)
        self._file = io.BufferedReader(self._raw)
        self._lock = threading.Lock()
        self._unmatched: Counter[tuple[int, int]] = Counter()
        self._checked: set[tuple[int, int]] = set()
        self._is_all_checked = False
        self.size = self._file.seek(0, io.SEEK_END)
        self.has_crcs = False

    def close(self) -> None:
        self._file.close()

    def load(self) -> Any:
        """Return what was saved. The tensors of a local file are mapped, and not yet read."""
        try:
            import torch
        except ImportError as error:
            raise Unimplemented(
                f"reading a torch.save file needs PyTorch ({error}); `pip install torch`",
                self._location.uri,
            ) from None
        with self._explaining("the file is damaged, cut short or only partly downloaded"):
            self._file.seek(0)
            is_mappable = self._file.read(len(ZIP_SIGN)) == ZIP_SIGN and self._survey()
            self._file.seek(0)
            # PyTorch maps only what it opens itself, by a path.
            if is_mappable and self._location.mount.key[0] == "file":
                return torch.load(self._location.path, "cpu", weights_only=True, mmap=True)
            return torch.load(self._file, "cpu", weights_only=True, mmap=False)

    def check(self, name: str, tensor: torch.Tensor) -> None:
        """Compare the storage behind a tensor with the archive's CRCs, which PyTorch ignores."""
        import torch

        storage = tensor.untyped_storage()
        identity = storage.data_ptr(), storage.nbytes()
        if not (self._verify and self.has_crcs and storage.nbytes()) or identity in self._checked:
            return
        crc = zlib.crc32(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)
        with self._lock:
            if identity in self._checked or self._is_all_checked:
                return
            # PyTorch does not say which record a storage came from, so any unclaimed one will do.
            # That spares reading twice, unless it is damaged or was converted as it loaded.
            if self._unmatched[storage.nbytes(), crc]:
                self._unmatched[storage.nbytes(), crc] -= 1
            else:
                with self._explaining(f"the tensor {name!r} fails its checksum"):
                    archive = zipfile.ZipFile(self._file)
                    _read_through(archive, archive.infolist())
                self._is_all_checked = True
            self._checked.add(identity)

    def _survey(self) -> bool:
        """Check all of the archive but the storages, and return whether those can be mapped."""
        archive = zipfile.ZipFile(self._file)
        records = archive.infolist()
        names = {record.filename.partition("/")[2] for record in records}
        if "constants.pkl" in names:
            raise Unimplemented("this is a TorchScript program; save its state_dict() instead")
        if "data.pkl" not in names:
            raise InvalidArgument("this zip archive is not a torch.save file: it has no data.pkl")
        self.has_crcs = any(record.CRC for record in records)  # Saving can leave them out.
        storages = {record for record in records if _STORAGE.fullmatch(record.filename)}
        self._unmatched.update((record.file_size, record.CRC) for record in storages)
        if self._verify and self.has_crcs:
            _read_through(archive, [record for record in records if record not in storages])
        return all(record.compress_type == zipfile.ZIP_STORED for record in storages)

    @contextmanager
    def _explaining(self, damage: str) -> Iterator[None]:
        uri = self._location.uri
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # An unpickler can raise anything.
            if self._raw.failure:
                raise self._raw.failure from None
            if isinstance(error, Unimplemented | InvalidArgument):
                error.uri = uri
                raise
            if isinstance(error, pickle.UnpicklingError):
                needed = re.search(r"GLOBAL (\S+)", str(error))
                # A name that the end of the file cuts short looks like a forbidden one.
                if self.has_crcs or (needed and self._file.tell() < self.size):
                    what = needed[1][:120] if needed else "more than weights_only=True allows"
                    raise Unimplemented(
                        f"loading this file could run arbitrary code, since it needs {what}; save "
                        "a state_dict() instead, or allow a class that you trust with "
                        "torch.serialization.add_safe_globals",
                        uri,
                    ) from error
                raise DataLoss(f"{damage}, or needs more than weights_only=True", uri) from error
            raise DataLoss(f"{damage} ({type(error).__name__}: {error!s:.120})", uri) from error


def _read_through(archive: zipfile.ZipFile, records: list[zipfile.ZipInfo]) -> None:
    """zipfile compares a record with its CRC on reaching the end."""
    for record in records:
        with archive.open(record) as file:
            while file.read(CHUNK_SIZE):
                pass
