"""Verifying a whole run, and finding the step that a restart would use."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import NamedTuple

from modfs.checkpoint.loading.calls import verify
from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.history import StepInfo, describe_run
from modfs.checkpoint.manager.resuming import RunReader
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.protocols.team import ALONE
from modfs.errors import DataLoss, Error, InvalidArgument, NotADirectory, NotFound, Unimplemented
from modfs.files.copying.order import CLAIMS_NAME, INDEX_NAME, STEP_NAME
from modfs.files.location import Location
from modfs.files.progress import Progress


class RunCheck(NamedTuple):
    steps: list[StepInfo]
    """Each in the condition that reading it has shown, which may also be `unreadable`."""
    problems: dict[int, str]
    restart: int | None
    refusal: str | None
    """Why a restart would fail, if it would."""
    beside: str | None
    """What is wrong with a model in the run's own directory, where trainers leave their last."""


def is_run(root: Location) -> bool:
    """Whether a place holds a manager's claims, or holds steps and is no checkpoint itself."""
    try:
        entries = root.list_dir()
    except (NotADirectory, NotFound, Unimplemented):
        return False
    folders = [entry.name for entry in entries if entry.is_dir]
    is_checkpoint = any(entry.name == INDEX_NAME for entry in entries)
    return CLAIMS_NAME in folders or (any(map(STEP_NAME.fullmatch, folders)) and not is_checkpoint)


def check_run(root: Location, progress: Progress) -> RunCheck:
    """Read every committed step. Nothing is written, and a writer may be at work meanwhile."""
    fence = Fence(root)
    survey = Survey(fence)
    found = {info.step: info for info in describe_run(fence, survey)}
    committed = [info for info in found.values() if info.condition in ("good", "damaged")]
    done, total = 0, sum(info.nbytes for info in committed)
    failures: dict[int, Error | None] = {}

    def read(number: int, directory: Location) -> None:
        if number not in failures:
            try:
                verify(directory.address, progress=lambda count, _: progress(done + count, total))
                failures[number] = None
            except (DataLoss, Unimplemented) as error:
                failures[number] = error
        if failure := failures[number]:
            raise failure

    for info in committed:
        with suppress(DataLoss, NotFound, Unimplemented):
            read(info.step, survey.directory(info.step))
        done += info.nbytes

    restart, refusal = None, None
    with warnings.catch_warnings(action="ignore"):  # Of the steps that it skips.
        try:
            restart, _ = RunReader(fence, survey, ALONE).read_latest(read) or (None, None)
        except (DataLoss, Unimplemented) as error:
            refusal = error.message

    steps, problems = [], {}
    for info in describe_run(fence, survey):  # The writer may have pruned some, and added others.
        if failure := failures.get(info.step):
            problems[info.step] = str(failure)
            info = info._replace(
                condition="damaged" if isinstance(failure, DataLoss) else "unreadable"
            )
        elif info.step in failures:
            info = info._replace(condition="good")
        elif info.condition == "damaged":
            problems[info.step] = "the step was committed, but its index is gone"
        elif info.condition == "good":
            continue
        steps.append(info)
    return RunCheck(steps, problems, restart, refusal, _damage_beside(root, progress))


def _damage_beside(root: Location, progress: Progress) -> str | None:
    try:
        verify(root.address, progress=progress)
    except (InvalidArgument, NotFound):
        pass
    except (DataLoss, Unimplemented) as error:
        return str(error)
    return None
