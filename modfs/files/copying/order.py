"""The names of a run's files, and the order in which they are copied and deleted.

Whatever writes, copies or deletes a checkpoint asks here. Work that keeps this order can stop at
any moment, and leaves nothing that passes for whole or for damaged when it is neither.

A lower step can make a higher one void, by its record or by its epoch. So a run's steps commit one
after another in rising order, and are deleted in falling order.
"""

from __future__ import annotations

import enum
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
"""Another tool's checkpoint of one file, which needs no index."""
RECORD_NAME = "modfs-step.json"
CLAIMS_NAME = ".modfs-claims"
"""The directory, beside a run's steps, in which each writer creates a numbered file."""
CLAIM_NAME = re.compile(r"(?P<epoch>[1-9][0-9]*)\.json")
STEP_NAME = re.compile(r"step-(?P<number>0|[1-9][0-9]*)")
SHARD_NAME = re.compile(r"model-(?P<save_id>[0-9a-f]{32})-[0-9]{5,}-of-[0-9]{5,}\.safetensors")
MARK_NAME = re.compile(r"modfs-(?P<save_id>[0-9a-f]{32})\.(?P<mark>committed|damaged)")
# The dot sorts these before the shards, so a listing that has seen a shard has passed its notices.
NOTICE_NAME = re.compile(r"\.modfs-(?P<save_id>[0-9a-f]{32})\.(?P<notice>writing|abandoned)")
"""Between a save and `gc`: the save is alive, or must never commit. A copy has no use for them."""
_ANY_INDEX = re.compile(r"\.index(\.[^.]+)?\.json\Z")  # Such as model.safetensors.index.fp16.json.


def step_name(number: int) -> str:
    return f"step-{number}"


def claim_name(epoch: int) -> str:
    return f"{epoch}.json"


def shard_name(save_id: str, number: int, count: int) -> str:
    return f"model-{save_id}-{number + 1:05}-of-{count:05}.safetensors"


def mark_name(save_id: str, mark: Literal["committed", "damaged"]) -> str:
    return f"modfs-{save_id}.{mark}"


def notice_name(save_id: str, notice: Literal["writing", "abandoned"]) -> str:
    return f".modfs-{save_id}.{notice}"


def is_ours(name: str) -> bool:
    """Whether a save or a manager writes files of this name."""
    patterns = SHARD_NAME, MARK_NAME, NOTICE_NAME
    return name in (INDEX_NAME, RECORD_NAME) or any(each.fullmatch(name) for each in patterns)


def committed_ids(names: Iterable[str]) -> set[str]:
    """Return the saves that the marks among a directory's names say have committed."""
    marks = filter(None, map(MARK_NAME.fullmatch, names))
    return {mark["save_id"] for mark in marks if mark["mark"] == "committed"}


class Role(enum.Enum):
    """What a file is to the checkpoint in its directory."""

    CLAIM = enum.auto()
    """It belongs to the whole run, and no step should be there without the claim that it names."""
    RECORD = enum.auto()
    """It says that the directory is a manager's, so it comes first and goes last."""
    CONTENT = enum.auto()
    """A shard, or any file that has no part in a checkpoint."""
    INDEX = enum.auto()
    """Ours or another tool's. It commits its neighbours, so it is never there without them."""
    MARK = enum.auto()
    """It says that an index was there, so it must not arrive before that index."""


COPY_ORDER = Role.CLAIM, Role.RECORD, Role.CONTENT, Role.INDEX, Role.MARK
DELETION_ORDER = Role.INDEX, Role.CONTENT, Role.MARK, Role.RECORD, Role.CLAIM
COMMITTING = Role.INDEX, Role.MARK
"""The roles of the files that stay behind if a neighbour could not be copied."""


def role_of(path: str) -> Role:
    if not path.endswith((".json", ".committed", ".damaged")):
        return Role.CONTENT  # Most files leave here, which a tree of small ones notices.
    directory, _, name = path.rpartition("/")
    if _ANY_INDEX.search(name):
        return Role.INDEX
    if name == RECORD_NAME:
        return Role.RECORD
    if CLAIM_NAME.fullmatch(name) and posixpath.basename(directory) == CLAIMS_NAME:
        return Role.CLAIM
    return Role.MARK if MARK_NAME.fullmatch(name) else Role.CONTENT


def is_index(path: str) -> bool:
    return role_of(path) is Role.INDEX


def is_notice(path: str) -> bool:
    return ".modfs-" in path and NOTICE_NAME.fullmatch(posixpath.basename(path)) is not None


def is_weights(path: str) -> bool:
    """Whether a file is a checkpoint's by its name alone, even if no index names it."""
    if not path.endswith(".safetensors"):
        return False
    name = posixpath.basename(path)
    return name == SINGLE_NAME or SHARD_NAME.fullmatch(name) is not None


def step_number(directory: str) -> int | None:
    match = STEP_NAME.fullmatch(posixpath.basename(directory))
    return int(match["number"]) if match else None


def run_of(path: str) -> str:
    """Return the directory that holds the step which holds a file."""
    return posixpath.dirname(posixpath.dirname(path))


def runs_among(directories: Iterable[str]) -> dict[str, dict[int, str]]:
    """For each directory that holds steps, return those by their numbers, in rising order."""
    runs: dict[str, dict[int, str]] = defaultdict(dict)
    steps = [(number, name) for name in directories if (number := step_number(name)) is not None]
    for number, name in sorted(steps):
        runs[posixpath.dirname(name)][number] = name
    return dict(runs)


def in_sequences(directories: Iterable[str]) -> list[list[str]]:
    """Line up directories to commit, or backwards to delete. No sequence waits for another."""
    directories = sorted(directories)
    alone = [[name] for name in directories if step_number(name) is None]
    return [*([*steps.values()] for steps in runs_among(directories).values()), *alone]


def in_order(paths: Iterable[str], order: Iterable[Role]) -> dict[Role, list[str]]:
    """Sort paths into batches. Each must be finished before the next begins."""
    batches: dict[Role, list[str]] = {role: [] for role in order}
    for path in sorted(paths):
        batches[role_of(path)].append(path)
    return batches
