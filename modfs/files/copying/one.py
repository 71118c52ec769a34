"""Copying and renaming one file."""

from __future__ import annotations

from collections.abc import Callable

from modfs.abi import Capability, FileStat, WriteMode, WriteOptions
from modfs.errors import Error, InvalidArgument, IsADirectory
from modfs.files.content import prepare_write
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.uri import URILike


def copy(
    src: URILike,
    dst: URILike,
    *,
    parents: bool = False,
    durable: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copy one file between any two schemes. The copy keeps neither mode nor mtime.

    `dst` names the new file, not a directory to put it in. `progress` is called with the bytes done
    and the bytes in all.
    """
    source, target = locate(src), locate(dst)
    stat = stat_file(source)
    if not is_same(source, stat, target):
        prepare_write(target, Capability.WRITE, parents, durable)
        with Meter(progress, stat.size) as meter:
            copy_file(source, target, stat.size, durable, meter.advance)


def rename(src: URILike, dst: URILike, *, parents: bool = False, durable: bool = False) -> None:
    """Give one file a new name in the same filesystem, replacing any file there."""
    source, target = locate(src), locate(dst)
    if is_same(source, stat_file(source), target):
        return
    if source.mount.key != target.mount.key:
        raise InvalidArgument(
            f"cannot rename to {target.uri}, which is another filesystem; use modfs.move",
            source.uri,
        )
    prepare_write(target, Capability.WRITE, parents, durable)
    rename_with(target.fs.rename, source, target, durable)


def stat_file(location: Location) -> FileStat:
    stat = location.stat()
    if stat.is_dir:
        raise IsADirectory("is a directory; copytree and move take those", location.uri)
    return stat


def is_same(source: Location, stat: FileStat, target: Location) -> bool:
    """Whether `target` is `source`, whose stat is given, by any spelling, link or scheme."""
    if (source.mount.key, source.path) == (target.mount.key, target.path):
        return True
    if stat.identity is None:
        return False
    other = target.stat_if_any()
    return other is not None and other.identity == stat.identity


def copy_file(
    source: Location, target: Location, size: int, durable: bool, advance: Callable[[int], None]
) -> None:
    options = WriteOptions(WriteMode.REPLACE, durable, size)
    try:
        target.change(target.fs.copy_from, source.fs, source.path, target.path, options, advance)
    except Error as error:
        source.claim(error)
        raise


def rename_with(
    method: Callable[[str, str, bool], None], source: Location, target: Location, durable: bool
) -> None:
    """Call a plugin's `rename` or `rename_dir`, which changes both locations."""
    try:
        target.change(method, source.path, target.path, durable)
    except Error as error:
        source.claim(error)
        raise
    finally:
        source.forget()
