"""When to try a request again, and when to stop."""

from __future__ import annotations

import logging
import random
import time

from modfs.errors import Error, ResourceExhausted, Unavailable

_log = logging.getLogger("modfs.gcs")

_LONGEST_DELAY = 8.0
# Not the shared generator: a retry must not change the numbers that a seeded program draws.
_JITTER = random.SystemRandom()

CHECKSUM_ATTEMPTS = 5
"""Damage on the way does not repeat, so this many mismatches mean that the source is damaged."""


class Transient(Exception):
    """A failure that may pass. It never leaves the plugin, except as a cause."""

    def __init__(
        self, reason: str, *, delivered: bool = True, throttled: bool = False, pause: float = 0.0
    ) -> None:
        super().__init__(reason)
        self.delivered = delivered
        """Whether the request may have taken effect."""
        self.throttled = throttled
        self.pause = pause
        """The seconds for which the service asked to be left alone."""


class Backoff:
    """Jittered, growing pauses between the attempts at one piece of work."""

    def __init__(self, first_delay: float, deadline: float, uri: str) -> None:
        self._first_delay = first_delay
        self._deadline = deadline
        self._uri = uri
        self.reset()

    def reset(self) -> None:
        """Start afresh after progress, so that a long transfer outlives many interruptions."""
        self._failing_since: float | None = None
        self._delay = self._first_delay

    def wait(self, failure: Transient, at_most: float = float("inf")) -> None:
        """Pause before the next attempt, or raise if the deadline, or `at_most`, has passed."""
        # Counted from the first failure, since a slow transfer may have been going well until then.
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        elapsed = time.monotonic() - self._failing_since
        left = min(self._deadline, at_most) - elapsed
        if left <= 0:
            raise self._give_up(failure, elapsed) from failure.__cause__ or failure
        pause = min(max(_JITTER.uniform(self._delay / 2, self._delay), failure.pause), left)
        _log.info("retrying %s in %.2f s: %s", self._uri, pause, str(failure))
        time.sleep(pause)
        self._delay = min(self._delay * 2, max(_LONGEST_DELAY, self._first_delay))

    def _give_up(self, failure: Transient, elapsed: float) -> Error:
        summary = f"{failure}; gave up after {elapsed:.1f} s"
        if failure.throttled:
            advice = "send fewer requests (one name takes about one write a second)"
            return ResourceExhausted(f"{summary}: {advice}, or raise retry_deadline", self._uri)
        advice = "check the network and the endpoint, or raise the option retry_deadline"
        return Unavailable(f"{summary}: {advice}", self._uri)
