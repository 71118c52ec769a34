"""A team of `torch.distributed` ranks. Imported only once a group is given."""

from __future__ import annotations

import json
import math
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from modfs.checkpoint.protocols.team import Team
from modfs.errors import InvalidArgument, Unavailable

_T = TypeVar("_T")

TIMEOUT_VARIABLE = "MODFS_RANK_TIMEOUT"
DEFAULT_TIMEOUT = 30 * 60

_teams: weakref.WeakKeyDictionary[Any, dict[str, Team]] = weakref.WeakKeyDictionary()


def torch_team(group: Any, purpose: str) -> Team:
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgument(
            "group must be a torch.distributed process group that this rank is in, such as "
            f"torch.distributed.group.WORLD, not {group!r:.80}"
        )
    teams = _teams.setdefault(group, {})
    if purpose not in teams:
        teams[purpose] = _GlooTeam(group, purpose)
    return teams[purpose]


class _GlooTeam(Team):
    """Talks over connections of its own, so its calls never pair up with those of training."""

    def __init__(self, group: Any, purpose: str) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._failure = ""
        timeout = _timeout()
        try:
            # `new_group` would need the ranks outside this group to call it too. The count keeps
            # a restarted job from reading the addresses that an earlier one left in the store.
            store = group.get_group_store()
            count = store.add(f"modfs/{purpose}/count/{self.rank}", 1)
            store = dist.PrefixStore(f"modfs/{purpose}/{count}", store)  # type: ignore[attr-defined]
            self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise Unavailable(f"the ranks could not all be reached: {error}") from error

    def gather(self, value: Any) -> list[Any]:
        own = np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)
        sizes = np.zeros(self.size, np.int64)
        sizes[self.rank] = len(own)
        self._add_up(sizes)
        # Summing disjoint parts gathers them, without padding each to the longest.
        edges = [0, *accumulate(sizes.tolist())]
        texts = np.zeros(edges[-1], np.uint8)
        texts[edges[self.rank] : edges[self.rank + 1]] = own
        self._add_up(texts)
        return [json.loads(texts[start:stop].tobytes()) for start, stop in pairwise(edges)]

    def together(self, action: Callable[[], _T]) -> _T:
        try:
            return super().together(action)
        except (KeyboardInterrupt, SystemExit):
            # This rank's next call would otherwise be taken for its answer to this one.
            self._gloo, self._failure = None, "this rank was interrupted in an earlier call"
            raise

    def _add_up(self, array: Any) -> None:
        if self._gloo is not None:
            try:
                self._gloo.allreduce([torch.from_numpy(array)]).wait()
                return
            except RuntimeError as error:
                self._failure = str(error)
            # The ranks are out of step for good. Hanging up tells those who wait for this one.
            self._gloo = None
        raise Unavailable(
            f"a rank has died, or did not answer within {TIMEOUT_VARIABLE}: {self._failure}"
        )


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise InvalidArgument(f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}")
    return timedelta(seconds=seconds)
