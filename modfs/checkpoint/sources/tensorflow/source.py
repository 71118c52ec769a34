"""TensorFlow's checkpoints, read without TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import google_crc32c
import numpy as np

from modfs.checkpoint.format import boxes, diagnosis
from modfs.checkpoint.format.index import Shard
from modfs.checkpoint.format.tensors import Piece, StoredTensor, bytes_of
from modfs.checkpoint.sources.base import ReadTarget
from modfs.checkpoint.sources.shard_files import ShardFiles, explain_size
from modfs.checkpoint.sources.sharded import ShardedSource
from modfs.checkpoint.sources.tensorflow.index import BundleIndex
from modfs.checkpoint.sources.tensorflow.leveldb import mask
from modfs.dtypes import Array
from modfs.errors import DataLoss, Unimplemented
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.threads import map_in_threads

INDEX_SUFFIX = ".index"


class TensorFlowSource(ShardedSource):
    """One CRC32C covers a whole variable or slice, so it is checked apart from the ranged reads."""

    format = "tensorflow"

    def __init__(self, directory: Location, name: str, data: bytes, verify: bool) -> None:
        uri = directory.child(name).uri
        try:
            index = BundleIndex(data, verify=verify)
        except (DataLoss, Unimplemented) as error:
            error.uri = uri
            raise
        except ValueError as error:
            what = diagnosis.identify(data) or f"damaged, or not TensorFlow's: {error}"
            raise DataLoss(f"the index is {what}", uri) from None
        sizes = [0] * len(index.suffixes)
        for piece in index.crcs:
            sizes[piece.shard] = max(sizes[piece.shard], piece.start + piece.nbytes)
        shards = [
            Shard(name[: -len(INDEX_SUFFIX)] + suffix, size, 0, None)
            for suffix, size in zip(index.suffixes, sizes, strict=True)
        ]
        super().__init__(ShardFiles(directory), shards, index.tensors, verify)
        self.skeleton = {tensor.name: tensor for tensor in index.tensors}
        self.skipped = index.skipped
        if index.skipped:
            self.unchecked = "the entries that are skipped"
        self._crcs = index.crcs

    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        # A file may go on past its last tensor, with padding or skipped entries.
        for tensor in tensors:
            for piece in tensor.pieces:
                shard = self._shards[piece.shard]
                with self._files.open(shard.name) as file:
                    if piece.start + piece.nbytes > file.stat.size:
                        reason = f"{explain_size(file, shard.size)}; {tensor.name!r} is lost"
                        raise self._files.damage(shard.name, reason)
                    self.files[shard.name] = file.stat.size

    def read(self, targets: Iterable[ReadTarget], meter: Meter) -> None:
        targets = list(targets)
        super().read([target for target in targets if target.out is not None], meter)

        def check(target: ReadTarget) -> None:
            tensor, out, _ = target
            if out is not None and out.shape == tensor.spec.shape:
                self._check_array(tensor, out)
            else:
                self._check_stored(tensor)
            if out is None:
                meter.advance(tensor.spec.nbytes)

        map_in_threads(check, targets, self._threads)

    def stream(self, tensors: Sequence[StoredTensor]) -> Iterator[memoryview]:
        chunks = super().stream(tensors)
        for tensor in tensors:
            is_sliced = tensor.pieces[0].box is not None
            if is_sliced:
                self._check_stored(tensor)
            crc, left = 0, tensor.spec.nbytes
            while left:
                chunk = next(chunks)
                left -= len(chunk)
                if not is_sliced:
                    crc = google_crc32c.extend(crc, np.frombuffer(chunk, np.uint8))
                    if not left:
                        self._compare(tensor, tensor.pieces[0], crc)
                yield chunk

    def map(self, tensors: Sequence[StoredTensor], meter: Meter) -> dict[StoredTensor, Array]:
        arrays = super().map(tensors, meter)
        for tensor, array in arrays.items():
            self._check_array(tensor, array)
        return arrays

    def _check_array(self, tensor: StoredTensor, array: Array) -> None:
        for piece in tensor.pieces if self._verify else ():
            part = boxes.part(array, piece.box) if piece.box else array
            self._compare(tensor, piece, google_crc32c.extend(0, bytes_of(part)))

    def _check_stored(self, tensor: StoredTensor) -> None:
        for piece in tensor.pieces if self._verify else ():
            scratch = np.empty(min(piece.nbytes, self._sizes.gathered), np.uint8)
            crc = 0
            with self._files.open(self._shards[piece.shard].name) as file:
                for at in range(0, piece.nbytes, self._sizes.gathered):
                    count = file.read_into(piece.start + at, scratch.data[: piece.nbytes - at])
                    crc = google_crc32c.extend(crc, scratch[:count])
            self._compare(tensor, piece, crc)

    def _compare(self, tensor: StoredTensor, piece: Piece, crc: int) -> None:
        if self._verify and mask(crc) != self._crcs[piece]:
            name = self._shards[piece.shard].name
            raise self._files.damage(name, f"the tensor {tensor.name!r} fails its checksum")
