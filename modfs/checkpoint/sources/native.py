"""Checkpoints that modfs wrote."""

from __future__ import annotations

from modfs.checkpoint.format.index import Index
from modfs.checkpoint.sources.shard_files import ShardFiles
from modfs.checkpoint.sources.sharded import ShardedSource
from modfs.files.location import Location


class NativeSource(ShardedSource):
    def __init__(self, directory: Location, index: Index, verify: bool) -> None:
        self.format = f"modfs {index.format}"
        self.save_id, shards, tensors, self.skeleton = index.contents()
        self.metadata = index.metadata
        super().__init__(ShardFiles(directory), shards, tensors, verify)
