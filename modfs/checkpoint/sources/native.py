"""Checkpoints that modfs wrote."""

from __future__ import annotations

from modfs.checkpoint.format.index import FORMAT, Index
from modfs.checkpoint.sources.shard_files import ShardFiles
from modfs.checkpoint.sources.sharded import ShardedSource
from modfs.files.location import Location


class NativeSource(ShardedSource):
    format = f"modfs {FORMAT}"

    def __init__(self, directory: Location, index: Index, verify: bool) -> None:
        self.save_id, shards, tensors, self.skeleton = index.contents()
        super().__init__(ShardFiles(directory), shards, tensors, verify)
