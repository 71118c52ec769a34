"""A schedule as data: who does what, and what befalls which call. It fixes a whole simulation."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

SOURCE, BACKUP, LINKED = "/source", "/backup", "/linked"
"""The places: what the writers write, its copy, and a copy that is made of links."""
HOSTS = "/host1", "/host2"
"""The local tiers of a run whose bucket is the source."""


@dataclass(frozen=True, kw_only=True)
class Operation:
    number: int
    """Unique in its schedule. A save's state is made from it."""
    place: str = SOURCE


@dataclass(frozen=True, kw_only=True)
class Save(Operation):
    stride: int | None = 1
    """How far the step is from the process's last. With None, it is above every step so far."""
    metric: int | None = None
    rewind: bool = False
    background: bool = False


@dataclass(frozen=True, kw_only=True)
class Load(Operation):
    """`load_latest` for a run, and `verify` and `load` for a lone checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Claim(Operation):
    pass


@dataclass(frozen=True, kw_only=True)
class Wait(Operation):
    """For the uploads."""


@dataclass(frozen=True, kw_only=True)
class Outage(Operation):
    """The bucket is down for a job's next few calls to it."""

    calls: int


@dataclass(frozen=True, kw_only=True)
class FillDisk(Operation):
    """A job's disk has room for only a few more files, until its next save has ended."""

    files: int


@dataclass(frozen=True, kw_only=True)
class Collect(Operation):
    pass


@dataclass(frozen=True, kw_only=True)
class Copy(Operation):
    tool: str
    """`sync`, `sync --delete`, `copytree` or `move`."""
    origin: str = SOURCE
    place: str = BACKUP


@dataclass(frozen=True, kw_only=True)
class MakeDirectory(Operation):
    """The user's own `mkdir`, which nobody syncs."""


@dataclass(frozen=True, kw_only=True)
class Link(Operation):
    """`cp -rs`, from the source."""

    place: str = LINKED


@dataclass(frozen=True, kw_only=True)
class Rot(Operation):
    """Lasting damage to the newest checkpoint, and on a disk to all that share the file."""

    harm: str
    """`flip`, `truncate` or `delete`."""
    suffix: str
    """That of the file which suffers."""


@dataclass(frozen=True, kw_only=True)
class CutPower(Operation):
    pass


class Process(NamedTuple):
    name: str
    wave: int
    """The processes of a wave run side by side, once those of the wave before have ended."""
    operations: tuple[Operation, ...]
    host: str = HOSTS[0]


class Fault(enum.Enum):
    PAUSE = "others run first"
    STALL = "a day passes, and others run first"
    TORN_LISTING = "others run between its two pages"
    ERROR = "it fails, without effect"
    LOST_REPLY = "it takes effect, but its reply is lost"
    REPEAT = "its reply is lost, others run, and the plugin sends it again"
    FLIP = "a byte is flipped in transit"
    KILL = "the process is killed first"
    POWER_CUT = "the power is cut first"


DELAYS = frozenset({Fault.PAUSE, Fault.STALL, Fault.TORN_LISTING})
"""These leave each call's answer true, so they give nobody the right to raise."""


class Point(NamedTuple):
    """One call, named so that it keeps its name when other parts of the schedule are removed."""

    operation: int
    call: str
    path: str
    """Without its random digits."""
    repetition: int


class Event(NamedTuple):
    fault: Fault
    successor: str | None = None
    """The process that runs next, if the fault lets others run."""


@dataclass(frozen=True)
class Schedule:
    seed: int
    """It also fixes ids, the order of listings and of parallel work, and what a power cut drops."""
    source_store: str
    backup_store: str
    retention: Mapping[str, int] | None
    """The options of every manager. With None the source is a lone checkpoint, and not a run."""
    processes: tuple[Process, ...]
    events: Mapping[Point, Event] = field(default_factory=dict)
    durable_copies: bool = True
    native_copies: bool = False
    """Whether the POSIX plugin copies a file itself, in one call."""
    watchful: bool = False
    """Whether the stores are audited after every change, and not only between turns."""
    incremental: bool = False
    max_lag: int | None = None
    """With None, managers have no local tier."""

    @property
    def is_run(self):
        return self.retention is not None

    @property
    def is_tiered(self):
        return self.max_lag is not None

    def store_of(self, place):
        if place in HOSTS:
            return "disk"
        return self.backup_store if place == BACKUP else self.source_store
