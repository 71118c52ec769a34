"""The fence: a run has one writer, which is the process that made its highest claim.

A claim is a numbered file, created exclusively. No clock or lease is involved, so a dead job blocks
nobody. A job that was replaced finds that out whenever it checks.
"""

from __future__ import annotations

import os
import secrets
import socket
from contextlib import suppress
from typing import Any, NamedTuple, Self

from modfs.abi import Capability, Entry, FileStat
from modfs.checkpoint.format.index import Stamp
from modfs.checkpoint.manager import sealed
from modfs.errors import DataLoss, FailedPrecondition, NotADirectory, NotFound, PermissionDenied
from modfs.files import conditional
from modfs.files.copying.order import CLAIM_NAME, CLAIMS_NAME, claim_name
from modfs.files.copying.record import is_one_line
from modfs.files.location import Location

_INTERPRETER = secrets.token_hex(16)  # Containers often share a host's name and a process id.
_unshared: set[str] = set()
"""The tokens of the claims that managers with a local tier have made in this process."""


class Claim(NamedTuple):
    epoch: int
    token: str
    """Stamped on each step, so that a step from another run never passes for this epoch's."""
    parent: str
    """The token of the claim before, by which runs that were copied into one are told apart."""
    floor: int
    """No step of this epoch has a lower number, which spares readers a look at the lower ones."""
    host: str
    pid: int
    interpreter: str

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> Self:
        return cls(*(kind(fields[name]) for name, kind in _FIELDS.items()))

    @property
    def is_ours(self) -> bool:
        return (self.interpreter, self.pid) == (_INTERPRETER, os.getpid())


_FIELDS = dict(zip(Claim._fields, (int, str, str, int, str, int, str), strict=True))


class Fence:
    """One manager's view of a run's claims. Managers of one process share the claim.

    Without `is_shared`, the others take new ones, so that the epoch tells whose a step is.
    """

    def __init__(self, root: Location, *, is_shared: bool = True) -> None:
        self.root, self._is_shared = root, is_shared
        self._listed: dict[int, Entry] = {}
        self._read: dict[int, tuple[FileStat | None, Claim | None]] = {}
        self.noted: int | None = None
        """The highest claim that this manager has accepted. Any above it is a takeover."""
        self.held: Claim | None = None

    @property
    def is_enforced(self) -> bool:
        """Without exclusive creation, claims still order a run's writers, but stop none."""
        return self._directory.has(Capability.EXCLUSIVE_CREATE)

    @property
    def highest(self) -> int:
        """The highest epoch of the last listing."""
        return max(self._listed, default=0)

    def list_claims(self) -> None:
        """Look at the claims. The highest of the first listing is noted."""
        try:
            entries = self._directory.list_dir()
        except (NotFound, NotADirectory):
            entries = []
        matches = ((CLAIM_NAME.fullmatch(entry.name), entry) for entry in entries)
        self._listed = {int(match["epoch"]): entry for match, entry in matches if match}
        if self.noted is None:
            self.noted = self.highest

    def note(self) -> None:
        """Accept the run's claims as they are now. This writes nothing."""
        self.list_claims()
        self.noted = self.highest
        if self.held and self.claim(self.noted) != self.held:
            self.held = None

    def check(self) -> None:
        """Raise unless all claims since the noted one are this process's."""
        self.list_claims()
        assert self.noted is not None
        highest = self.highest
        news = [epoch for epoch in self._listed if epoch > self.noted]
        if self.held and highest and not news:  # The run may have been deleted and begun again.
            news = [highest]
        for epoch in sorted(news, reverse=True) if self.is_enforced else ():
            if not ((claim := self.claim(epoch)) and claim.is_ours):
                raise self._replaced_by(claim)
        self.noted = highest
        if self.held:
            self.held = self._own(highest)

    def take(self, floor: int, *, anew: bool = False) -> Claim:
        """Hold a claim under which steps from `floor` up may be saved, after `note` or `check`."""
        assert self.noted is not None
        if not self.held and (own := self._own(self.noted)):
            self._directory.sync_dir()  # Whoever wrote it may have failed just then.
            self.held = own
        anew |= bool(self._is_shared and self.held and self.held.token in _unshared)
        if self.held and self.held.floor <= floor and not anew:
            return self.held
        token, host = secrets.token_hex(16), socket.gethostname()
        parent = before.token if (before := self.claim(self.noted)) else ""
        claim = Claim(self.noted + 1, token, parent, floor, host, os.getpid(), _INTERPRETER)
        if not self._is_shared:
            _unshared.add(token)
        try:
            self._write(claim, None)
        except conditional.MISSES:  # A rival's, another manager's, or ours after a lost reply.
            self.held = None
            self.check()
            if self.noted < claim.epoch:
                raise
            return self.take(floor)
        except PermissionDenied as error:
            error.message += f"; whoever writes a run must be able to add files to {CLAIMS_NAME}"
            raise
        self.noted, self.held = claim.epoch, claim
        return claim

    def claim(self, epoch: int) -> Claim | None:
        """Return a claim of the last listing, unless it is missing or damaged."""
        if epoch not in self._listed:
            return None
        entry = self._listed[epoch] = conditional.with_stat(self._directory, self._listed[epoch])
        if epoch not in self._read or self._read[epoch][0] != entry.stat:
            claim = None
            with suppress(DataLoss, NotFound):
                claim = sealed.read(self._directory.child(entry.name), Claim.decode)
            self._read[epoch] = entry.stat, claim
        return self._read[epoch][1]

    def epoch_of(self, stamp: Stamp | None) -> int | None:
        """Return a stamp's epoch, if it was made under this run's claim of that number."""
        if stamp and (claim := self.claim(stamp.epoch)) and claim.token == stamp.token:
            return stamp.epoch
        return None

    def descends(self, later: int, earlier: int) -> bool:
        claims = map(self.claim, range(earlier, later + 1))
        return is_one_line(claim._asdict() if claim else {} for claim in claims)

    def floor_after(self, epoch: int) -> int | None:
        """Return the lowest step that a later epoch can have saved, or None if there is none."""
        later = [self.claim(each) for each in sorted(self._listed) if each > epoch]
        return min((claim.floor if claim else 0 for claim in later), default=None)

    @property
    def _directory(self) -> Location:
        return self.root.remounted().child(CLAIMS_NAME)

    def _write(self, claim: Claim, seen: Entry | None) -> None:
        self._directory.prepare_dir(durable=True)
        location = self._directory.child(claim_name(claim.epoch))
        conditional.replace(location, seen, sealed.encode(claim._asdict()))

    def _own(self, epoch: int) -> Claim | None:
        claim = self.claim(epoch)
        return claim if claim and claim.is_ours and claim.epoch == epoch else None

    def _replaced_by(self, claim: Claim | None) -> FailedPrecondition:
        who = f"process {claim.pid} on host {claim.host}" if claim else "another process"
        return FailedPrecondition(
            f"{who} has taken over this run, and only one job may write it. If this job was "
            "replaced, stop it; if it is one of several ranks, pass group=; to take the run back, "
            "call load_latest() or claim()",
            self.root.uri,
        )
