"""Noticing that a finished copy of a run resumes from another step than its source."""

from __future__ import annotations

from collections.abc import Collection, Set
from contextlib import suppress
from posixpath import join

from modfs import caller
from modfs.errors import NotADirectory, NotFound
from modfs.files.copying import order
from modfs.files.copying.checkpoints import Checkpoints
from modfs.files.copying.listings import Destination
from modfs.files.copying.order import CLAIM_NAME, CLAIMS_NAME, INDEX_NAME, RECORD_NAME
from modfs.files.copying.steps import CommittedStep, read_sealed, read_step, resumed_from
from modfs.files.location import Location
from modfs.threads import map_in_threads


def warn_of_other_resumes(source: Location, held: Checkpoints, target: Destination) -> None:
    """Look at each run that has been copied to where there are other steps, or without claims."""
    linked = (name for name, entry in target.files.items() if entry.is_dir)
    old_runs = order.runs_among([*target.directories, *linked]) if held.members else {}
    for run, directories in order.runs_among(held.members).items():
        whole = (name for name in directories.values() if join(name, INDEX_NAME) in held.indexes)
        steps = {step.number: step for step in map(held.step, whole) if step}
        kept = old_runs.get(run, {}).keys() - steps.keys()
        if kept or held.is_left_out(join(run, CLAIMS_NAME)):
            here, there = (root.child(run) if run else root for root in (source, target.root))
            warn_if_resumed_elsewhere(here, there, steps.values(), kept)


def warn_if_resumed_elsewhere(
    source: Location, target: Location, copied: Collection[CommittedStep], kept: Set[int]
) -> None:
    if (number := resumed_from(source, copied)) is None:
        return
    wanted = next(step for step in copied if step.number == number)
    found = resumed_from(target, [*copied, *_rivals(target, kept, wanted)])
    if found != number:
        cause = f"it lacks the source's {CLAIMS_NAME}"
        if kept:
            cause = "it has steps that the source lacks, which sync --delete removes"
        caller.warn(
            f"{target.uri} resumes from step {found}, and its source from step {number}: {cause}"
        )


def _rivals(run: Location, kept: Set[int], wanted: CommittedStep) -> list[CommittedStep]:
    """Describe the steps that could prevail. An archive has many others, with large indexes."""
    is_outclaimed = wanted.epoch is not None and _last_epoch(run) > wanted.epoch

    def read(number: int) -> CommittedStep | None:
        directory = run.child(order.step_name(number))
        if number < wanted.number and not is_outclaimed:
            record = read_sealed(directory.child(RECORD_NAME))
            if not (record and wanted.number in record.named_removals()):
                return None
        return read_step(directory, number)

    return [step for step in map_in_threads(read, sorted(kept), run.fs.concurrency) if step]


def _last_epoch(run: Location) -> int:
    with suppress(NotFound, NotADirectory):
        claims = (CLAIM_NAME.fullmatch(entry.name) for entry in run.child(CLAIMS_NAME).list_dir())
        return max((int(claim["epoch"]) for claim in claims if claim), default=0)
    return 0
