"""One of each value that format 2 added. Run as a module, this writes that format's fixture."""

import pathlib
from argparse import Namespace
from collections import deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import torch

from modfs import checkpoint

FIXTURE = pathlib.Path(__file__).parents[1] / "data/format-2"
BERLIN = ZoneInfo("Europe/Berlin")

VALUES = {
    "path": PosixPath("/data/run \udcff"),
    "pure_path": PurePosixPath("a/../b"),
    "windows_path": PureWindowsPath(r"C:\runs\1"),
    "set": {1, "a", None, 2.5, b"b", (1, frozenset({2})), torch.int8},
    "frozenset": frozenset(),
    "deque": deque([0.5, np.arange(3, dtype="int16")], maxlen=4),
    "endless_deque": deque(),
    "long_deque": deque([1], maxlen=2**62),
    "date": date.min,
    "time": time(1, 2, 3, 4, fold=1),
    "zoned_time": time(23, tzinfo=BERLIN),
    "datetime": datetime.max,
    "utc": datetime(2024, 2, 29, tzinfo=UTC),
    "offset": datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-3, microseconds=1), "Home")),
    "repeated_hour": datetime(2023, 10, 29, 2, 30, tzinfo=BERLIN, fold=1),
    "timedelta": timedelta.min + timedelta(microseconds=1),
    "complex": complex(-0.0, float("inf")),
    "namespace": Namespace(lr=0.1, mean=np.ones(2, "float32"), **{"no-name": PosixPath()}),
    "simple_namespace": SimpleNamespace(inner=Namespace(), _metadata={"a": 1}),
    "dtype": torch.bfloat16,
    "device": torch.device("cuda", 1),
    "tuple_keys": {("a", 1): np.zeros(1, "uint8"), (): 0, ((None,), torch.float16): 1},
}

if __name__ == "__main__":
    checkpoint.save(FIXTURE, VALUES)
