"""The `modfs` command."""

from modfs.cli.app import main

__all__ = ["main"]
