"""The things that can be loaded, behind one interface."""

from modfs.checkpoint.sources.base import ReadTarget, Source
from modfs.checkpoint.sources.discovery import with_source

__all__ = ["ReadTarget", "Source", "with_source"]
