"""What a context does about an input on the wrong device, and an op with no kernel on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from modfs.caller import warn
from modfs.errors import Unimplemented
from modfs.runtime.devices.base import Device, cpu
from modfs.runtime.execution.buffers import Buffer, UnplacedBuffer
from modfs.runtime.execution.context import scopes
from modfs.runtime.op import Op


def default_device(op: Op, inputs: Sequence[Buffer]) -> Device:
    """Return where an op runs if nothing says: with the first input that was given a device.

    An input with more replicas goes before that, or the order of operands would decide whether the
    result has replicas, and with it the size of its gradients.
    """
    found = None
    for buffer in inputs:
        if type(buffer) is not UnplacedBuffer and (
            found is None or (buffer.device._replication > found._replication and not op.transfers)
        ):
            found = buffer.device
    if found is not None:
        return found
    return inputs[0].device if inputs else cpu(0)


def check_inputs(
    op: Op, inputs: Sequence[Buffer], attrs: Mapping[str, Any], device: Device
) -> None:
    """Refuse, or warn of, the inputs that would have to be copied to `device`."""
    placement = scopes.context._placement
    if placement == "silent" or op.transfers:
        return
    for position, buffer in enumerate(inputs):
        if buffer.device is not device and type(buffer) is not UnplacedBuffer:
            reason = f"input {position} is on {buffer.device.name}, and the op is on {device.name}"
            if placement == "explicit":
                specs = [each.spec for each in inputs]
                raise op.refusal(specs, attrs, f"{reason}; copy it with .to({device.name!r})")
            warn(f"{op.name}: {reason}, so it is copied", UserWarning)


def fallback(op: Op, inputs: Sequence[Buffer], attrs: Mapping[str, Any], device: Device) -> Device:
    """Return where to run an op for which `device` has no kernel, or refuse it."""
    reason = f"{device.name} has no kernel for it"
    if not op.transfers:
        if scopes.context._soft_placement:
            return cpu(0)
        reason += "; run it on another device, or use rt.Context(soft_placement=True)"
    raise op.refusal([buffer.spec for buffer in inputs], attrs, reason, Unimplemented)
