"""A run's local tier: an ordinary run, whose claims are copies of the bucket's."""

from __future__ import annotations

from contextlib import suppress

from modfs.checkpoint.manager.claims import Claim, Fence
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.survey import Survey
from modfs.errors import FailedPrecondition, InvalidArgument
from modfs.files import conditional
from modfs.files.copying.one import is_same
from modfs.files.copying.order import claim_name
from modfs.files.location import Location

_MARK = "local-tier"


class LocalFence(Fence):
    """Stops a job that was replaced on this host, with no request to the bucket."""

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._line: list[Claim] = []

    def follow(self, fence: Fence, oldest: int | None) -> None:
        """Have `take` copy the claim that `fence` holds, and those before it, back to an epoch."""
        assert fence.held
        earlier = map(fence.claim, range(oldest or fence.held.epoch, fence.held.epoch))
        self._line = [*filter(None, earlier), fence.held]
        self.noted, self.held = fence.held.epoch, None

    def check(self) -> None:
        self.noted = max(self.noted or 0, self._line[-1].epoch)  # Earlier ones may arrive late.
        super().check()

    def take(self, floor: int, *, anew: bool = False) -> Claim:
        if not self.held:
            if not self.is_marked():
                self._directory.prepare_dir(durable=True)
                self._directory.child(_MARK).write_bytes(b"", durable=True)
            self.list_claims()
            for claim in self._line:
                if self.claim(claim.epoch) != claim:
                    with suppress(*conditional.MISSES):  # Its own job has just copied it.
                        self._write(claim, self._listed.get(claim.epoch))
            self.noted, self.held = self._line[-1].epoch, self._line[-1]
        return self.held

    def is_marked(self) -> bool:
        """Whether the directory has served as a local tier."""
        return self._directory.child(_MARK).stat_if_any() is not None

    def strangers(self, fence: Fence) -> list[int]:
        """Return the epochs whose claims here are not those of the run that has `fence`."""
        claims = filter(None, map(self.claim, sorted(self._listed)))
        # The bucket may have lost an old claim, which says nothing against the copy.
        return [
            claim.epoch
            for claim in claims
            if claim.epoch > fence.highest or fence.claim(claim.epoch) not in (None, claim)
        ]

    def drop(self, epoch: int) -> None:
        conditional.delete(self._directory.child(claim_name(epoch)), self._listed.pop(epoch))


class LocalTier:
    """Judges the local steps in the light of the bucket's."""

    def __init__(self, fence: LocalFence, survey: Survey) -> None:
        self._fence, self.survey = fence, survey

    def look(self) -> None:
        """Do this before a look at the bucket, which has each claim before the disk does."""
        self.survey.list_steps()
        self.survey.examine(self.survey.numbers)
        self._fence.list_claims()

    def require_expendable(self, bucket: Survey) -> None:
        """Refuse a directory that is the run itself, or holds more of it than the bucket does."""
        root, there = self.survey.root, {step.save_id for step in bucket.steps().values()}
        if (stat := root.stat_if_any()) and is_same(root, stat, bucket.root):
            raise InvalidArgument(f"this and {bucket.root.uri} must be apart", root.uri)
        good = (step for step in self.survey.steps().values() if step.status is Status.GOOD)
        lone = [step.number for step in good if step.save_id not in there]
        if lone and not self._fence.is_marked():
            raise FailedPrecondition(
                f"is no local tier, and as one would lose step {lone[0]}, which {bucket.root.uri} "
                "lacks; give the run's own directory first, and an empty one as local=",
                root.uri,
            )

    def judge(self, fence: Fence, bucket: Survey) -> dict[int, Step]:
        """Return the steps, with those void that a job on another host has gone back on."""
        steps = [s for s in self.survey.steps().values() if s.stamp or s.status is Status.GOOD]
        epochs = [(step.owned and fence.epoch_of(step.stamp)) or 0 for step in steps]
        if not all(epochs) or (self.survey.numbers and self._fence.strangers(fence)):
            raise FailedPrecondition(
                f"holds steps of another run than {fence.root.uri}; give each run a local "
                "directory of its own, or move these steps away yourself",
                self._fence.root.uri,
            )
        committed = (step for step in bucket.steps().values() if step.is_committed)
        latest = max((fence.epoch_of(step.stamp) or 0 for step in committed), default=0)
        self.survey.disown(
            step.save_id
            for step, epoch in zip(steps, epochs, strict=True)
            if epoch < latest and (fence.floor_after(epoch) or 0) <= step.number
        )
        return self.survey.steps()
