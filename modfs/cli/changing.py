"""`rm` and `mkdir`."""

from __future__ import annotations

import os
from collections import defaultdict

import click

import modfs
from modfs import uri as uris
from modfs.cli.common import URI, Command
from modfs.cli.operands import (
    Failures,
    Operand,
    ancestors,
    expand,
    is_root,
    last_name,
    no_glob_option,
    outermost,
    root_of,
)
from modfs.errors import InvalidArgument, IsADirectory, NotFound
from modfs.files.copying.order import is_index
from modfs.files.location import Location, locate
from modfs.threads import map_in_threads

_HINT = "--no-preserve-root allows that"


@click.command(cls=Command)
@click.argument("words", metavar="URI...", nargs=-1, required=True, type=URI)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Delete directories and all in them.")
@click.option("-f", "--force", is_flag=True, help="Say nothing of what is missing.")
@click.option("--no-preserve-root", is_flag=True, help="Allow emptying a filesystem or bucket.")
@no_glob_option
def rm(
    words: tuple[str, ...], recursive: bool, force: bool, no_preserve_root: bool, no_glob: bool
) -> None:
    """Delete files and directories.

    \b
    Examples:
      modfs rm 'gs://bucket/logs/*.tmp'
      modfs rm -r gs://bucket/run
    """
    failures = Failures()
    operands = expand(words, no_glob, failures, missing_ok=force)
    if not no_preserve_root:
        _preserve_roots(operands, recursive)

    def delete(operand: Operand) -> None:
        location = operand.location
        with failures.reported():
            try:
                if last_name(location.uri) in (".", "..") and not is_root(location):
                    raise InvalidArgument(
                        "name the directory itself, not '.' or '..'", location.uri
                    )
                if location.uri.endswith("/"):
                    operand.stat()
                (location.delete_tree if recursive else location.delete_file)()
            except IsADirectory:
                raise IsADirectory("is a directory; -r deletes those", location.uri) from None
            except NotFound:
                if not force:
                    raise

    operands = outermost(operands) if recursive else operands
    operands = list({operand.location.uri: operand for operand in operands}.values())
    threads = max((operand.location.fs.concurrency for operand in operands), default=1)
    for indexes in (True, False):  # So that no index is left naming a file that is gone.
        batch = [operand for operand in operands if is_index(operand.location.name) == indexes]
        map_in_threads(delete, batch, threads)
    failures.exit()


@click.command(cls=Command)
@click.argument("words", metavar="URI...", nargs=-1, required=True, type=URI)
@click.option("-p", "--parents", is_flag=True, help="Make parents too, and accept what exists.")
def mkdir(words: tuple[str, ...], parents: bool) -> None:
    """Make directories.

    \b
    Example:
      modfs mkdir -p gs://bucket/runs/first
    """
    failures = Failures()
    for word in words:
        with failures.reported():
            (modfs.makedirs if parents else modfs.mkdir)(word)
    failures.exit()


def _preserve_roots(operands: list[Operand], recursive: bool) -> None:
    """Refuse the whole command if it names a root, or sweeps up everything in one."""
    swept: dict[tuple[str, str], list[Location]] = defaultdict(list)
    roots = {top for top in {o.searched for o in operands} if top and is_root(locate(top))}
    for location, searched in operands:
        if recursive and is_root(location):
            raise InvalidArgument(f"this would delete a whole root; {_HINT}", location.uri)
        # The shell expands a local pattern itself, so any local name may have come from one.
        if searched in roots or _is_local(location):
            swept[location.mount.key].append(location)
    for locations in swept.values():
        root = root_of(locations[0])
        paths = set(map(_true_path, locations))
        parents = {parent for path in paths for parent in ancestors(path)}
        if _is_covered(root, paths, parents):
            raise InvalidArgument(f"this would delete everything in a root; {_HINT}", root.uri)


def _is_local(location: Location) -> bool:
    return location.mount.key[0] == uris.LOCAL_SCHEME


def _true_path(location: Location) -> str:
    if _is_local(location):
        directory, name = os.path.split(location.path.rstrip("/"))
        return uris.clean(f"{os.path.realpath(directory)}/{name}")
    return uris.clean(location.path)


def _is_covered(top: Location, paths: set[str], parents: set[str]) -> bool:
    """Whether deleting `paths`, which lie below `parents`, leaves nothing in a directory."""
    pending = [top]
    while pending:
        directory = pending.pop()
        try:
            entries = directory.list_dir()
        except modfs.errors.PermissionDenied:
            return False
        if _is_local(directory) and directory.path == "/":  # The shell's * skips hidden names.
            entries = [entry for entry in entries if not entry.name.startswith(".")]
        spared = [e for e in entries if uris.join(directory.path, e.name) not in paths]
        if not all(e.is_dir and uris.join(directory.path, e.name) in parents for e in spared):
            return False
        pending += [directory.child(entry.name) for entry in spared]
    return True
