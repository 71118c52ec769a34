"""Reading a checkpoint into live objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from modfs.caller import warn
from modfs.checkpoint.format.collector import collector_paused
from modfs.checkpoint.frameworks.lookup import team_for
from modfs.checkpoint.loading.casting import check_cast
from modfs.checkpoint.loading.mismatches import Mismatch, losses, refusal
from modfs.checkpoint.loading.parts import left_by_all
from modfs.checkpoint.loading.plan import RestorePlan
from modfs.checkpoint.loading.renaming import Rename, Viewer
from modfs.checkpoint.protocols.team import ALONE
from modfs.checkpoint.sources import Source, with_source
from modfs.errors import Changed, Error, InvalidArgument, ResourceExhausted
from modfs.files.location import Location, locate
from modfs.files.progress import Progress
from modfs.uri import URILike

_State = TypeVar("_State")

PARTLY_OVERWRITTEN = "the target is partly overwritten"


def restore(
    uri: URILike,
    into: _State,
    *,
    keys: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    cast: bool = False,
    strict: bool = True,
    verify: bool = True,
    group: Any = None,
    progress: Progress | None = None,
) -> _State:
    """Fill the arrays and objects of `into` in place, and return the state.

    The result has new containers, and new values for what cannot change, such as numbers and JAX
    arrays. If a failure comes after the reading began, its message says that the target is partly
    overwritten.

    Args:
        uri: Anything that `load` reads.
        into: A tree like the one that was saved. None in any place takes what was saved there.
        keys: The tensors or subtrees to restore from. One name makes that subtree the root.
            Several keep their full names.
        rename: A mapping of saved prefixes to the target's, of which the longest applies, or a
            function of each saved name, such as `model/head.bias`. None, as the new prefix or
            name, leaves an entry out. It applies after `keys`.
        cast: Whether to convert arrays to the target's dtypes. Floats are rounded, and a value
            that would change in any other way is refused when it is read.
        strict: Whether every place must match. If not, an entry that does not match keeps its
            value, and a warning lists what was saved and is not restored.
        verify: Whether to compare what is read with its checksums.
        group: A process group or `"jax"`. Each rank reads only its own parts of sharded
            arrays, and all succeed or fail together.
        progress: Called with the bytes done and the bytes in all, as for `load`.

    Raises:
        InvalidArgument: With `strict`, the target does not match. The message lists every
            mismatch, and nothing has changed. Or `rename` gives two entries one name, or a value
            cannot be cast.
        NotFound: There is no checkpoint, or it lacks one of `keys`.
        DataLoss: The checkpoint is damaged or incomplete.
        Unimplemented: The format is newer than this modfs.
        ResourceExhausted: Memory ran out.
    """
    team = team_for(group)

    def resolve() -> tuple[Location, Viewer]:
        place = locate(uri)
        check_cast(cast, place.uri)
        return place, Viewer(keys, rename, place.uri)

    location, viewer = team.together(resolve)
    has_begun = False
    unclaimed: list[Mismatch] = []

    def check(source: Source) -> RestorePlan:
        with collector_paused():
            plan = RestorePlan(viewer.view(source.skeleton), into, team, cast=cast, strict=strict)
        if strict and plan.mismatches:
            raise InvalidArgument(refusal(plan.mismatches), location.uri)
        source.prepare(plan.reads.tensors)
        return plan

    def read(source: Source) -> tuple[RestorePlan, str | None]:
        nonlocal has_begun
        plan = check(source)
        source.readers = team.size
        has_begun = True
        try:
            plan.reads.run(source, location, verify, progress)
        except MemoryError as error:
            raise ResourceExhausted(f"out of memory: {error}", location.uri) from None
        return plan, source.save_id

    # No collective call is made with a source open, since one rank alone may have to reopen it.
    if team is not ALONE:
        left_out = team.together(
            lambda: with_source(location, check, verify=verify, keys=viewer.keys).left_out
        )
        if (unclaimed := left_by_all(left_out, team)) and strict:
            raise InvalidArgument(refusal(unclaimed), location.uri)
        has_begun = True
    try:
        plan, save_id = team.together(
            lambda: with_source(location, read, verify=verify, keys=viewer.keys)
        )
        if not team.is_unanimous(save_id):
            raise Changed("the ranks read different saves", location.uri)
        state: _State = team.together(plan.finish)
    except Error as error:
        if not has_begun:
            raise
        raise type(error)(f"{error.message}; {PARTLY_OVERWRITTEN}", error.uri) from error
    except BaseException as error:
        if has_begun:
            error.add_note(f"While restoring {location.uri}: {PARTLY_OVERWRITTEN}.")
        raise
    if lines := losses(plan.mismatches + unclaimed, plan.unmatched) + plan.cautions:
        warn("\n  ".join([f"not restored from {location.uri}:", *lines]))
    return state
