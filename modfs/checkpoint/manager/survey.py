"""What a manager knows of a run's steps, and which of them count."""

from __future__ import annotations

from collections.abc import Iterable

from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.steps import Status, Step, examine
from modfs.errors import NotFound
from modfs.files.copying.order import RECORD_NAME, STEP_NAME, mark_name, step_name
from modfs.files.location import Location
from modfs.threads import map_in_threads


class Survey:
    """Remembers each step as it was last examined. One thread uses it at a time."""

    def __init__(self, root: Location, fence: Fence) -> None:
        self._root = root
        self._fence = fence
        self._known: dict[int, Step] = {}
        self._inheritance: tuple[int, set[int]] | None = None
        self.numbers: list[int] = []
        """Of the last listing, in rising order."""
        self.other_names: list[str] = []
        self.examined: set[int] = set()
        """The steps that have been examined, and can be taken to be the same still."""
        self.verdicts: dict[str, bool] = {}
        """For each save id that was read in full, whether it was sound."""

    def directory(self, number: int) -> Location:
        return self._root.remounted().child(step_name(number))

    def note_claims(self) -> None:
        """Accept the run's claims, and forget what a writer who has come since may have changed."""
        before = self._fence.noted
        self._fence.note()
        if self._fence.noted != before:
            self.examined.clear()
        if not self._fence.held:
            self._inheritance = None

    def list_steps(self) -> None:
        root = self._root.remounted()
        try:
            entries = root.list_dir()
        except NotFound:
            # A run that has not begun has no directory, but it does have its bucket.
            Location(root.mount, "/", root.uri).stat()
            entries = []
        known, self._known, self.other_names = self._known, {}, []
        for name, is_dir, is_link, _ in entries:
            if is_dir and (match := STEP_NAME.fullmatch(name)):
                step = known.get(number := int(match["number"]))
                if step is None or step.is_link != is_link:
                    step = Step(number, is_link=is_link)
                    self.examined.discard(number)
                self._known[number] = step
            else:
                self.other_names.append(name)
        self.numbers = sorted(self._known)
        self.examined &= self._known.keys()

    def examine(self, numbers: Iterable[int]) -> list[Step]:
        known = [self._known.get(number) or Step(number) for number in sorted(numbers)]
        threads = self._root.fs.concurrency
        steps = map_in_threads(lambda s: examine(self.directory(s.number), s), known, threads)
        self._known.update((step.number, step) for step in steps)
        self.examined.update(step.number for step in steps)
        return steps

    def forget(self, number: int) -> None:
        """Take note that a step is being deleted."""
        self.examined.discard(number)
        if self._inheritance:
            self._inheritance[1].discard(number)

    def inherit(self, epoch: int | None) -> None:
        """Take the steps as they are to be all that the writers before an epoch ever committed."""
        committed = {number for number, step in self._known.items() if step.is_committed}
        self._inheritance = None if epoch is None else (epoch, committed)

    @property
    def has_inherited(self) -> bool:
        return self._inheritance is not None

    def steps(self) -> list[Step]:
        """Return the examined steps in rising order, each judged in the light of the others."""
        steps: dict[int, Step] = {}
        voiding: list[Step] = []
        latest = 0  # The highest epoch among the good steps so far.
        for number in sorted(self.examined):
            step = self._with_verdict(self._known[number])
            epoch = self._fence.epoch_of(step.stamp) if step.owned else None
            if epoch and self._is_late(step, epoch):
                steps[number] = step._replace(status=Status.DISCARDED)
                continue
            if epoch and epoch < latest and step.status is Status.GOOD:
                step = step._replace(status=Status.DISCARDED)
            elif epoch and epoch < latest:
                step = step._replace(is_bypassed=True)
            elif epoch and step.status is Status.GOOD:
                latest = epoch
            elif step.owned and not step.has_index and RECORD_NAME not in step.entries:
                step = step._replace(status=Status.DISCARDED)
            steps[number] = step
            voiding.append(step)
        for step in voiding:
            for number, save_id in step.removes.items():
                if number in steps and _is_removed(steps[number], save_id, number > step.number):
                    steps[number] = steps[number]._replace(status=Status.DISCARDED, owned=True)
        return list(steps.values())

    def _with_verdict(self, step: Step) -> Step:
        if step.status is Status.GOOD and step.save_id:
            is_marked = mark_name(step.save_id, "damaged") in step.entries
            if not self.verdicts.get(step.save_id, not is_marked):
                return step._replace(status=Status.DAMAGED)
        return step

    def _is_late(self, step: Step, epoch: int) -> bool:
        """Whether a job committed this step after it was replaced.

        If it saved over a step that was there before, the step counts, or nothing would be left.
        """
        since, inherited = self._inheritance or (0, ())
        return epoch < since and step.number not in inherited


def _is_removed(step: Step, save_id: str | None, is_rewound: bool) -> bool:
    """Recognize what is left of a step that another's record says to delete."""
    if step.is_link:
        return False
    if not step.entries or (step.owned and step.entries.keys() == {RECORD_NAME}):
        return True
    if step.owned and step.save_id == save_id:
        # An older step that is still whole stays on offer, in case the newer one proves damaged.
        return is_rewound or not step.has_index
    return step.owned and step.status is Status.UNFINISHED and not is_rewound
