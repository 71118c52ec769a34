"""What `modfs.configure` sets for a bucket."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from modfs.errors import InvalidArgument


@dataclass(frozen=True)
class Options:
    """How to reach a bucket, and as whom. With none set, Google's default credentials are used."""

    endpoint: str | None = None
    """The service's URL. It takes precedence over `STORAGE_EMULATOR_HOST`."""
    anonymous: bool = False
    """Send no credentials."""
    key_file: str | None = None
    """The path of a service account's JSON key."""
    credentials: Any = field(default=None, repr=False)
    """A `google.auth.credentials.Credentials`."""
    project: str | None = None
    """The project that `requester_pays` bills, if not that of the credentials."""
    requester_pays: bool = False
    timeout: float = 30.0
    """Seconds for which a connection may stay silent."""
    retry_delay: float = 0.05
    """Seconds before the first retry. Each further pause is twice as long."""
    retry_deadline: float = 120.0
    """Seconds without progress after which a failing request is not tried again."""
    concurrency: int = 32
    """How many transfers one call runs at once."""
    parallel_uploads: bool = True
    """Send a very large write as parts, which the service joins. The object then has no MD5."""

    def __post_init__(self) -> None:
        if self.anonymous + (self.key_file is not None) + (self.credentials is not None) > 1:
            raise InvalidArgument("set only one of the options anonymous, key_file and credentials")
        if self.credentials is not None and not hasattr(self.credentials, "refresh"):
            raise InvalidArgument(
                "the option credentials takes a google.auth credentials object, not "
                f"{type(self.credentials).__name__}; for the path of a key, set key_file"
            )
        for name, seconds in (("timeout", self.timeout), ("retry_delay", self.retry_delay)):
            if not 0 < seconds < math.inf:
                raise InvalidArgument(f"the option {name} must be above 0 seconds, not {seconds}")
        if not self.retry_deadline >= 0:
            raise InvalidArgument(
                f"the option retry_deadline must be 0 seconds or more, not {self.retry_deadline}"
            )
        if self.concurrency < 1:
            raise InvalidArgument(
                f"the option concurrency must be 1 or more, not {self.concurrency}"
            )
