"""Copying and renaming one file."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from modfs.abi import Capability, Entry, FileStat, WriteMode, WriteOptions
from modfs.errors import Changed, Error, InvalidArgument, IsADirectory, NotADirectory, NotFound
from modfs.files import conditional
from modfs.files.content import prepare_write
from modfs.files.copying.order import is_ours, is_weights
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import is_remote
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

    After a failure, `dst` is as it was or is the whole new file. If both names are one file,
    nothing changes. Nothing is verified, so this can salvage the files of a damaged checkpoint.

    Args:
        src: The file to copy.
        dst: The name of the copy, not a directory to put it in. A file there is replaced.
        parents: Make the missing directories above `dst`.
        durable: Once this returns, the copy survives a power loss.
        progress: Called with the bytes done and the bytes in all. If it raises, the copy is
            cancelled, and the caller gets that exception.

    Raises:
        NotFound: `src` is missing. Or the directory of `dst` is, in a store with real directories.
        IsADirectory: `src` is a directory. Or `dst` is, in such a store.
        Changed: `src` shrank during the copy, or the version that was being read is gone.
    """
    source, target = locate(src), locate(dst)
    stat = stat_file(source)
    if is_upload(source, target) or not is_same(source, stat, target):
        prepare_write(target, Capability.WRITE, parents, durable)
        with Meter(progress, stat.size) as meter:
            copy_file(source, target, stat.size, durable, meter.advance, guarded_link(target))


def rename(src: URILike, dst: URILike, *, parents: bool = False, durable: bool = False) -> None:
    """Give one file a new name in the same filesystem, replacing any file there.

    With `ATOMIC_RENAME` this is one step. Without it, the file is copied and then deleted. If both
    names are one file, nothing changes.

    Args:
        src: The file.
        dst: Its new name.
        parents: Make the missing directories above `dst`.
        durable: Once this returns, the new name survives a power loss.

    Raises:
        NotFound: `src` is missing. Or the directory of `dst` is, in a store with real directories.
        IsADirectory: `src` is a directory. Or `dst` is, in such a store.
        InvalidArgument: `dst` is in another filesystem or on another mount. `move` goes there.
    """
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


def is_upload(source: Location, target: Location) -> bool:
    """Whether a copy goes from this machine to a bucket, and so need not ask `is_same`.

    That would cost two round trips, and at worst the file is replaced by its own bytes.
    """
    bucket = Capability.IMPLICIT_DIRECTORIES | Capability.ATOMIC_REPLACE
    return not is_remote(source) and is_remote(target) and bucket in target.fs.capabilities


def check_unchanged(source: Location, before: FileStat) -> None:
    now = source.stat()
    is_touched = before.version is None and now.mtime_ns != before.mtime_ns
    if (now.version, now.size) != (before.version, before.size) or is_touched:
        raise Changed("the file changed while it was being copied", source.uri)


def link_at(location: Location) -> Entry | None:
    """Describe the link that has this name, if one does. Only a listing tells."""
    if not location.has(Capability.IMPLICIT_DIRECTORIES):
        with suppress(NotFound, NotADirectory):
            for entry in location.parent.list_dir():
                if entry.is_link and entry.name == location.name:
                    return conditional.with_stat(location.parent, entry)
    return None


def guarded_link(target: Location) -> Entry | None:
    """Describe the link at `target`, if writing through it could change another checkpoint."""
    return link_at(target) if is_ours(target.name) or is_weights(target.name) else None


def write_options(target: Location, size: int, durable: bool, link: Entry | None) -> WriteOptions:
    """Return how to write a copy. If `link` is given, the copy takes the place of that link."""
    if link:
        return conditional.options_for(target, link)._replace(size_hint=size)
    return WriteOptions(WriteMode.REPLACE, durable, size)


def copy_file(
    source: Location,
    target: Location,
    size: int,
    durable: bool,
    advance: Callable[[int], None],
    link: Entry | None = None,
) -> None:
    options = write_options(target, size, durable, link)
    try:
        target.change(target.fs.copy_from, source.fs, source.path, target.path, options, advance)
    except Error as error:
        source.relabel(error)
        raise


def rename_with(
    method: Callable[[str, str, bool], None], source: Location, target: Location, durable: bool
) -> None:
    """Call a plugin's `rename` or `rename_dir`, which changes both locations."""
    try:
        target.change(method, source.path, target.path, durable)
    except Error as error:
        source.relabel(error)
        raise
    finally:
        source.forget()
