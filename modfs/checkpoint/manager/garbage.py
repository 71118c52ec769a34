"""Deleting what killed saves left, on request."""

from __future__ import annotations

from contextlib import suppress

from modfs.caller import warn
from modfs.checkpoint.saving.leftovers import MIN_AGE, collect_garbage
from modfs.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, Unimplemented
from modfs.files.copying.order import INDEX_NAME, STEP_NAME, committed_ids
from modfs.files.location import Location, locate
from modfs.uri import URILike


def gc(uri: URILike, *, min_age: float = MIN_AGE, dry_run: bool = False) -> list[str]:
    """Delete what killed saves left in a checkpoint, or in each step of a `Manager`'s directory.

    Args:
        uri: The checkpoint or the run.
        min_age: A save that has written in this many seconds may be running, and is left alone.
        dry_run: Whether to only name the files.

    Returns:
        The files' names, relative to `uri`.

    Raises:
        NotFound: There is no such directory.
        InvalidArgument: `min_age` is negative.
        DataLoss: The checkpoint's index is damaged or lost, so nothing was deleted. A step in that
            state only gets a warning.
    """
    directory = locate(uri)
    if not min_age >= 0:
        raise InvalidArgument(
            f"min_age is a number of seconds from 0 up, not {min_age}", directory.uri
        )
    steps = [e.name for e in directory.list_dir() if e.is_dir and STEP_NAME.fullmatch(e.name)]
    deleted = _collect(directory, min_age, dry_run)
    for name in sorted(steps, key=lambda name: (len(name), name)):
        step = directory.child(name)
        try:
            found = _collect(step, min_age, dry_run)
        except NotFound:
            continue  # A running manager has retired it.
        except (DataLoss, Unimplemented) as error:
            warn(f"{name} was left as it is: {error}")
            continue
        deleted += (f"{name}/{file}" for file in found)
        if found and not dry_run:
            with suppress(NotFound, FailedPrecondition):
                if not step.list_dir():
                    step.delete_dir()
    return deleted


def _collect(directory: Location, min_age: float, dry_run: bool) -> list[str]:
    names = [entry.name for entry in directory.list_dir()]
    # A manager's mark shows that these shards are no leftovers, and they may be all that remains.
    if INDEX_NAME not in names and committed_ids(names):
        raise DataLoss("a save committed here, and its index is missing", directory.uri)
    return collect_garbage(directory, min_age=min_age, dry_run=dry_run)
