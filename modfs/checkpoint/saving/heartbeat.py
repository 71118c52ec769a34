"""Showing `gc` that a slow save is alive, on stores where its unfinished files cannot be seen."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from modfs.errors import Error
from modfs.files.location import Location

INTERVAL = 1.0
"""The seconds between beats at first. After a minute it is a sixtieth of the time so far."""


class Heartbeat:
    """Rewrites an empty file now and then. A save that ends within the first interval has none."""

    def __init__(self, notice: Location) -> None:
        self._notice = notice
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="modfs-heartbeat", daemon=True)
        with suppress(RuntimeError):  # No thread is to be had. The save matters more.
            self._thread.start()

    def stop(self, *, wait: bool = True) -> None:
        """Have the file deleted. Do not wait for that if the store is unreachable."""
        self._stopped.set()
        if wait and self._thread.is_alive():
            self._thread.join()

    def _beat(self) -> None:
        start, has_begun = time.monotonic(), False
        while not self._stopped.wait(INTERVAL * max(1, (time.monotonic() - start) / 60)):
            has_begun = True
            with suppress(Error):
                self._notice.write_bytes(b"")
        if has_begun:
            with suppress(Error):
                self._notice.delete_file()
