"""The things that can be loaded, behind one interface."""

from modfs.checkpoint.sources.base import Source, Target
from modfs.checkpoint.sources.discovery import with_source

__all__ = ["Source", "Target", "with_source"]
