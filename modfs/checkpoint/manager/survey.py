"""What a manager knows of a run's steps, and which of them count."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from modfs.checkpoint.format.index import Index
from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.steps import Status, Step, examine
from modfs.errors import NotFound
from modfs.files.copying.order import RECORD_NAME, STEP_NAME, committed_ids, step_name
from modfs.files.location import Location
from modfs.threads import map_in_threads


class Survey:
    """Remembers each step as it was last examined. One thread uses it at a time."""

    def __init__(self, fence: Fence) -> None:
        self._fence = fence
        self._known: dict[int, Step] = {}
        self._examined: set[int] = set()
        self._verdicts: dict[str, bool] = {}
        self._judged: dict[int, Step] | None = None
        self._in_flight: set[str | None] | None = None
        self._disowned: set[str | None] = set()
        self.numbers: list[int] = []
        """Of the last listing, in rising order."""
        self.other_names: list[str] = []
        self.unsettled: set[int] = set()
        """The steps that may yet change by another's hand, or whose marks want mending."""
        self.on_index: Callable[[Index], None] = lambda index: None
        """Is given each good step's index as it is read, on any thread."""

    @property
    def root(self) -> Location:
        return self._fence.root.remounted()

    def directory(self, number: int) -> Location:
        return self.root.child(step_name(number))

    def note_claims(self, *, is_first: bool = True) -> None:
        """Accept the run's claims, and forget what another writer may have changed.

        A further look within one call forgets only if there is a new claim.
        """
        before = self._fence.noted
        self._fence.note()
        if self._fence.noted != before or (is_first and not self._fence.held):
            self.forget_all()

    def list_steps(self) -> None:
        root = self.root
        try:
            entries = root.list_dir()
        except NotFound:
            # A run that has not begun has no directory, but it does have its bucket.
            Location(root.mount, "/", root.uri).stat()
            entries = []
        known, self._known, self.other_names, self._judged = self._known, {}, [], None
        for name, is_dir, is_link, _ in entries:
            if is_dir and (match := STEP_NAME.fullmatch(name)):
                step = known.get(number := int(match["number"]))
                if step is None or step.is_link != is_link:
                    step = Step(number, is_link=is_link)
                    self._examined.discard(number)
                self._known[number] = step
            else:
                self.other_names.append(name)
        self.numbers = sorted(self._known)
        self._examined &= self._known.keys()
        self.unsettled &= self._known.keys()

    def unexamined(self) -> set[int]:
        """Return the steps that are new, or can no longer be taken to be as they were."""
        return self._known.keys() - self._examined

    def examine(self, numbers: Iterable[int]) -> list[Step]:
        known = [self._known.get(number) or Step(number) for number in sorted(numbers)]
        threads = self._fence.root.fs.concurrency
        steps = map_in_threads(
            lambda s: examine(self.directory(s.number), s, self.on_index), known, threads
        )
        for old, step in zip(known, steps, strict=True):
            if step is not old or step.number not in self._examined:
                self._known[step.number], self._judged = step, None
                self._examined.add(step.number)
                (self.unsettled.add if step.is_unsettled else self.unsettled.discard)(step.number)
        return steps

    def forget(self, number: int) -> None:
        """Have a step examined again before it next counts."""
        self._examined.discard(number)
        self._judged = None

    def forget_all(self) -> None:
        self._examined.clear()
        self._judged = self._in_flight = None

    def give_verdict(self, number: int, save_id: str, is_sound: bool) -> None:
        """Remember whether a save was sound when it was read in full."""
        self._verdicts[save_id], self._judged = is_sound, None
        if number in self._known and is_sound == self._known[number].is_marked_damaged:
            self.unsettled.add(number)

    def inherit(self) -> None:
        """Take note, just after a claim, of the saves that the writers before have yet to commit.

        One that saves over a committed step is left out: were it void, nothing would be left.
        """
        self._in_flight = {step.coming_id for step in self._known.values()} - {None}
        self._judged = None

    def expect(self, save_ids: Iterable[str | None]) -> None:
        """Let some of the saves that were in flight count, since this writer will finish them."""
        if self._in_flight:
            self._in_flight, self._judged = self._in_flight.difference(save_ids), None

    def disown(self, save_ids: Iterable[str | None]) -> None:
        """Have exactly these saves be void, on the word of the run's other tier."""
        self._disowned, self._judged = set(save_ids), None

    def accept_latecomers(self) -> bool:
        """Let the saves that were in flight count after all, and return whether there were any."""
        if not self._in_flight:
            return False
        self._in_flight, self._judged = set(), None
        return True

    @property
    def has_inherited(self) -> bool:
        return self._in_flight is not None

    def steps(self) -> dict[int, Step]:
        """Return the examined steps in rising order, each judged in the light of the others."""
        if self._judged is None:
            self._judged = self._judge()
        return self._judged

    def _judge(self) -> dict[int, Step]:
        steps: dict[int, Step] = {}
        removing: list[Step] = []
        descends = cache(self._fence.descends)
        latest = 0  # The highest epoch among the good steps so far.
        for number in sorted(self._examined):
            step = self._known[number]
            if step.status is Status.GOOD and not self._verdicts.get(
                step.save_id or "", not step.is_marked_damaged
            ):
                step = step._replace(status=Status.DAMAGED)
            # A save that commits after its job was replaced never gets its mark.
            is_late = step.save_id in (self._in_flight or ()) and not committed_ids(step.entries)
            if is_late or step.save_id in self._disowned:
                steps[number] = step._replace(status=Status.DISCARDED)
                continue
            stamp = None if step.is_link else step.stamp
            epoch = self._fence.epoch_of(stamp) if stamp and stamp.step == number else None
            if epoch and epoch < latest and step.owned and descends(latest, epoch):
                is_good = step.status is Status.GOOD
                step = step._replace(
                    status=Status.DISCARDED if is_good else step.status, is_stray=True
                )
            elif epoch and epoch > latest and step.status is Status.GOOD:
                latest = epoch
            steps[number] = step
            if step.removes:
                removing.append(step)
        for step in removing:
            for number, save_id in step.removes.items():
                if number in steps and _is_removed(steps[number], save_id, number > step.number):
                    steps[number] = steps[number]._replace(status=Status.DISCARDED, owned=True)
        return steps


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
