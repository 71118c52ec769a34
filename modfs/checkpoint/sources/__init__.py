"""The things that can be loaded, behind one interface."""

from modfs.checkpoint.sources.base import ReadTarget, Source, whole_targets
from modfs.checkpoint.sources.discovery import with_source

__all__ = ["ReadTarget", "Source", "whole_targets", "with_source"]
