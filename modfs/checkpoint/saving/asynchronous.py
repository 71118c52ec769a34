"""Saving while training goes on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from modfs.checkpoint.frameworks.flatten import FlatState, flatten
from modfs.checkpoint.frameworks.lookup import team_for
from modfs.checkpoint.protocols.hosts import Hosted
from modfs.checkpoint.protocols.team import Team
from modfs.checkpoint.saving.calls import write
from modfs.checkpoint.saving.hosts import leave_on_hosts
from modfs.checkpoint.saving.queue import Job
from modfs.checkpoint.saving.staging import staged_chunks
from modfs.files.location import Location, locate
from modfs.files.progress import Progress
from modfs.files.tuning import threads_for
from modfs.uri import URILike


def save_async(
    uri: URILike,
    state: Any,
    *,
    overwrite: bool = True,
    group: Any = None,
    progress: Progress | None = None,
) -> Future[None]:
    """Copy a state, and then `save` the copy in the background. The state may change at once.

    Saves commit in the order of their calls. While two are in flight, a third call waits. A state
    that cannot be saved is refused here; any later failure is raised by the future.
    """
    directory = team_for(group).together(lambda: locate(uri))

    def finish(flat: FlatState, team: Team) -> None:
        write(directory, flat, staged_chunks, threads_for(directory), overwrite, progress, team)

    return stage_then(finish, directory, state, group)


def stage_then(
    finish: Callable[[FlatState, Team], None], place: Location, state: Any, group: Any
) -> Future[None]:
    """Stage a state on every rank, and queue `finish`, which gets the background's own team."""
    team, background_team = team_for(group), team_for(group, "background")
    job = Job(place)

    def stage() -> FlatState:
        flat = leave_on_hosts(flatten(state), place, team)
        job.stage.fill([piece for piece in flat.tensors if type(piece.data) is not Hosted])
        return flat

    try:
        flat = team.together(stage)
        return job.start(lambda: finish(flat, background_team))
    except BaseException:
        job.drop()
        raise
