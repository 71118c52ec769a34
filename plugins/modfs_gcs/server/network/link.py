"""What the network does to every connection: delay, and a cap on speed."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# Long enough that sleeping costs no CPU to speak of, and short enough to look like a stream.
_SECONDS_A_SLICE = 0.01


@dataclass(frozen=True)
class Link:
    latency: float
    bandwidth: float | None
    stall: float

    def __post_init__(self) -> None:
        for name, seconds in (("latency", self.latency), ("stall", self.stall)):
            if not 0 <= seconds < math.inf:
                raise ValueError(f"{name} must be 0 seconds or more, not {seconds}")
        if self.bandwidth is not None and not 0 < self.bandwidth < math.inf:
            raise ValueError(f"bandwidth must be above 0 bytes a second, not {self.bandwidth}")

    def paced(self, chunks: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
        """Slices of `chunks`, each yielded when its last byte is due."""
        views = (memoryview(chunk) for chunk in chunks)
        if self.bandwidth is None:
            yield from views
            return
        step = math.ceil(self.bandwidth * _SECONDS_A_SLICE)
        due = time.monotonic()
        for chunk in views:
            for start in range(0, len(chunk), step):
                piece = chunk[start : start + step]
                # A late wake-up is made good, but a peer that pauses cannot save up for a burst.
                due = max(due, time.monotonic() - 4 * _SECONDS_A_SLICE)
                due += len(piece) / self.bandwidth
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                yield piece
