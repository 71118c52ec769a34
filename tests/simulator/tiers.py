"""The judge of a run in two tiers. The source is its bucket, and each job has a host's disk.

A save that returned is owed to readers on its host. It is owed to all once it is *delivered*:
once its job's `wait` has returned, with no failure in between.
"""

import modfs
from modfs.errors import DataLoss, FailedPrecondition, Internal
from tests.simulator.auditor import describe, is_loaded
from tests.simulator.history import NEVER
from tests.simulator.invariants import Invariant, Judge, Violation, require
from tests.simulator.schedule import HOSTS, SOURCE, Claim, Collect, Load, Rot, Save, Wait


class TieredJudge(Judge):
    def __init__(self, schedule, auditor):
        super().__init__(schedule, auditor)
        self._hosts = {process.name: process.host for process in schedule.processes}
        self._delivered = {}
        """When each save was."""
        self.watched = {SOURCE}

    def end(self, attempt, outcome):
        operation, has_raised = attempt.operation, isinstance(outcome, Exception)
        self.history.end(attempt, not has_raised)
        if has_raised:
            self._check_failure(attempt, outcome)
        elif isinstance(operation, Wait):
            self._deliver(self._unbroken_saves(attempt), attempt.ended)
        elif isinstance(operation, Save) and operation.place == SOURCE:
            self._check_lag(attempt)
        if isinstance(operation, Load) and not has_raised:
            self._check_resume(outcome, attempt.began, self._host(attempt), attempt.process)
        self.audit()

    def note_power_cut(self):
        self._held_since = min(self._delivered.values(), default=NEVER)

    def audit(self):
        now, latest = self.history.moment(), self._auditor.latest(SOURCE)
        message = f"the bucket held a good checkpoint, and gives {describe(latest)}"
        is_emptied = not is_loaded(latest) and self._held_since < now and not self._has_rot()
        require(not is_emptied, Invariant.NEVER_EMPTIED, message)
        if is_loaded(latest):
            self._held_since = min(self._held_since, now)
        self._check_resume(latest, now, None, "a reader of the bucket")
        for host in HOSTS:
            self._check_resume(self._auditor.latest_on(host), now, host, f"a reader on {host}")
        for save in filter(self._must_last, self._delivered):
            found = self._auditor.step(SOURCE, save.step)
            message = f"{save} was delivered, and its directory gives {describe(found)}"
            require(is_loaded(found), Invariant.SAVES_STAY, message)

    def check_recovery(self, place, metrics):
        save, found = self.history.saves[-1], self._auditor.latest(place)
        if isinstance(self.history.attempts[-1].operation, Load):  # Every step has rotted.
            return
        message = f"after {save}, the bucket gives {describe(found)}"
        require(describe(found) == str(save), Invariant.RUNS_RECOVER, message)
        if self._has_rot():
            return
        wanted = sorted(self.history.kept(self.metrics_of(place)))
        for steps in self._auditor.offered_steps(place), [*self._auditor.contents(place)]:
            message = f"the options keep the steps {wanted}, and the bucket has {steps}"
            require(steps == wanted, Invariant.RUNS_RECOVER, message)
        local = [*self._auditor.contents(HOSTS[0])]
        message = f"after {save}, the disk has the steps {local}"
        require(len(local) <= 2 and save.step in local, Invariant.RUNS_RECOVER, message)

    def check_no_false_damage(self):
        offered = self._auditor.offered_steps(SOURCE)
        for save in filter(self._must_last, self._delivered):
            message = f"{save} is whole, but the good steps are said to be {offered}"
            require(save.step in offered, Invariant.EVIDENCE_FIRST, message)

    def _check_resume(self, found, began, host, reader):
        message, invariant = f"{reader} gets {describe(found)}", Invariant.NEWEST_LOADS
        if isinstance(found, Exception):
            # An upload that stalled takes its index back only after gc has taken its shards.
            is_stalled = any(attempt.is_stalled for attempt in self.history.attempts)
            is_fair = self._has_rot() or (is_stalled and self._held_since > began)
            require(isinstance(found, DataLoss) and is_fair, invariant, message)
            return
        save = found and self._save_of(found)
        for owed in self._owed(began, host):
            require(save, invariant, f"{message}, though {owed} had returned")
            is_delivered = self._delivered.get(owed, NEVER) < began
            floor = min(other.step for other in [owed, *self._setbacks(owed, is_delivered)])
            require(save.step >= floor, invariant, f"{message}, though {owed} had returned")
            is_own = self._host(save) == host and not self._is_contested(owed)
            undoes = owed.step <= save.step if is_delivered else is_own and owed.step == save.step
            is_undone = undoes and save.ended < owed.began
            require(not is_undone, invariant, f"{message}, which {owed} had removed")

    def _check_lag(self, save):
        if self._is_contested(save) or self._has_rot():
            return
        found = self._auditor.latest(SOURCE)
        newest = found[0] if is_loaded(found) else 0
        owed = {each.step for each in self._unbroken_saves(save) if each.step > newest}
        message = f"{save} returned while the bucket gives {describe(found)}"
        require(len(owed) <= self._schedule.max_lag, Invariant.SAVES_STAY, message)

    def _check_failure(self, attempt, error):
        message = f"{attempt.process} gets {error!r}, with no fault to blame"
        own = [each for each in self.history.attempts if each.process == attempt.process]
        is_faulted = any(each.is_faulted or each.is_stalled for each in own)
        if not isinstance(error, modfs.Error) or (isinstance(error, Internal) and not is_faulted):
            raise Violation(Invariant.NO_NEEDLESS_FAILURE, message) from error
        if is_faulted or isinstance(attempt.operation, Collect):
            return
        if isinstance(error, DataLoss):
            require(
                self._has_rot() or self._held_since is NEVER, Invariant.NO_NEEDLESS_FAILURE, message
            )
            return
        has_resumed = isinstance(own[0].operation, Load) and all(a.has_returned for a in own[:-1])
        may_be_blocked = not has_resumed or any(isinstance(a.operation, Rot) for a in own)
        is_fair = isinstance(error, FailedPrecondition) and (
            self._is_contested(attempt) or may_be_blocked
        )
        require(is_fair, Invariant.NO_NEEDLESS_FAILURE, message)

    # What follows from the history.

    def _deliver(self, saves, moment):
        for save in saves:
            self._delivered.setdefault(save, moment)

    def _unbroken_saves(self, attempt):
        """Return a job's saves since its last failure and its last rewind."""
        saves = []
        for each in self.history.attempts:
            if each.process == attempt.process and each.began <= attempt.began:
                saves = saves if each.has_returned and not each.is_rewind else []
                saves += [each] * (each.has_returned and isinstance(each.operation, Save))
        return saves

    def _owed(self, moment, host):
        return [
            save
            for save in self.history.saves
            if save.has_returned and save.ended < moment and not self._has_rot()
            if self._host(save) == host or self._delivered.get(save, NEVER) < moment
        ]

    def _setbacks(self, save, is_delivered):
        """Return the saves that may have gone back on this one."""
        since = self._start_of(save)
        return [
            other
            for other in self.history.saves
            if (other.is_rewind and other.ended > save.began)
            or (not is_delivered and other.process != save.process and other.ended > since)
        ]

    def _must_last(self, save):
        """Whether the options keep a step for good, and nothing has taken it away."""
        options = self._schedule.retention
        is_kept = not options or save.step % options.get("keep_every", NEVER) == 0
        is_rewound = any(other.step < save.step for other in self._setbacks(save, True))
        return is_kept and not (is_rewound or self._has_rot())

    def _is_contested(self, attempt):
        return any(
            isinstance(other.operation, Save | Claim)
            and other.ended > self._start_of(attempt)
            and other.began < attempt.ended
            for other in self.history.attempts
            if other.process != attempt.process
        )

    def _start_of(self, attempt):
        return next(a.began for a in self.history.attempts if a.process == attempt.process)

    def _host(self, attempt):
        return self._hosts.get(attempt.process, HOSTS[0])
