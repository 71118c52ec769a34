"""The judge. It knows what was attempted and what loads, and nothing of how modfs works."""

import enum

import modfs
from modfs.errors import DataLoss, FailedPrecondition, Internal
from tests.simulator.auditor import describe, is_loaded, is_whole
from tests.simulator.history import NEVER, History
from tests.simulator.schedule import (
    BACKUP,
    LINKED,
    SOURCE,
    Claim,
    Collect,
    Copy,
    Link,
    Load,
    Save,
)


class Invariant(enum.Enum):
    SAVES_STAY = 1
    NEVER_EMPTIED = 2
    NEWEST_LOADS = 3
    LOADS_WHOLE = 4
    EVIDENCE_FIRST = 5
    COPIES_RESUME = 6
    LINKS_ISOLATE = 7
    RUNS_RECOVER = 8
    ORDER_IS_MOOT = 9
    NO_NEEDLESS_FAILURE = 10
    """Without this one, code that always raised would keep most of the others."""


class Violation(Exception):
    def __init__(self, invariant, message):
        super().__init__(message)
        self.invariant = invariant


def require(condition, invariant, message):
    if not condition:
        raise Violation(invariant, message)


class Judge:
    def __init__(self, schedule, auditor):
        self._schedule, self._auditor = schedule, auditor
        self.history = History(schedule.retention)
        self._held_since = NEVER
        """When the source was first seen to hold a good checkpoint."""
        self._in_backup = None
        """The save that the backup last resumed from."""
        self._backup_is_durable = False
        self._promised = None
        """What the last copy resumed from, if it finished and is durable."""
        self._copies = []
        self._before_copy = set()
        self._before_links = None
        self._moving = None
        """What the source resumed from when a move began."""
        self.watched = {SOURCE, BACKUP}

    @property
    def has_links(self):
        return self._before_links is not None

    # What the actors report.

    def begin(self, operation, process, step):
        attempt = self.history.begin(operation, process, step)
        if operation.place != LINKED:
            self._before_links = None
        match operation:
            case Link():
                self._before_links = self._auditor.contents(SOURCE)
            case Copy(place=place, tool=tool) if place == BACKUP:
                self._copies.append(attempt)
                self._promised = None
                self._before_copy = set(self._auditor.contents(BACKUP).values())
                if tool == "move":
                    self._moving = self._auditor.latest(SOURCE)
                    self.watched.remove(SOURCE)
                    if isinstance(self._moving, DataLoss) and not self._in_backup:
                        self.watched.clear()  # A rename takes the damage along, and loses nothing.
        return attempt

    def end(self, attempt, outcome):
        operation, has_raised = attempt.operation, isinstance(outcome, Exception)
        self.history.end(attempt, not has_raised)
        self.audit()
        if has_raised:
            self._check_failure(attempt, outcome)
        if isinstance(operation, Load) and operation.place == SOURCE:
            self._check_reading(outcome, attempt.began, attempt.is_faulted, attempt.process)
        is_backup = isinstance(operation, Copy) and operation.place == BACKUP
        if is_backup and BACKUP in self.watched and not has_raised:
            self._check_finished_copy(attempt)

    def note_death(self, attempt):
        self.history.end(attempt, has_returned=False)

    def note_power_cut(self):
        """Forget what was only seen. What was promised stands."""
        self.history.note_power_cut()
        promises = [save.ended for save in self.history.saves if save.has_returned]
        self._held_since = min(promises, default=NEVER)
        if self._schedule.backup_store == "disk" and not self._backup_is_durable:
            self._in_backup = None
        if is_loaded(self._moving) and not self._save_of(self._moving).has_returned:
            self._moving = None
        self._before_links = None

    def condemn(self, place):
        """Return the directory of a place's newest checkpoint, which is about to rot."""
        if not is_loaded(found := self._auditor.latest(place)):
            return None
        self._save_of(found).is_rotten = True
        return self._auditor.directory(place, found[0])

    def condemn_sharers(self, place, directory, name):
        """Give up the steps that have a shard of the same origin as one that is about to rot."""
        if origin := self._schedule.incremental and self._auditor.origins(directory).get(name):
            for step in self._auditor.contents(place):
                if origin in self._auditor.origins(self._auditor.directory(place, step)).values():
                    self._save_of(self._auditor.step(place, step)).is_rotten = True

    # What must hold at every moment.

    def audit(self):
        if self.has_links:
            now = self._auditor.contents(SOURCE)
            message = f"the source's saves, by step, were {self._before_links} and are {now}"
            require(now == self._before_links, Invariant.LINKS_ISOLATE, message)
        if SOURCE in self.watched:
            self._audit_source()
        if BACKUP in self.watched:
            self._audit_backup()
        if is_loaded(self._moving) and BACKUP in self.watched:
            step, state = self._moving
            left = [self._auditor.step(place, step) for place in (SOURCE, BACKUP)]
            is_somewhere = any(is_loaded(f) and f[1]["save"] == state["save"] for f in left)
            message = f"{describe(self._moving)} is at neither end of its move"
            require(is_somewhere, Invariant.COPIES_RESUME, message)

    def _audit_source(self):
        now = self.history.moment()
        latest = self._auditor.latest(SOURCE)
        if not is_loaded(latest) and self._held_since < now and not self._has_rot():
            message = f"the source held a good checkpoint, and gives {describe(latest)}"
            raise Violation(Invariant.NEVER_EMPTIED, message)
        for save in self.history.owed(now):
            is_latest = is_loaded(latest) and latest[0] == save.step
            found = latest if is_latest else self._auditor.step(SOURCE, save.step)
            message = f"{save} returned, and its directory gives {describe(found)}"
            require(is_loaded(found), Invariant.SAVES_STAY, message)
            require(
                self.history.may_hold(save, self._save_of(found)), Invariant.SAVES_STAY, message
            )
        self._check_reading(latest, now, False, "a new reader")
        if not is_loaded(latest):
            return
        save = self._save_of(latest)
        if self._held_since is not NEVER or not self._may_be_collected([save], SOURCE):
            self._held_since = min(self._held_since, now)
            self.history.note_loaded(save)

    def _audit_backup(self):
        found, before = self._auditor.latest(BACKUP), self._in_backup
        message = f"the backup gives {describe(found)}"
        if before:
            message += f", where it had {before}"
        is_first_lost = isinstance(found, DataLoss) and not before
        if is_first_lost and self._may_be_collected(self._copies, BACKUP):
            return
        require(not isinstance(found, Exception), Invariant.COPIES_RESUME, message)
        save = self._in_backup = found and self._save_of(found)
        require(self._promised in (None, save), Invariant.COPIES_RESUME, message)
        if before and not self._may_mirror_nothing():
            require(save, Invariant.NEVER_EMPTIED, message)
            is_set_back = before.is_rotten and save.ended < before.began
            require(not is_set_back, Invariant.COPIES_RESUME, f"{message}, which rotted at source")

    # What must hold of an operation's outcome.

    def _check_reading(self, found, began, is_faulted, reader, invariant=Invariant.NEWEST_LOADS):
        message = f"{reader} gets {describe(found)}"
        was_held = self._held_since < began
        if isinstance(found, Exception):
            may_all_be_damaged = (self._has_rot() or not was_held) and not self.history.owed(began)
            is_fair = is_faulted or (isinstance(found, DataLoss) and may_all_be_damaged)
            require(is_fair, invariant, f"{message}, with no fault to blame")
        elif found is None:
            require(not was_held, invariant, f"{message}, though a save had committed")
        else:
            save, floor = self._save_of(found), self.history.floor(began)
            require(save.step >= floor, invariant, f"{message}, though step {floor} had returned")
            later = self.history.superseder(save, began)
            require(not later, invariant, f"{message}, which {later} had removed")

    def _check_finished_copy(self, copy):
        found, tool = self._auditor.latest(BACKUP), copy.operation.tool
        save = found and self._save_of(found)
        if save and (tool != "copytree" or self._schedule.durable_copies):
            self._backup_is_durable, self._promised = True, save
        if save and save.number in self._before_copy and not save.has_returned:
            return  # The source may have dropped it, and a copy need not.
        reader = "a reader of the finished copy"
        self._check_reading(found, copy.began, False, reader, Invariant.COPIES_RESUME)
        if self._is_undisturbed(copy) and not self._has_rot():
            original = self._moving if tool == "move" else self._auditor.latest(SOURCE)
            message = f"{reader} gets {describe(found)}, and the source gave {describe(original)}"
            is_same = describe(found) == describe(original) or not is_loaded(original)
            require(is_same, Invariant.COPIES_RESUME, message)

    def _check_failure(self, attempt, error):
        operation = attempt.operation
        message = f"{attempt.process} gets {error!r}, with no fault to blame"
        is_unexplained = isinstance(error, Internal) and not attempt.is_faulted  # EIO gives one.
        if is_unexplained or not isinstance(error, modfs.Error):
            raise Violation(Invariant.NO_NEEDLESS_FAILURE, message) from error
        if attempt.is_faulted or attempt.is_stalled or operation.place == LINKED:
            return
        if isinstance(operation, Save | Claim):
            may_be_refused = self.history.is_contested(attempt) or (
                isinstance(operation, Save) and self.history.may_be_blocked(attempt)
            )
            is_fair = isinstance(error, FailedPrecondition) and may_be_refused
            is_fair &= operation.place == SOURCE
        elif isinstance(operation, Copy):
            may_be_damaged = self._has_rot() or any(s.is_stalled for s in self.history.saves)
            is_fair = (
                not self._is_undisturbed(attempt)
                or self._held_since > attempt.began
                or (isinstance(error, DataLoss) and may_be_damaged)
            )
        else:
            return
        require(is_fair, Invariant.NO_NEEDLESS_FAILURE, message)

    # What must hold once the faults have stopped.

    def check_no_false_damage(self):
        offered = self._auditor.offered_steps(SOURCE)
        for save in self.history.owed(self.history.moment()):
            message = f"{save} is whole, but the good steps are said to be {offered}"
            require(save.step in offered, Invariant.EVIDENCE_FIRST, message)

    def opinion_of(self, place):
        return describe(self._auditor.latest(place)), self._auditor.offered_steps(place)

    def check_same_opinion(self, place, before):
        now = self.opinion_of(place)
        message = f"{place} gives {before} with listings in one order, and {now} in another"
        require(now == before, Invariant.ORDER_IS_MOOT, message)

    def metrics_of(self, place):
        """Return the metric of each good step."""
        findings = [self._auditor.step(place, step) for step in self._auditor.offered_steps(place)]
        return {f[0]: self._save_of(f).operation.metric for f in findings if is_loaded(f)}

    def check_recovery(self, place, metrics):
        """Judge a place after its last save, given the metrics of the steps that it had before."""
        save, found = self.history.attempts[-1], self._auditor.latest(place)
        message = f"after {save}, {place} gives {describe(found)}"
        require(describe(found) == str(save), Invariant.RUNS_RECOVER, message)
        is_exact = all(copy.has_returned and self._is_undisturbed(copy) for copy in self._copies)
        # Rot that nobody has read yet passes for a good step.
        if (place == SOURCE or is_exact) and not self._has_rot():
            wanted = sorted(self.history.kept(metrics | {save.step: save.operation.metric}))
            for steps in self._auditor.offered_steps(place), [*self._auditor.contents(place)]:
                message = f"the options keep the steps {wanted}, and the run has {steps}"
                require(steps == wanted, Invariant.RUNS_RECOVER, message)

    def _save_of(self, found):
        step, state = found
        for save in self.history.saves:
            if (save.number, save.step) == (state.get("save"), step) and is_whole(state):
                return save
        raise Violation(
            Invariant.LOADS_WHOLE, f"no save to the source wrote {state} as step {step}"
        )

    def _may_be_collected(self, writes, place):
        """Whether `gc` may take the shards of a stalled save or copy that has not returned."""
        collections = [a for a in self.history.attempts if isinstance(a.operation, Collect)]
        return any(
            gc.operation.place == place and gc.began < write.ended and gc.ended > write.began
            for write in writes
            if write.is_stalled and not write.has_returned
            for gc in collections
        )

    def _may_mirror_nothing(self):
        """Whether the last copy deletes, and began when a power cut had left the source empty."""
        copy = self._copies[-1]
        return copy.operation.tool == "sync --delete" and self._held_since > copy.began

    def _is_undisturbed(self, copy):
        return not any(
            isinstance(other.operation, Save | Claim | Collect)
            and other.began < copy.ended
            and other.ended > copy.began
            for other in self.history.attempts
        )

    def _has_rot(self):
        return any(save.is_rotten for save in self.history.saves)
