"""NVIDIA GPUs as devices of the runtime, through CuPy, which is imported only to find them."""

from __future__ import annotations

from collections.abc import Mapping

import modfs
from modfs.runtime import Device
from modfs_cuda.device import GPU

__all__ = ["GPU"]


@modfs.hookimpl
def modfs_devices() -> Mapping[str, type[Device]]:
    return {"GPU": GPU}
