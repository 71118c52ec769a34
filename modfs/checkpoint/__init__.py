"""Checkpoints: trees of arrays and plain values, saved atomically and verified on loading."""

from modfs.checkpoint.asynchronous import save_async
from modfs.checkpoint.converting import convert
from modfs.checkpoint.garbage import gc
from modfs.checkpoint.hosts import Host
from modfs.checkpoint.kinds import ArrayKind
from modfs.checkpoint.loading import Summary, TensorInfo, Verification, inspect, load, verify
from modfs.checkpoint.manager import Manager
from modfs.checkpoint.per_rank import PerRank
from modfs.checkpoint.restoring import restore
from modfs.checkpoint.saving import save

__all__ = [
    "ArrayKind",
    "Host",
    "Manager",
    "PerRank",
    "Summary",
    "TensorInfo",
    "Verification",
    "convert",
    "gc",
    "inspect",
    "load",
    "restore",
    "save",
    "save_async",
    "verify",
]
