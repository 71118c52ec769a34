"""What the figures were measured on."""

import os
import platform
from importlib import metadata
from pathlib import Path

from benchmarks.harness import CHECKOUT

_LIBRARIES = (
    "modfs",
    "numpy",
    "fsspec",
    "safetensors",
    "fastsafetensors",
    "runai-model-streamer",
    "torch",
    "orbax-checkpoint",
    "google-cloud-storage",
    "gcsfs",
    "obstore",
    "boto3",
    "s3fs",
    "azure-storage-blob",
)


def describe_machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = [
        f"{name} {found.version}"
        for name in _LIBRARIES
        if (found := next(iter(metadata.distributions(name=name)), None))
    ]
    return (
        f"{_processor()}, {cores} cores, {memory / 2**30:.0f} GiB, {_filesystem()}, "
        f"{platform.system()} {platform.release()}, load average {os.getloadavg()[0]:.2f}\n"
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )


def _processor() -> str:
    for line in _lines("/proc/cpuinfo"):
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _filesystem() -> str:
    mounts = {point: kind for _, point, kind, *_ in map(str.split, _lines("/proc/mounts"))}
    for directory in (CHECKOUT, *CHECKOUT.parents):
        if kind := mounts.get(str(directory)):
            return kind
    return "unknown filesystem"


def _lines(path: str) -> list[str]:
    try:
        return Path(path).read_text().splitlines()
    except FileNotFoundError:
        return []
